#pragma once

#include <cstdint>

#include "backend/cuda/device/runtime.h"
#include "plan/ops.h"

namespace sluice::cuda {

// to[row][column] (+)= from[row][column], within the bounds. Either may be in pinned memory.
struct CopyArgs {
  const float* from = nullptr;
  int64_t from_pitch = 0;
  float* to = nullptr;
  int64_t to_pitch = 0;
  int rows = 0;
  int columns = 0;
  Bounds bounds;
  bool adds = false;
};
void copy_columns(const Queue& queue, const CopyArgs& args);

}  // namespace sluice::cuda
