// The GEMV's prologue as a kernel of its own, for several tokens.

#include "backend/cuda/ops/held_row.cuh"

namespace sluice::cuda {
namespace {

__global__ void __launch_bounds__(HeldRow::kThreads) decode_norm_kernel(const __grid_constant__ NormArgs args) {
  let_next_kernel_start();
  HeldRow row(args.source);
  row.load_weights();
  wait_for_previous_kernel();
  row.load(blockIdx.x);
  const float scale = row.write(args.out.pitch, [&](int column) { return args.out.at(blockIdx.x, column); });
  if (threadIdx.x == 0 && args.token_scales != nullptr) args.token_scales[blockIdx.x] = scale;
}

}  // namespace

void decode_norm(const Queue& queue, const NormArgs& args) {
  launch(queue, decode_norm_kernel, {.blocks = dim3(args.tokens), .threads = HeldRow::kThreads}, args);
}

}  // namespace sluice::cuda
