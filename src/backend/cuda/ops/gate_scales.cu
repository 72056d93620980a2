#include "backend/cuda/ops/elementwise.cuh"
#include "backend/cuda/ops/gate_scales.h"

namespace sluice::cuda {
namespace {

// A block a token.
__global__ void gate_scales_kernel(const __grid_constant__ GateScalesArgs args) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const NormSource& source = args.source;
  const float* row = source.rows + int64_t{blockIdx.x} * source.width;
  const auto squares = [&](auto value) {
    float sum = 0;
#pragma unroll 4
    for (int column = threadIdx.x; column < source.width; column += blockDim.x)
      sum = fmaf(value(column), value(column), sum);
    return across_threads(sum, Plus{});
  };
  const float factor = rsqrtf(squares([&](int column) { return row[column]; }) / source.width + source.epsilon);
  __syncthreads();
  const float bound = args.gain * squares([&](int column) {
                        return source.weight != nullptr ? row[column] * factor * source.weight[column] : row[column];
                      });
  const int shift = shift_for_f16(fmaxf(bound, 0x1p-40F));  // so that products of scales stay far inside F32
  for (int copy = threadIdx.x; copy < args.copies; copy += blockDim.x) {
    const int line = args.lines != nullptr ? args.lines[blockIdx.x * args.copies + copy] : blockIdx.x;
    args.scales[line] = power_of_two(shift);
    args.inverses[line] = power_of_two(-shift);
  }
}

}  // namespace

void find_gate_scales(const Queue& queue, const GateScalesArgs& args) {
  launch(queue, gate_scales_kernel, {.blocks = dim3(args.tokens), .threads = 512}, args);
}

}  // namespace sluice::cuda
