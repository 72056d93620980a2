#include "backend/cuda/ops/convert.h"
#include "backend/cuda/ops/elementwise.cuh"
#include "base/arithmetic.h"

namespace sluice::cuda {
namespace {

constexpr int kThreads = 256;

// In both kernels a thread takes one element.
template <class Element>
__global__ void to_floats_kernel(const __grid_constant__ ConvertArgs args) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const int64_t row = blockIdx.x;
  const int column = blockIdx.y * kThreads + threadIdx.x;
  if (column >= args.operand.width) return;
  args.floats[row * args.operand.width + column] = element<Element>(args.operand, row, column);
}

template <class Element>
__global__ void to_operand_kernel(const __grid_constant__ ConvertArgs args) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const int64_t row = blockIdx.x;
  const int column = blockIdx.y * kThreads + threadIdx.x;
  if (column >= args.operand.width) return;
  store(args.operand.operand.at(row, column), Element(args.floats[row * args.operand.width + column]));
}

LaunchShape shape_of(const ConvertArgs& args) {
  return {.blocks = dim3(args.tokens, ceil_div(args.operand.width, kThreads)), .threads = kThreads};
}

}  // namespace

void operand_to_floats(const Queue& queue, const ConvertArgs& args) {
  launch(queue, args.element == ElementType::F16 ? to_floats_kernel<half> : to_floats_kernel<bfloat16>, shape_of(args),
         args);
}

void floats_to_operand(const Queue& queue, const ConvertArgs& args) {
  launch(queue, args.element == ElementType::F16 ? to_operand_kernel<half> : to_operand_kernel<bfloat16>,
         shape_of(args), args);
}

}  // namespace sluice::cuda
