#pragma once

#include <cstdint>
#include <span>
#include <string_view>

namespace sluice::vulkan {

// The SPIR-V of shaders/NAME.comp, or with "_texture" of its form for weights in a texture. It is empty if the build
// left that out.
std::span<const uint32_t> shader_code(std::string_view name);

}  // namespace sluice::vulkan
