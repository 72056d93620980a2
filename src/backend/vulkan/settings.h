#pragma once

// What users may ask of this back end. Every build includes this, so that a command line means the same to all.

#include <array>
#include <string_view>

#include "backend/options.h"

namespace sluice::vulkan {

// What --disable turns off, and their names in the same order.
enum class Feature { Graphs, Fusion, FlashDecode, Coopmat, Fp16, Specialization, IntDot };
inline constexpr auto kFeatureNames = std::to_array<std::string_view>(
    {"graphs", "fusion", "flash-decode", "coopmat", "fp16", "specialization", "int-dot"});

constexpr std::string_view name_of(Feature feature) { return kFeatureNames[static_cast<size_t>(feature)]; }

inline constexpr BackendSetting kTextureWeights{"texture-weights", "", "On Vulkan, keep matrices in 3D textures",
                                                "Vulkan"};
inline constexpr std::array kSettings = {kTextureWeights};

}  // namespace sluice::vulkan
