cmake_minimum_required(VERSION 3.25)
project(sluice VERSION 0.2.0 LANGUAGES C CXX
        DESCRIPTION "Runs open-weight language models on your own machine")

if(SKBUILD)
  include(cmake/Wheel.cmake)
endif()

option(SLUICE_CUDA "Build the CUDA back end" OFF)
option(SLUICE_VULKAN "Build the Vulkan back end" OFF)
option(SLUICE_TESTS "Build the tests" OFF)
option(SLUICE_WERROR "Treat warnings as errors" OFF)
option(SLUICE_PRECOMPILE "Precompile headers and join sources, in place of ccache: quicker for a first build" OFF)
set(SLUICE_SANITIZE "" CACHE STRING "Sanitizers for host code, such as address,undefined or thread")

include(cmake/Toolchain.cmake)
include(cmake/Components.cmake)
if(SLUICE_CUDA)
  include(cmake/Cuda.cmake)
endif()
if(SLUICE_VULKAN)
  include(cmake/Vulkan.cmake)
endif()

find_package(Threads REQUIRED)
find_package(PkgConfig REQUIRED)
find_package(fmt REQUIRED)
find_package(nlohmann_json REQUIRED)

if(SLUICE_TESTS)
  enable_testing()
  find_package(GTest REQUIRED)
endif()
include(cmake/Precompile.cmake)

# In include order: a component may use only those before it.
foreach(component base image checkpoint plan models backend cache text engine setup server cli api)
  add_subdirectory(src/${component})
endforeach()

if(SLUICE_TESTS)
  add_subdirectory(tests)
endif()
include(cmake/Install.cmake)
