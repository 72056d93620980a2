#pragma once

#include "backend/cuda/device/runtime.h"
#include "backend/cuda/ops/kv.h"
#include "plan/ops.h"

namespace sluice::cuda {

// As Pool in plan/ops.h.
struct PoolArgs {
  Pool::Kind kind = Pool::Kind::Mean;
  Sequences sequences;
  const int32_t* output_rows = nullptr;
  int outputs = 0;
  int width = 0;
  const float* in = nullptr;  // [token][width]
  float* out = nullptr;       // [output][width]
};
void pool_rows(const Queue& queue, const PoolArgs& args);

}  // namespace sluice::cuda
