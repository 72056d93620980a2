#pragma once

// What users may ask of this back end. Every build includes this, so that a command line means the same to all.

#include <array>
#include <string_view>

#include "backend/options.h"

namespace sluice::cpu {

// What --disable turns off, and their names in the same order.
enum class Feature { IntDot, Avx512, AvxVnni, Amx };
inline constexpr auto kFeatureNames = std::to_array<std::string_view>({"int-dot", "avx512", "avx-vnni", "amx"});

constexpr std::string_view name_of(Feature feature) { return kFeatureNames[static_cast<size_t>(feature)]; }

}  // namespace sluice::cpu
