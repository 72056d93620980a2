# Parsing the standard library is half the cost of most files, so SLUICE_PRECOMPILE parses it once.

function(add_precompiled_header name)
  file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/empty.cpp CONTENT "")
  add_library(${name} OBJECT EXCLUDE_FROM_ALL ${PROJECT_BINARY_DIR}/empty.cpp)
  target_link_libraries(${name} PRIVATE fmt::fmt)
  set(headers algorithm array atomic bit charconv chrono cmath condition_variable cstdint cstring filesystem functional
              limits map memory mutex numeric optional set span string string_view thread unordered_map utility variant
              vector fmt/core.h ${ARGN})
  list(TRANSFORM headers REPLACE ".+" "<\\0>")
  target_precompile_headers(${name} PRIVATE ${headers})
endfunction()

# GCC takes a precompiled header only with the flags it was made with, so tests have their own.
if(SLUICE_PRECOMPILE)
  add_precompiled_header(library_headers)
  if(SLUICE_TESTS)
    add_precompiled_header(test_headers random gmock/gmock.h)
    target_link_libraries(test_headers PRIVATE GTest::gmock)
    target_compile_options(test_headers PRIVATE -O0)
  endif()
endif()

function(skip_sources_with_own_options target)
  get_target_property(sources ${target} SOURCES)
  foreach(source ${sources})
    get_source_file_property(options ${source} COMPILE_OPTIONS)
    if(options)
      set_source_files_properties(${source} PROPERTIES SKIP_PRECOMPILE_HEADERS ON)
    endif()
  endforeach()
endfunction()

# sluice_precompile(TARGET library_headers|test_headers)
function(sluice_precompile target headers)
  if(SLUICE_PRECOMPILE)
    target_precompile_headers(${target} REUSE_FROM ${headers})
    target_compile_options(${target} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-Wno-error=invalid-pch>)
    # A program would otherwise get -fPIE.
    get_target_property(type ${target} TYPE)
    if(type STREQUAL EXECUTABLE)
      set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE OFF)
      target_compile_options(${target} PRIVATE -fPIC)
    endif()
    cmake_language(EVAL CODE "cmake_language(DEFER CALL skip_sources_with_own_options ${target})")
  endif()
endfunction()

# Most of the rest goes into the same templates, file after file. So a target's sources are compiled sixteen at a time,
# which needs their private names to differ.
function(sluice_join_sources target)
  if(SLUICE_PRECOMPILE)
    set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 16)
    # GCC takes an included source for a header.
    target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
  endif()
endfunction()
