#pragma once

#include "backend/cuda/device/runtime.h"
#include "backend/cuda/ops/view.h"

namespace sluice::cuda {

// As Hadamard in plan/ops.h.
struct HadamardArgs {
  View in;
  int order = 0;
  float* out = nullptr;
  int tokens = 0;
};
void hadamard(const Queue& queue, const HadamardArgs& args);

}  // namespace sluice::cuda
