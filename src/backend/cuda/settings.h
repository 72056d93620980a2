#pragma once

// What users may ask of this back end. Every build includes this, so that a command line means the same to all.

#include <array>
#include <string_view>

#include "backend/options.h"
#include "checkpoint/format.h"

namespace sluice::cuda {

// What --disable turns off, and their names in the same order.
enum class Feature { Graphs, Pdl, Fusion, FlashDecode, Hopper, Wgmma, IntDot, Pinning };
inline constexpr auto kFeatureNames = std::to_array<std::string_view>(
    {"graphs", "pdl", "fusion", "flash-decode", "hopper", "wgmma", "int-dot", "pinning"});

constexpr std::string_view name_of(Feature feature) { return kFeatureNames[static_cast<size_t>(feature)]; }

inline constexpr BackendSetting kExpertStages{"expert-stages", "4|2|sm86",
                                              "Of the expert kernel for cards other than Hopper"};
inline constexpr std::array kSettings = {kExpertStages};

// How far ahead the portable expert kernel stages its activations for a pair of formats. `policy` is a value of
// kExpertStages, and `architecture` is 86 for sm_86.
constexpr int expert_stages(std::string_view policy, int architecture, Format gate, Format down) {
  // These two gain from the smaller ring in published RTX 3060 measurements, where IQ2_S loses.
  const bool gains = architecture == 86 && down == Format::IQ4_NL && (gate == Format::IQ3_S || gate == Format::IQ3_XXS);
  return policy == "2" || (policy == "sm86" && gains) ? 2 : 4;
}

}  // namespace sluice::cuda
