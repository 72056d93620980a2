#include "backend/cuda/device/ptx.cuh"
#include "backend/cuda/ops/block_ops.h"
#include "base/arithmetic.h"

namespace sluice::cuda {
namespace {

constexpr int kConvolutionThreads = 256;
constexpr int kCandidateThreads = 1024;

// A thread takes one column of one token of one run.
__global__ void block_convolution_kernel(const __grid_constant__ BlockConvolutionArgs args) {
  let_next_kernel_start();
  const NewTokens run = args.runs[blockIdx.z];
  const int token = blockIdx.y;
  const int column = blockIdx.x * kConvolutionThreads + threadIdx.x;
  wait_for_previous_kernel();
  if (token >= run.count || column >= args.width) return;
  const int64_t row = run.first_row + token;
  const float* offsets = args.offsets + row * args.offset_pitch + args.first_offset + column / args.group;
  float sum = 0;
  for (int tap = 0; tap < args.taps && tap <= token; ++tap) {
    const float weight = args.weights[tap * args.width + column] + offsets[tap * (args.width / args.group)];
    sum = fmaf(weight, args.in[(row - tap) * args.width + column], sum);
  }
  args.out[row * args.width + column] = sum;
}

// Larger for a larger logit, and among equals for a lower id.
SLUICE_DEVICE uint64_t ranking(const float* logits, int id) {
  return uint64_t{ordered(logits[id])} << 32 | ~static_cast<uint32_t>(id);
}

SLUICE_DEVICE uint64_t best_of_block(uint64_t own) {
  __shared__ uint64_t of_warps[kCandidateThreads / 32];
  own = across_lanes(own, Max{});
  __syncthreads();
  if (lane_index() == 0) of_warps[threadIdx.x / 32] = own;
  __syncthreads();
  return across_lanes(of_warps[lane_index()], Max{});
}

// A block takes a row, and each thread knows the best that is left of every 1024th logit. Once that is taken, the whole
// block finds the thread's next.
__global__ void __launch_bounds__(kCandidateThreads) candidates_kernel(const __grid_constant__ CandidatesArgs args) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const int64_t row = blockIdx.x;
  const float* logits = args.logits + row * args.vocabulary;
  float* out = args.out + row * (2 * args.count + args.extra_width);
  for (int i = threadIdx.x; i < args.extra_width; i += kCandidateThreads)
    out[2 * args.count + i] = args.extra[row * args.extra_width + i];

  uint64_t own = 0;
#pragma unroll 8
  for (int id = threadIdx.x; id < args.vocabulary; id += kCandidateThreads) own = Max{}(own, ranking(logits, id));
  for (int rank = 0; rank < args.count; ++rank) {
    const uint64_t best = best_of_block(own);
    const int taken = static_cast<int>(~static_cast<uint32_t>(best));
    const int owner = taken % kCandidateThreads;
    uint64_t next = 0;
    for (int id = owner + threadIdx.x * kCandidateThreads; id < args.vocabulary;
         id += kCandidateThreads * kCandidateThreads) {
      if (const uint64_t each = ranking(logits, id); each < best) next = Max{}(next, each);
    }
    next = best_of_block(next);
    if (threadIdx.x != owner) continue;
    own = next;
    out[rank] = static_cast<float>(taken);
    out[args.count + rank] = unordered(best >> 32);
  }
}

}  // namespace

void convolve_blocks(const Queue& queue, const BlockConvolutionArgs& args) {
  launch(queue, block_convolution_kernel,
         {.blocks = dim3(ceil_div(args.width, kConvolutionThreads), args.runs.tokens, args.runs.count),
          .threads = kConvolutionThreads},
         args);
}

void list_candidates(const Queue& queue, const CandidatesArgs& args) {
  launch(queue, candidates_kernel, {.blocks = dim3(args.rows), .threads = kCandidateThreads}, args);
}

}  // namespace sluice::cuda
