#include <algorithm>

#include "backend/cuda/device/ptx.cuh"
#include "backend/cuda/ops/copy.h"
#include "base/arithmetic.h"

namespace sluice::cuda {
namespace {

constexpr int kMostThreads = 256;

// A block takes a row.
__global__ void copy_kernel(const __grid_constant__ CopyArgs args) {
  let_next_kernel_start();
  const float* from = args.from + blockIdx.x * args.from_pitch;
  float* to = args.to + blockIdx.x * args.to_pitch;
  wait_for_previous_kernel();
  for (int column = threadIdx.x; column < args.columns; column += blockDim.x) {
    // The host rewrites its memory between steps, so no cache may serve it.
    float x = __ldcv(from + column);
    if (x < args.bounds.lowest) x = args.bounds.lowest;
    if (x > args.bounds.highest) x = args.bounds.highest;
    to[column] = args.adds ? to[column] + x : x;
  }
}

}  // namespace

void copy_columns(const Queue& queue, const CopyArgs& args) {
  launch(queue, copy_kernel, {.blocks = dim3(args.rows), .threads = std::min(round_up(args.columns, 32), kMostThreads)},
         args);
}

}  // namespace sluice::cuda
