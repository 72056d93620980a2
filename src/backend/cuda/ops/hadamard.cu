#include "backend/cuda/device/octet.cuh"
#include "backend/cuda/ops/elementwise.cuh"
#include "backend/cuda/ops/hadamard.h"
#include "base/arithmetic.h"

namespace sluice::cuda {
namespace {

constexpr int kThreads = 128;

// A thread takes eight columns.
__global__ void hadamard_kernel(const __grid_constant__ HadamardArgs args) {
  let_next_kernel_start();
  const int64_t row = blockIdx.x;
  const int column = (blockIdx.y * kThreads + threadIdx.x) * 8;
  const bool present = column < args.in.width;
  wait_for_previous_kernel();
  Octet x;
#pragma unroll
  for (int i = 0; i < 8; ++i) x[i] = element(args.in, row, (present ? column : 0) + i);
  x = x.hadamard(args.order);
  if (!present) return;
  float* out = args.out + row * args.in.width + column;
  store(out, float4{x[0], x[1], x[2], x[3]});
  store(out + 4, float4{x[4], x[5], x[6], x[7]});
}

}  // namespace

void hadamard(const Queue& queue, const HadamardArgs& args) {
  launch(queue, hadamard_kernel,
         {.blocks = dim3(args.tokens, ceil_div(args.in.width, 8 * kThreads)), .threads = kThreads}, args);
}

}  // namespace sluice::cuda
