#pragma once

#include <cstdint>

#include "backend/cuda/device/runtime.h"

namespace sluice::cuda {

// port[rows[i]] = in[i], unless that row is negative
struct EmitArgs {
  const float* in = nullptr;  // [count, width]
  int count = 0;
  int width = 0;
  const int32_t* rows = nullptr;
  float* port = nullptr;
};
void emit_rows(const Queue& queue, const EmitArgs& args);

}  // namespace sluice::cuda
