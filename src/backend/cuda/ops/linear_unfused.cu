// The products' prologue and gated epilogue as kernels of their own.

#include "backend/cuda/ops/elementwise.cuh"
#include "backend/cuda/ops/norm.cuh"
#include "base/arithmetic.h"

namespace sluice::cuda {
namespace {

template <int kHeld>
__global__ void __launch_bounds__(kNormThreads) norm_kernel(const __grid_constant__ NormArgs args) {
  let_next_kernel_start();
  const RowNormalizer<kHeld> normalizer(args.source);
  wait_for_previous_kernel();
  const float scale =
      normalizer.run(blockIdx.x, args.out.pitch, [&](int column) { return args.out.at(blockIdx.x, column); });
  if (threadIdx.x == 0 && args.token_scales != nullptr) args.token_scales[blockIdx.x] = scale;
}

// A block a row.
__global__ void gate_kernel(const __grid_constant__ GateArgs args) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const float* row = args.rows + int64_t{blockIdx.x} * 2 * args.width;
  const float scale = fit_row(args.out, blockIdx.x, args.width,
                              [&](int column) { return gated(args.gating, row[column], row[args.width + column]); });
  if (threadIdx.x == 0) args.token_scales[blockIdx.x] = scale;
}

// The same with any activation, with or without gates, and with experts' scales.
__global__ void any_gate_kernel(const __grid_constant__ GateArgs args) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  GateArgs::ExpertScales scales{1, 1, 1};
  if (args.expert_scales != nullptr) {
    const auto expert = static_cast<int>(args.block_experts[blockIdx.x >> args.out.block_shift]);
    scales = args.expert_scales[min(max(expert, 0), args.experts - 1)];
  }
  const int gate_columns = args.has_gates ? args.width : 0;
  const float* gates = args.rows + int64_t{blockIdx.x} * (gate_columns + args.width);
  const float* ups = gates + gate_columns;
  const float scale = fit_row(args.out, blockIdx.x, args.width, [&](int column) {
    const float up = ups[column] * scales.up;
    if (!args.has_gates) return activated(args.gating.activation, up);
    return gated<true>(args.gating, gates[column] * scales.gate, up);
  });
  if (threadIdx.x == 0) args.token_scales[blockIdx.x] = scale * scales.down;
}

}  // namespace

void norm(const Queue& queue, const NormArgs& args) {
  const int turns = ceil_div(args.source.width, 8 * kNormThreads);
  launch(queue,
         turns <= 2   ? norm_kernel<2>
         : turns == 3 ? norm_kernel<3>
                      : norm_kernel<4>,
         {.blocks = dim3(args.tokens), .threads = kNormThreads}, args);
}

void gate_to_f16(const Queue& queue, const GateArgs& args) {
  const bool usual = args.has_gates && is_sigmoidal(args.gating.activation) && args.expert_scales == nullptr;
  launch(queue, usual ? gate_kernel : any_gate_kernel, {.blocks = dim3(args.tokens), .threads = 256}, args);
}

}  // namespace sluice::cuda
