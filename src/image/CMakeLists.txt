pkg_check_modules(IMAGE_FORMATS REQUIRED IMPORTED_TARGET libjpeg libpng libwebp libwebpdemux)
sluice_library(image USES sluice_base PkgConfig::IMAGE_FORMATS)
# GCC vectorises loops of unknown length only at this level.
set_source_files_properties(resize.cpp PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O3>)
