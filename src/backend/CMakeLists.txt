sluice_library(backend USES sluice_plan)

add_subdirectory(checkup)
add_subdirectory(common)
add_subdirectory(cpu)
add_subdirectory(split)
target_link_libraries(sluice_backend PUBLIC sluice_checkup sluice_cpu sluice_split)

if(SLUICE_CUDA)
  add_subdirectory(cuda)
  target_link_libraries(sluice_backend PRIVATE sluice_cuda)
  target_compile_definitions(sluice_backend PRIVATE SLUICE_CUDA)
endif()

if(SLUICE_VULKAN)
  add_subdirectory(vulkan)
  target_link_libraries(sluice_backend PUBLIC sluice_vulkan)
  target_compile_definitions(sluice_backend PRIVATE SLUICE_VULKAN)
endif()
