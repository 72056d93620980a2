#pragma once

#include "backend/cuda/device/runtime.h"
#include "backend/cuda/ops/view.h"
#include "plan/activation.h"

namespace sluice::cuda {

// As Combination in plan/ops.h.
struct CombineArgs {
  View in;
  int first_column = 0;
  const float* norm = nullptr;
  int norm_size = 0;  // of one group
  float epsilon = 0;
  View gate;
  Gating gating;
  bool accumulate = false;
  float scale = 1;
  float softcap = 0;
  float* out = nullptr;
  int width = 0;
  int tokens = 0;

  // The rarer forms.
  bool subtracts_mean = false;
  int norm_groups = 1;
  const float* norm_bias = nullptr;
  Activation activation = Activation::Identity;
};
void combine(const Queue& queue, const CombineArgs& args);

}  // namespace sluice::cuda
