#include <algorithm>
#include <array>

#include "backend/cuda/ops/combine.h"
#include "backend/cuda/ops/elementwise.cuh"
#include "base/arithmetic.h"

namespace sluice::cuda {
namespace {

constexpr int kHeld = 4;  // columns that a thread has in flight

// A block takes one stretch of a row: a group of the norm, if there is one.
constexpr int stretch_length(const CombineArgs& args) {
  return args.norm != nullptr ? args.norm_size : std::min(args.width, 1024);
}

// The other forms need more instructions, so they have an instance of their own.
bool is_usual(const CombineArgs& args) {
  return !args.subtracts_mean && args.norm_groups == 1 && args.norm_bias == nullptr &&
         args.activation == Activation::Identity && is_sigmoidal(args.gating.activation);
}

template <bool kAnyForm>
__global__ void combine_kernel(const __grid_constant__ CombineArgs args) {
  let_next_kernel_start();
  const int64_t row = blockIdx.x;
  const int start = blockIdx.y * stretch_length(args);
  const int length = min(stretch_length(args), args.width - start);
  const int first_weight = kAnyForm ? blockIdx.y % args.norm_groups * args.norm_size : 0;
  float mean = 0;
  const auto input = [&](int at) {
    const float x = element(args.in, row, args.first_column + start + at);
    return kAnyForm ? x - mean : x;
  };
  float* out = args.out + row * args.width + start;
  if (args.norm != nullptr && threadIdx.x * 32 < length) prefetch_to_l2(args.norm + threadIdx.x * 32);
  wait_for_previous_kernel();

  if (kAnyForm && args.subtracts_mean) {
    float sum = 0;
    for (int at = threadIdx.x; at < length; at += blockDim.x) sum += input(at);
    mean = across_threads(sum, Plus{}) / length;
    __syncthreads();
  }
  float factor = 1;
  for (int first = 0; first < length; first += kHeld * blockDim.x) {
    float x[kHeld], weight[kHeld], gate[kHeld], residual[kHeld];
    const auto column = [&](int i) { return first + i * static_cast<int>(blockDim.x) + static_cast<int>(threadIdx.x); };
    float squares = 0;
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      const int at = min(column(i), length - 1);
      x[i] = input(at);
      weight[i] = args.norm != nullptr ? args.norm[first_weight + at] : 1;
      gate[i] = args.gate.present() ? element(args.gate, row, args.gate.width == 1 ? 0 : start + at) : 0;
      residual[i] = args.accumulate ? out[at] : 0;
      if (column(i) < length) squares = fmaf(x[i], x[i], squares);
    }
    if (first == 0 && args.norm != nullptr) {
      for (int at = column(kHeld); at < length; at += blockDim.x) squares = fmaf(input(at), input(at), squares);
      factor = rsqrtf(across_threads(squares, Plus{}) / length + args.epsilon);
    }
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      float value = x[i] * factor * weight[i];
      if constexpr (kAnyForm) {
        if (args.norm_bias != nullptr) value += args.norm_bias[first_weight + min(column(i), length - 1)];
        value = activated(args.activation, value);
      }
      if (args.gate.present()) value = gated<kAnyForm>(args.gating, gate[i], value);
      value = (value + residual[i]) * args.scale;
      if (args.softcap != 0) value = args.softcap * tanhf(value / args.softcap);
      if (column(i) < length) out[column(i)] = value;
    }
  }
}

// The most usual case, with four columns a thread. A generated step waits for each of this kernel's instructions.
bool is_in_quads(const CombineArgs& args) {
  const auto has_quads = [](const View& view) { return view.floats != nullptr && view.width % 4 == 0; };
  return has_quads(args.in) && (!args.gate.present() || has_quads(args.gate)) && args.softcap == 0 &&
         (args.first_column | args.width | stretch_length(args)) % 4 == 0 && stretch_length(args) <= 4096;
}

constexpr int kRowsOfWarps = 8;

// A block has one row's stretch, or with kWarpEach a row's for each warp, since small blocks start too slowly.
template <bool kWarpEach>
__global__ void __launch_bounds__(1024) quads_kernel(const __grid_constant__ CombineArgs args) {
  using Quad = std::array<float, 4>;
  let_next_kernel_start();
  const int64_t row = kWarpEach ? blockIdx.x * kRowsOfWarps + threadIdx.x / 32 : blockIdx.x;
  const int at = 4 * (kWarpEach ? lane_index() : threadIdx.x);
  const int column = blockIdx.y * stretch_length(args) + at;
  const bool present = at < stretch_length(args) && column < args.width && row < args.tokens;
  const auto read = [&](bool wanted, const float* from, float otherwise) {
    return bits_as<Quad>(wanted && present ? load<float4>(from) : float4{otherwise, otherwise, otherwise, otherwise});
  };
  const Quad weights = read(args.norm != nullptr, args.norm + at, 1);
  const float reciprocal_length = 1.0F / stretch_length(args);
  float* out = args.out + row * args.width + column;
  wait_for_previous_kernel();

  Quad x = read(true, args.in.floats + row * args.in.width + args.first_column + column, 0);
  const Quad gates = read(args.gate.present(), args.gate.floats + row * args.gate.width + column, 0);
  const Quad residuals = read(args.accumulate, out, 0);
  if (args.norm != nullptr) {
    const float own = fmaf(x[0], x[0], x[1] * x[1]) + fmaf(x[2], x[2], x[3] * x[3]);
    const float squares = kWarpEach ? across_lanes(own, Plus{}) : across_threads(own, Plus{});
    const float factor = rsqrtf(fmaf(squares, reciprocal_length, args.epsilon));
#pragma unroll
    for (int i = 0; i < 4; ++i) x[i] *= factor * weights[i];
  }
  if (args.gate.present()) {
#pragma unroll
    for (int i = 0; i < 4; ++i) x[i] = gated(args.gating, gates[i], x[i]);
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) x[i] = (x[i] + residuals[i]) * args.scale;
  if (present) store(out, bits_as<float4>(x));
}

}  // namespace

void combine(const Queue& queue, const CombineArgs& args) {
  const int threads = std::min(round_up(ceil_div(stretch_length(args), kHeld), 32), 1024);
  const int stretches = ceil_div(args.width, stretch_length(args));
  if (is_usual(args) && is_in_quads(args) && threads == 32 && args.tokens > kRowsOfWarps) {
    return launch(queue, quads_kernel<true>,
                  {.blocks = dim3(ceil_div(args.tokens, kRowsOfWarps), stretches), .threads = 32 * kRowsOfWarps}, args);
  }
  auto* kernel = combine_kernel<true>;
  if (is_usual(args)) kernel = is_in_quads(args) ? quads_kernel<false> : combine_kernel<false>;
  launch(queue, kernel, {.blocks = dim3(args.tokens, stretches), .threads = threads}, args);
}

}  // namespace sluice::cuda
