#pragma once

// The host memory that a device reads images from and writes them to. An Image step has all of it, for its patches and
// then its rows. Otherwise each step in flight has a part, with a row for each of its tokens.

#include <algorithm>
#include <cstdint>

#include "backend/backend.h"

namespace sluice {

// The most that an Image step can have. An image that the context has no room for is never encoded.
inline int most_patches(const Plan& plan, const Limits& limits) {
  return std::min(plan.image.most_rows, limits.positions) * plan.image.group;
}

// The most rows of a value of tokens with these ValueInfo::patches, in a Prompt step.
inline int most_prompt_rows(const Plan& plan, const Limits& limits, int patches) {
  return patches == 0 ? limits.prompt_rows : most_patches(plan, limits) / patches;
}

// The same, in any pass.
inline int most_prompt_rows(const Plan& plan, const Limits& limits) {
  return std::max(limits.prompt_rows, most_patches(plan, limits));
}

// The most positions that a run can end at, in any pass.
inline int most_positions(const Plan& plan, const Limits& limits) {
  return std::max(limits.positions, most_patches(plan, limits));
}

// All of these count floats.
struct MediaLayout {
  MediaLayout(const Plan& plan, const Limits& limits)
      : text_part(int64_t{limits.prompt_rows} * plan.image.row_width),
        delivered(int64_t{most_patches(plan, limits)} * plan.image.patch_width),
        size(std::max(Program::kMaxStepsInFlight * text_part,
                      delivered + int64_t{most_patches(plan, limits)} / plan.image.group * plan.image.row_width)) {}

  int64_t text_part;
  int64_t delivered;  // where an Image step's rows begin
  int64_t size;
};

// The width of the rows that the host brings for a Splice.
inline int brought_width(const Plan& plan, const Splice& op) {
  return plan[op.out].patches == 0 ? plan.image.row_width : plan.image.patch_width;
}

}  // namespace sluice
