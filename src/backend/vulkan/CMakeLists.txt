sluice_library(vulkan RECURSE USES sluice_backend_common)
target_include_directories(sluice_vulkan SYSTEM PUBLIC ${SLUICE_VULKAN_INCLUDE})

file(GLOB shaders CONFIGURE_DEPENDS shaders/*.comp)
if(NOT SLUICE_GLSLC_HAS_COOPMAT)
  list(FILTER shaders EXCLUDE REGEX "_coopmat\\.comp$")
endif()

# Each shader becomes a list of numbers, which shaders.cpp includes.
set(shader_cases "")
macro(embed_shader name source)
  set(words ${CMAKE_CURRENT_BINARY_DIR}/${name}.spv.inc)
  add_custom_command(OUTPUT ${words} DEPENDS ${source} DEPFILE ${words}.d
                     COMMAND ${SLUICE_GLSLC} --target-env=vulkan1.2 -O -Werror -mfmt=num -MD ${ARGN} -o ${words}
                             ${source})
  target_sources(sluice_vulkan PRIVATE ${words})
  string(APPEND shader_cases "  static constexpr uint32_t k_${name}[] = {\n#include \"${name}.spv.inc\"\n  };\n"
                             "  if (name == \"${name}\") return k_${name};\n")
endmacro()

foreach(shader ${shaders})
  cmake_path(GET shader STEM stem)
  embed_shader(${stem} ${shader})
  # Those that read matrices have a second form. A constant cannot choose it: a texture that is named must be bound.
  if(stem MATCHES "^(embed|matvec|matmul_.*)$")
    embed_shader(${stem}_texture ${shader} -DTEXTURE)
  endif()
endforeach()
# Likewise a device must have every capability that a shader names.
embed_shader(matvec_integers ${CMAKE_CURRENT_SOURCE_DIR}/shaders/matvec.comp -DINTEGERS)
embed_shader(matvec_integers_texture ${CMAKE_CURRENT_SOURCE_DIR}/shaders/matvec.comp -DINTEGERS -DTEXTURE)
configure_file(device/shaders.cpp.in shaders.cpp @ONLY)
target_sources(sluice_vulkan PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/shaders.cpp)
