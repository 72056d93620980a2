#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "plan/plan.h"

namespace sluice::cpu {

struct Overlap {
  std::vector<int64_t> offsets;  // of each buffer
  int64_t size = 0;
};

// A plan's buffers are shared only among values of one shape. This lays them out in one stretch of memory, where those
// that are never live together overlap. `sizes` has one for each buffer.
Overlap overlap_buffers(const Plan& plan, std::span<const int64_t> sizes);

}  // namespace sluice::cpu
