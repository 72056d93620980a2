// The short convolution. A thread takes one column of a stretch of tokens, and asks for all of its inputs at once.

#include <algorithm>

#include "backend/cuda/ops/elementwise.cuh"
#include "backend/cuda/ops/recurrent.cuh"
#include "base/arithmetic.h"

namespace sluice::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kTapsAtOnce = 4;
constexpr int kLongStretch = 8;

// kAnyForm allows for a bias, and for any activation.
template <int kTokens, bool kAnyForm>
__global__ void __launch_bounds__(kThreads) convolution_kernel(const __grid_constant__ ConvolutionArgs args) {
  constexpr int kInputs = kTokens + kTapsAtOnce - 1;
  let_next_kernel_start();
  const StatefulRun run(args.states, blockIdx.y);
  const int column = blockIdx.x * kThreads + threadIdx.x;
  if (run.tokens.count == 0 || column >= args.width) {
    if (blockIdx.y == 0) wait_for_previous_kernel();  // the first sequence's blocks do the waiting
    return;
  }
  const ConvolvedColumn inputs(args, run, column);
  const int kept = args.tap_count - 1;
  for (int tap = 0; tap <= kept && blockIdx.z == 0; ++tap) {
    prefetch_to_l2(args.taps + tap * args.width + column);
    if (const float* earlier = inputs.find(tap - kept); earlier != nullptr && tap < kept) prefetch_to_l2(earlier);
  }
  wait_for_previous_kernel();

  for (int first = blockIdx.z * kTokens; first < run.tokens.count; first += gridDim.z * kTokens) {
    float sums[kTokens];
#pragma unroll
    for (float& sum : sums) sum = kAnyForm && args.bias != nullptr ? args.bias[column] : 0;
#pragma unroll 1
    for (int first_tap = 0; first_tap <= kept; first_tap += kTapsAtOnce) {
      const int first_input = first - kept + first_tap;
      float taps[kTapsAtOnce];
      float x[kInputs];
#pragma unroll
      for (int i = 0; i < kTapsAtOnce; ++i) taps[i] = args.taps[min(first_tap + i, kept) * args.width + column];
#pragma unroll
      for (int i = 0; i < kInputs; ++i) {
        const float* from = inputs.find(first_input + i);
        x[i] = from != nullptr ? *from : 0;
      }
#pragma unroll
      for (int i = 0; i < kTapsAtOnce; ++i) {
        if (first_tap + i > kept) break;
#pragma unroll
        for (int token = 0; token < kTokens; ++token) sums[token] = fmaf(taps[i], x[token + i], sums[token]);
      }
      if (first_input + kInputs <= inputs.first_kept()) continue;
#pragma unroll
      for (int i = 0; i < kInputs; ++i) inputs.keep(first_input + i, x[i]);
    }
    float* out = args.out + (run.tokens.first_row + first) * args.width + column;
#pragma unroll
    for (int token = 0; token < kTokens; ++token) {
      if (first + token >= run.tokens.count) break;
      out[token * args.width] =
          kAnyForm ? activated(args.activation, sums[token]) : sigmoid_share(sums[token], sums[token]);
    }
  }
}

template <int kTokens>
void launch_stretches(const Queue& queue, const ConvolutionArgs& args) {
  const Sequences& sequences = args.states.sequences;
  const dim3 blocks(ceil_div(args.width, kThreads), sequences.count,
                    std::min(ceil_div(sequences.tokens, kTokens), 1024));
  const bool usual = args.bias == nullptr && args.activation == Activation::Silu;
  launch(queue, usual ? convolution_kernel<kTokens, false> : convolution_kernel<kTokens, true>,
         {.blocks = blocks, .threads = kThreads}, args);
}

}  // namespace

void short_convolution(const Queue& queue, const ConvolutionArgs& args) {
  const Sequences& sequences = args.states.sequences;
  if (sequences.count * sequences.tokens == 1) return launch_stretches<1>(queue, args);
  launch_stretches<kLongStretch>(queue, args);
}

}  // namespace sluice::cuda
