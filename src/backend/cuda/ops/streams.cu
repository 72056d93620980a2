#include <algorithm>

#include "backend/cuda/device/octet.cuh"
#include "backend/cuda/ops/elementwise.cuh"
#include "backend/cuda/ops/streams.h"
#include "base/arithmetic.h"

namespace sluice::cuda {
namespace {

constexpr int kThreads = 128;

// The first `count` of it, unless it is whole and aligned.
SLUICE_DEVICE void store_octet(float* to, bool is_whole, int count, const Octet& x) {
  if (is_whole) {
    store(to, float4{x[0], x[1], x[2], x[3]});
    store(to + 4, float4{x[4], x[5], x[6], x[7]});
    return;
  }
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    if (i < count) to[i] = x[i];
  }
}

// A thread takes eight columns of every stream. An operand's streams are multiples of that, and have one scale.
__global__ void __launch_bounds__(kThreads) mix_streams_kernel(const __grid_constant__ StreamMixArgs args) {
  const auto [streams, width, tokens] = args.shape;
  const int64_t row = blockIdx.x;
  const int column = (blockIdx.y * kThreads + threadIdx.x) * 8;
  let_next_kernel_start();
  wait_for_previous_kernel();
  if (column >= width) return;
  Octet sums{};
#pragma unroll 4
  for (int stream = 0; stream < streams; ++stream) {
    const int64_t start = (row * streams + stream) * width;
    const Octet gates = load_octet(args.gates + start, column, width);
    const Octet x = args.in.floats != nullptr
                        ? load_octet(args.in.floats + start, column, width)
                        : load_octet(reinterpret_cast<const half*>(args.in.operand.at(row, stream * width + column)));
#pragma unroll
    for (int i = 0; i < 8; ++i) sums[i] += sigmoid_share(x[i], gates[i]);
  }
#pragma unroll
  for (float& sum : sums.values) sum *= args.in.scale / streams;
  store_octet(args.out + row * width + column, width % 4 == 0 && column + 8 <= width, width - column, sums);
}

// Eight columns of one stream, as the op leaves them. `stream` counts through those of all rows. kWhole promises a
// width of whole octets, which saves instructions.
template <bool kWhole>
SLUICE_DEVICE Octet spread_octet(const SpreadArgs& args, int64_t row, int64_t stream, int column) {
  const int width = args.shape.width;
  const auto read = [&](const float* from) {
    return kWhole ? load_octet(from + column) : load_octet(from, column, width);
  };
  float* out = args.out + stream * width;
  const Octet in = read(args.in + row * width);
  Octet x = args.accumulate ? read(out) : Octet{};
  const float share = args.gates != nullptr ? sigmoid_share(args.gain, args.gates[stream]) : 1;
#pragma unroll
  for (int i = 0; i < 8; ++i) x[i] = fmaf(in[i], share, x[i]);
  store_octet(out + column, kWhole || (width % 4 == 0 && column + 8 <= width), width - column, x);
  return x;
}

__global__ void __launch_bounds__(kThreads) spread_streams_kernel(const __grid_constant__ SpreadArgs args) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const int column = (blockIdx.y * kThreads + threadIdx.x) * 8;
  if (column < args.shape.width) spread_octet<false>(args, blockIdx.x / args.shape.streams, blockIdx.x, column);
}

// A block takes one stream of one row.
__global__ void __launch_bounds__(kThreads) match_streams_kernel(const __grid_constant__ MatchArgs args) {
  const int width = args.shape.width;
  const int64_t start = int64_t{blockIdx.x} * width;
  let_next_kernel_start();
  wait_for_previous_kernel();
  float sum = 0;
#pragma unroll 4
  for (int column = threadIdx.x * 8; column < width; column += kThreads * 8) {
    const Octet first = load_octet(args.first + start, column, width);
    const Octet second = load_octet(args.second + start, column, width);
#pragma unroll
    for (int i = 0; i < 8; ++i) sum = fmaf(first[i], second[i], sum);
  }
  const float match = across_threads(sum, Plus{}) * rsqrtf(static_cast<float>(width));
  // Written so that a NaN stays one.
  const float size = fabsf(match) < 1e-6F ? 1e-6F : fabsf(match);
  if (threadIdx.x == 0) args.out[blockIdx.x] = match == 0 ? 0 : copysignf(sqrtf(size), match);
}

// Likewise, and a thread takes eight columns.
__global__ void __launch_bounds__(StreamNormArgs::kMaxWidth / 8)
    norm_streams_kernel(const __grid_constant__ StreamNormArgs args) {
  const auto [streams, width, tokens] = args.spread.shape;
  const int64_t row = blockIdx.x;
  const int64_t stream = row * streams + blockIdx.y;
  const int column = threadIdx.x * 8;
  const bool present = column < width;
  let_next_kernel_start();
  const Octet weights = load_octet(args.weight + blockIdx.y * width, column, width);
  std::byte* out = args.out.at(row, blockIdx.y * width + column);
  const float reciprocal_width = 1.0F / width;
  wait_for_previous_kernel();
  Octet x{};
  if (present) {
    x = args.spread.in != nullptr ? spread_octet<true>(args.spread, row, stream, column)
                                  : load_octet(args.spread.out + stream * width + column);
  }
  const float factor = rsqrtf(fmaf(across_threads(x.sum_of_squares(), Plus{}), reciprocal_width, args.epsilon));
#pragma unroll
  for (int i = 0; i < 8; ++i) x[i] *= factor * weights[i];
  if (present) store(out, x.packed<half>());
}

int stretches(const StreamShape& shape) { return ceil_div(shape.width, 8 * kThreads); }

}  // namespace

void mix_streams(const Queue& queue, const StreamMixArgs& args) {
  launch(queue, mix_streams_kernel, {.blocks = dim3(args.shape.tokens, stretches(args.shape)), .threads = kThreads},
         args);
}

void spread_streams(const Queue& queue, const SpreadArgs& args) {
  const dim3 blocks(args.shape.tokens * args.shape.streams, stretches(args.shape));
  launch(queue, spread_streams_kernel, {.blocks = blocks, .threads = kThreads}, args);
}

void match_streams(const Queue& queue, const MatchArgs& args) {
  launch(queue, match_streams_kernel, {.blocks = dim3(args.shape.tokens * args.shape.streams), .threads = kThreads},
         args);
}

void norm_streams(const Queue& queue, const StreamNormArgs& args) {
  const auto [streams, width, tokens] = args.spread.shape;
  launch(queue, norm_streams_kernel, {.blocks = dim3(tokens, streams), .threads = round_up(width / 8, 32)}, args);
}

}  // namespace sluice::cuda
