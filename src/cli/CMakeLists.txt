pkg_check_modules(EDIT REQUIRED IMPORTED_TARGET libedit)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(sluice ${sources})
target_link_libraries(sluice PRIVATE sluice_server sluice_setup sluice_hub PkgConfig::EDIT)
sluice_precompile(sluice library_headers)
sluice_join_sources(sluice)
set_source_files_properties(check.cpp command_line.cpp PROPERTIES COMPILE_DEFINITIONS SLUICE_VERSION="${PROJECT_VERSION}")
target_compile_options(sluice PRIVATE $<$<CONFIG:Release>:-O1>)  # as for a STARTUP library
