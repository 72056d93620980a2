# A component is a folder: its sources make one library, and the folder of the same name in tests/ one test program.

# sluice_library(NAME [RECURSE] [STARTUP] [JOINED] [USES targets...]) builds sluice_NAME from this folder's sources.
# STARTUP is for code that runs once, which is optimised less so that a first build is quicker. JOINED is as
# sluice_join_sources.
function(sluice_library name)
  cmake_parse_arguments(ARG "RECURSE;STARTUP;JOINED" "" "USES" ${ARGN})
  if(ARG_RECURSE)
    file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp *.cu)
  else()
    file(GLOB sources CONFIGURE_DEPENDS *.cpp *.cu)
  endif()
  add_library(sluice_${name} STATIC ${sources})
  target_include_directories(sluice_${name} PUBLIC ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(sluice_${name} PUBLIC ${ARG_USES})
  if(ARG_JOINED)
    sluice_join_sources(sluice_${name})
  endif()
  if(ARG_STARTUP)
    target_compile_options(sluice_${name} PRIVATE $<$<CONFIG:Release>:-O1>)
  endif()
  sluice_precompile(sluice_${name} library_headers)
endfunction()

# sluice_tests(NAME [USES targets...]) builds bin/NAME_tests from this folder's sources.
function(sluice_tests name)
  cmake_parse_arguments(ARG "" "" "USES" ${ARGN})
  file(GLOB sources CONFIGURE_DEPENDS *.cpp)
  add_executable(${name}_tests ${sources})
  target_include_directories(${name}_tests PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  target_link_libraries(${name}_tests PRIVATE ${ARG_USES} GTest::gmock GTest::gtest_main)
  # Test bodies are long to optimise and quick to run.
  target_compile_options(${name}_tests PRIVATE -O0)
  sluice_precompile(${name}_tests test_headers)
  add_test(NAME ${name} COMMAND ${name}_tests WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
endfunction()
