# Finds the toolkit and picks the architectures. The runtime is static, so the binary starts without a driver.

set(usual_architectures 80 86 89 90a)
if(NOT CMAKE_CUDA_ARCHITECTURES OR CMAKE_CUDA_ARCHITECTURES MATCHES "^all")
  set(CMAKE_CUDA_ARCHITECTURES ${usual_architectures})
endif()

# Debian 12's CMake does not know that nvcc has C++20, so the flag is given directly.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
enable_language(CUDA)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.4)
  message(FATAL_ERROR "${CMAKE_CUDA_COMPILER} is CUDA ${CMAKE_CUDA_COMPILER_VERSION}, and sluice needs 12.4 or later. "
                      "Name another with -DCMAKE_CUDA_COMPILER, or use -DSLUICE_CUDA=OFF -DSLUICE_VULKAN=ON.")
endif()
find_package(CUDAToolkit REQUIRED)

# The back end is told the numbers of its architectures, and has no kernels for those before sm_80.
if(CMAKE_CUDA_ARCHITECTURES STREQUAL native)
  set(CMAKE_CUDA_ARCHITECTURES ${CMAKE_CUDA_ARCHITECTURES_NATIVE})
  list(FILTER CMAKE_CUDA_ARCHITECTURES INCLUDE REGEX "^([89][0-9]|[1-9][0-9][0-9])")
  if(NOT CMAKE_CUDA_ARCHITECTURES)
    message(WARNING "This machine has no GPU of sm_80 or later, so the architectures are ${usual_architectures}")
    set(CMAKE_CUDA_ARCHITECTURES ${usual_architectures})
  endif()
endif()
# Hopper's warpgroup instructions exist only in its "a" target, whose PTX no later card can compile.
list(TRANSFORM CMAKE_CUDA_ARCHITECTURES REPLACE "^90a?(-real)?$" "90a-real")
