# The Vulkan tests, with the validation layers. A GPU also runs the op suite with each feature off, as part of `backend`.

target_sources(backend_tests PRIVATE vulkan/driver_test.cpp vulkan/kernels_test.cpp vulkan/offload_test.cpp)
set_tests_properties(backend PROPERTIES ENVIRONMENT GTEST_FILTER=-Vulkan*)

# For scripts/vulkan_spills.
add_executable(vulkan_spills vulkan/spills.cpp)
target_link_libraries(vulkan_spills PRIVATE sluice_backend)
target_compile_options(vulkan_spills PRIVATE -O0)

# For tests/e2e/test_vulkan.py.
find_library(SLUICE_VULKAN_LOADER vulkan HINTS ENV VULKAN_SDK PATH_SUFFIXES lib)
if(SLUICE_VULKAN_LOADER)
  add_library(losing_loader MODULE vulkan/losing_loader.cpp)
  target_compile_definitions(losing_loader PRIVATE SLUICE_REAL_LOADER="${SLUICE_VULKAN_LOADER}")
  target_include_directories(losing_loader SYSTEM PRIVATE ${SLUICE_VULKAN_INCLUDE})
  target_link_libraries(losing_loader PRIVATE ${CMAKE_DL_LIBS})
  set_target_properties(losing_loader PROPERTIES OUTPUT_NAME vulkan SUFFIX .so.1
                        LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/losing_loader)
endif()

# lavapipe's subgroups have a thread for each 32 of `vector_bits`. Most of its time goes to compiling, so Mesa's cache
# is shared by all tests of one width.
function(vulkan_tests name vector_bits filter)
  add_test(NAME ${name} COMMAND backend_tests --gtest_filter=${filter} WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  set(cache ${PROJECT_BINARY_DIR}/shader_cache/${vector_bits})
  file(MAKE_DIRECTORY ${cache})
  set(environment SLUICE_TEST_SOFTWARE=1 VK_INSTANCE_LAYERS=VK_LAYER_KHRONOS_validation
                  LP_NATIVE_VECTOR_WIDTH=${vector_bits} XDG_CACHE_HOME=${cache} MESA_SHADER_CACHE_DIR=${cache})
  set_tests_properties(${name} PROPERTIES ENVIRONMENT "${environment}" FAIL_REGULAR_EXPRESSION "Validation Error")
endfunction()

# Compiling makes the op suite too slow to run twice, so each width takes every other test. The tests of experts in
# every format and width, and those of large steps, take minutes there, and are left to a GPU.
set(too_slow *MixesExpertsOfEveryFormat* *MixesFewAndManyExperts* *TheTilesOfAPrompt* *InALongPrompt* *LargestHalves*
             *OutliersCost* *InTheLargestTiles* *InALargeBatch*)
list(JOIN too_slow : too_slow)
set(op_suite Ops.*/vulkan0:-${too_slow})
vulkan_tests(vulkan_subgroups_of_4 128 ${op_suite})
vulkan_tests(vulkan_subgroups_of_8 256 ${op_suite})
set_property(TEST vulkan_subgroups_of_4 APPEND PROPERTY ENVIRONMENT GTEST_TOTAL_SHARDS=2 GTEST_SHARD_INDEX=0)
set_property(TEST vulkan_subgroups_of_8 APPEND PROPERTY ENVIRONMENT GTEST_TOTAL_SHARDS=2 GTEST_SHARD_INDEX=1)
set_tests_properties(vulkan_subgroups_of_4 vulkan_subgroups_of_8 PROPERTIES COST 1000) # the longest start first
vulkan_tests(vulkan 256 Vulkan*)
vulkan_tests(vulkan_options 256 Ops.AttendsToAnEarlierLayersNormalisedValues/vulkan0_*)

# A later lavapipe, which has cooperative matrices. It compiles them slowly, and Debian 12's layers do not know them.
set(SLUICE_COOPMAT_LAVAPIPE "" CACHE STRING "The manifest of a lavapipe with cooperative matrices")
if(SLUICE_COOPMAT_LAVAPIPE AND SLUICE_GLSLC_HAS_COOPMAT)
  add_test(NAME vulkan_coopmat WORKING_DIRECTORY ${PROJECT_SOURCE_DIR}
           COMMAND backend_tests --gtest_filter=Vulkan.KeepsAPromptsBits*:Vulkan.AttendsWithPart*:Vulkan.MixesExperts*)
  set(cache ${PROJECT_BINARY_DIR}/shader_cache/coopmat)
  set(environment VK_ICD_FILENAMES=${SLUICE_COOPMAT_LAVAPIPE} XDG_CACHE_HOME=${cache} MESA_SHADER_CACHE_DIR=${cache})
  set_tests_properties(vulkan_coopmat PROPERTIES ENVIRONMENT "${environment}" FAIL_REGULAR_EXPRESSION Skipped)
endif()
