#include "backend/cuda/ops/head_gemv.cuh"

namespace sluice::cuda {
namespace {

__global__ void __launch_bounds__(kHeadGemvThreads) head_gemv_kernel(const __grid_constant__ HeadGemvArgs args) {
  extern __shared__ __align__(128) std::byte memory[];
  let_next_kernel_start();
  const HeadLines& lines = args.lines;
  const HeadGemv<AnySlab> product(args, memory);
  const int first_passed = product.head() * lines.head_size() + lines.columns;
  const int passed = lines.head_size() - lines.columns;
  const int64_t out_width = int64_t{lines.heads} * (lines.rows + passed);
  float* out = lines.out + product.first_token() * out_width + product.head() * (lines.rows + passed);
  wait_for_previous_kernel();

  product.stage_inputs();
  if (const int token = product.passing_token(); token >= 0) {
#pragma unroll 2
    for (int at = lane_index(); at < passed; at += 32)
      out[token * out_width + lines.rows + at] = element(lines.in, product.first_token() + token, first_passed + at);
  }
  product.multiply([&](int token, int row, float value) { out[token * out_width + row] = value; });
}

}  // namespace

void head_gemv(const Queue& queue, const Matrix& matrix, const HeadLines& lines) {
  const HeadGemvArgs args = HeadGemvArgs::of(matrix, lines);
  launch(queue, head_gemv_kernel, args.shape(), args);
}

}  // namespace sluice::cuda
