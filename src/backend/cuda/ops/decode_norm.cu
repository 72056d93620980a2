// The GEMV's prologue as a kernel of its own, for several tokens.

#include "backend/cuda/ops/held_row.cuh"

namespace sluice::cuda {
namespace {

template <bool kHasSum>
__global__ void __launch_bounds__(kHeldRowThreads) decode_norm_kernel(const __grid_constant__ NormArgs args) {
  let_next_kernel_start();
  HeldRow<kHasSum> row(args.source);
  row.load_weights();
  wait_for_previous_kernel();
  row.load(blockIdx.x);
  const float scale =
      row.write(blockIdx.x, true, args.out.pitch, [&](int column) { return args.out.at(blockIdx.x, column); });
  if (threadIdx.x == 0 && args.token_scales != nullptr) args.token_scales[blockIdx.x] = scale;
}

}  // namespace

void decode_norm(const Queue& queue, const NormArgs& args) {
  launch(queue, args.source.sum.residual != nullptr ? decode_norm_kernel<true> : decode_norm_kernel<false>,
         {.blocks = dim3(args.tokens), .threads = kHeldRowThreads}, args);
}

}  // namespace sluice::cuda
