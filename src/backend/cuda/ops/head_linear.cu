#include "backend/cuda/ops/elementwise.cuh"
#include "backend/cuda/ops/head_linear.h"

namespace sluice::cuda {
namespace {

constexpr int kThreads = 128;

// In both kernels a block takes one head of one token.
__global__ void split_kernel(const __grid_constant__ HeadLines args) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const int token = blockIdx.x;
  const int head = blockIdx.y;
  const int line = head * args.lines_per_head + token;
  const int first = head * (args.in.width / args.heads);
  const float scale =
      fit_row(args.inputs, line, args.columns, [&](int column) { return element(args.in, token, first + column); });
  if (threadIdx.x != 0) return;
  args.scales[line] = args.head_scales != nullptr ? scale * args.head_scales[head] : scale;
  const int block_rows = args.inputs.block_rows();
  if (token % block_rows != 0) return;
  args.block_heads[line / block_rows] = static_cast<float>(head);
  args.block_tokens[line / block_rows] = min(args.tokens - token, block_rows);
}

__global__ void join_kernel(const __grid_constant__ HeadLines args) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const int64_t token = blockIdx.x;
  const int head = blockIdx.y;
  const int size = args.in.width / args.heads;
  const int out_size = args.rows + size - args.columns;
  const float* products = args.products + (head * args.lines_per_head + token) * args.rows;
  float* out = args.out + (token * args.heads + head) * out_size;
#pragma unroll 4
  for (int at = threadIdx.x; at < out_size; at += kThreads) {
    out[at] = at < args.rows ? products[at] : element(args.in, token, head * size + args.columns + at - args.rows);
  }
}

}  // namespace

void split_heads(const Queue& queue, const HeadLines& args) {
  launch(queue, split_kernel, {.blocks = dim3(args.tokens, args.heads), .threads = kThreads}, args);
}

void join_heads(const Queue& queue, const HeadLines& args) {
  launch(queue, join_kernel, {.blocks = dim3(args.tokens, args.heads), .threads = kThreads}, args);
}

}  // namespace sluice::cuda
