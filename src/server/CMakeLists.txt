find_package(Boost 1.81 REQUIRED CONFIG)

sluice_library(server RECURSE JOINED USES sluice_setup sluice_engine sluice_chat sluice_stream)
target_link_libraries(sluice_server PRIVATE Boost::headers PUBLIC nlohmann_json::nlohmann_json)
set_source_files_properties(model_routes.cpp PROPERTIES COMPILE_DEFINITIONS SLUICE_VERSION="${PROJECT_VERSION}")

include(${PROJECT_SOURCE_DIR}/web/page.cmake)
sluice_embed_page(sluice_server ${CMAKE_CURRENT_SOURCE_DIR}/web_files.cpp.in)
