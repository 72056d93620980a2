#include "backend/cuda/device/ptx.cuh"
#include "backend/cuda/ops/emit.h"
#include "base/arithmetic.h"

namespace sluice::cuda {
namespace {

constexpr int kThreads = 256;

__global__ void emit_kernel(const __grid_constant__ EmitArgs args) {
  let_next_kernel_start();
  const int64_t row = args.rows[blockIdx.x];
  const int column = blockIdx.y * kThreads + threadIdx.x;
  wait_for_previous_kernel();
  if (row < 0 || column >= args.width) return;
  args.port[row * args.width + column] = args.in[int64_t{blockIdx.x} * args.width + column];
}

}  // namespace

void emit_rows(const Queue& queue, const EmitArgs& args) {
  launch(queue, emit_kernel, {.blocks = dim3(args.count, ceil_div(args.width, kThreads)), .threads = kThreads}, args);
}

}  // namespace sluice::cuda
