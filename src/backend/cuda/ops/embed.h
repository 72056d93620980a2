#pragma once

#include "backend/cuda/device/runtime.h"
#include "backend/cuda/ops/view.h"
#include "backend/cuda/weights/matrix.h"

namespace sluice::cuda {

// out[i] = row indices[i] of the source, times `scale`, added to what is there if `accumulate`
struct GatherArgs {
  const int32_t* indices = nullptr;
  int count = 0;
  int width = 0;
  float* out = nullptr;
  float scale = 1;
  bool accumulate = false;
};

// The exact values of a tiled matrix, so that a tied output head can share it.
void gather_rows(const Queue& queue, const Matrix& source, const GatherArgs& args);
void gather_rows(const Queue& queue, const View& source, const GatherArgs& args);

}  // namespace sluice::cuda
