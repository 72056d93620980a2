#include "backend/cuda/device/ptx.cuh"
#include "backend/cuda/ops/pool.h"
#include "base/arithmetic.h"

namespace sluice::cuda {
namespace {

constexpr int kThreads = 128;

// The new tokens of the sequence that has the row.
SLUICE_DEVICE NewTokens run_of(const Sequences& sequences, int row) {
  for (int sequence = 0; sequence < sequences.count; ++sequence) {
    const NewTokens run = sequences[sequence];
    if (row >= run.first_row && row < run.first_row + run.count) return run;
  }
  return {.count = 1, .first_row = row};  // padding
}

// A thread takes one column of one output.
__global__ void pool_kernel(const __grid_constant__ PoolArgs args) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const int column = blockIdx.y * kThreads + threadIdx.x;
  if (column >= args.width) return;
  const NewTokens run = run_of(args.sequences, args.output_rows[blockIdx.x]);
  const int64_t first = run.first_row + (args.kind == Pool::Kind::Last ? run.count - 1 : 0);
  const int count = args.kind == Pool::Kind::Mean ? run.count : 1;
  float sum = 0;
#pragma unroll 8
  for (int row = 0; row < count; ++row) sum += args.in[(first + row) * args.width + column];
  args.out[int64_t{blockIdx.x} * args.width + column] = sum / count;
}

}  // namespace

void pool_rows(const Queue& queue, const PoolArgs& args) {
  launch(queue, pool_kernel, {.blocks = dim3(args.outputs, ceil_div(args.width, kThreads)), .threads = kThreads}, args);
}

}  // namespace sluice::cuda
