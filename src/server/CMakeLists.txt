find_package(Boost 1.81 REQUIRED CONFIG)

sluice_library(server RECURSE USES sluice_setup sluice_engine sluice_chat sluice_stream)
target_link_libraries(sluice_server PRIVATE Boost::headers PUBLIC nlohmann_json::nlohmann_json)
set_source_files_properties(model_routes.cpp PROPERTIES COMPILE_DEFINITIONS SLUICE_VERSION="${PROJECT_VERSION}")

# Each file of the chat page becomes a raw string in web_files.cpp.
set(type.html text/html)
set(type.css text/css)
set(type.js text/javascript)
set(type.svg image/svg+xml)
file(GLOB pages CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/web/*.html ${PROJECT_SOURCE_DIR}/web/*.css
     ${PROJECT_SOURCE_DIR}/web/*.js ${PROJECT_SOURCE_DIR}/web/*.svg)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${pages})
set(entries "")
foreach(page ${pages})
  cmake_path(GET page FILENAME name)
  cmake_path(GET page EXTENSION extension)
  string(REPLACE index.html "" name ${name})
  file(READ ${page} content)
  string(APPEND entries "{\"/${name}\", \"${type${extension}}; charset=utf-8\", R\"web(${content})web\"},\n")
endforeach()
configure_file(web_files.cpp.in web_files.cpp @ONLY)
target_sources(sluice_server PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/web_files.cpp)
