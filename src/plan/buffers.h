#pragma once

// Where a plan's values live.

#include <cstdint>
#include <limits>
#include <span>
#include <vector>

#include "plan/plan.h"

namespace sluice {

// Sets Plan::buffers and each value's buffer. Fails if an op overwrites a residual that is still needed.
void assign_buffers(Plan& plan);

struct PackedBuffers {
  std::vector<int64_t> offsets;  // one a buffer
  int64_t size = 0;
};

// Places buffers of these sizes so that two overlap only if they are never live in the same op. None that fits within
// `piece` crosses a multiple of it. A buffer's place rests for `rest` ops more, so that ops which could run side by
// side need not wait for each other.
PackedBuffers pack_buffers(const Plan& plan, std::span<const int64_t> sizes,
                           int64_t piece = std::numeric_limits<int64_t>::max(), int rest = 0);

}  // namespace sluice
