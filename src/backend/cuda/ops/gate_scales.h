#pragma once

#include "backend/cuda/ops/linear.h"

namespace sluice::cuda {

// For each token, the power of two that brings `gain` times the squared length of its normalised row within F16's
// range.
struct GateScalesArgs {
  NormSource source;
  float gain = 0;
  int tokens = 0;
  float* scales = nullptr;
  float* inverses = nullptr;
  // For experts, a token's results go to each of its `copies` lines instead.
  const int32_t* lines = nullptr;
  int copies = 1;
};
void find_gate_scales(const Queue& queue, const GateScalesArgs& args);

}  // namespace sluice::cuda
