#pragma once

// What the kernels that work within a row share.

#include "backend/cuda/device/ptx.cuh"
#include "backend/cuda/ops/view.h"
#include "plan/activation.h"

namespace sluice::cuda {

template <class Element = half>
SLUICE_DEVICE float element(const View& view, int64_t row, int column) {
  if (view.floats != nullptr) return view.floats[row * view.width + column];
  const float scale = view.scale * (view.token_scales != nullptr ? view.token_scales[row] : 1);
  return static_cast<float>(load<Element>(view.operand.at(row, column))) * scale;
}

// x * sigmoid(steepness)
SLUICE_DEVICE float sigmoid_share(float x, float steepness) { return __fdividef(x, 1 + __expf(-steepness)); }

// SiLU and GELU are both gate * sigmoid(gate * (linear + cubic * gate^2)).
struct SmoothGate {
  float linear;
  float cubic;

  SLUICE_DEVICE explicit SmoothGate(Activation activation)
      : linear(activation == Activation::Gelu ? 1.5957691216F : 1),
        cubic(activation == Activation::Gelu ? 0.044715F * linear : 0) {}

  SLUICE_DEVICE float operator()(float gate, float x) const {
    return sigmoid_share(gate, gate * fmaf(cubic * gate, gate, linear)) * x;
  }
};

SLUICE_DEVICE float activated(Activation activation, float x) {
  switch (activation) {
    case Activation::Identity: break;
    case Activation::Silu:
    case Activation::Gelu: return SmoothGate(activation)(x, 1);
    case Activation::Sigmoid: return sigmoid_share(1, x);
    case Activation::GeluErf: return x * normcdff(x);
    case Activation::Tanh: return tanhf(x);
    case Activation::ReluSquared: return x < 0 ? 0 : x * x;
  }
  return x;
}

// The activation must be sigmoidal unless kAnyForm is set.
template <bool kAnyForm = false>
SLUICE_DEVICE float gated(const Gating& gating, float gate, float x) {
  if (kAnyForm && !is_sigmoidal(gating.activation)) return activated(gating.activation, gate) * x;
  if (gating.activation == Activation::Sigmoid) return sigmoid_share(x, gate);
  if (!gating.clamped) return SmoothGate(gating.activation)(gate, x);
  // Written so that a NaN stays one.
  const auto at_most = [](float value, float limit) { return value > limit ? limit : value; };
  gate = at_most(gate, gating.limit);
  return sigmoid_share(gate, gating.slope * gate) * (1 - at_most(-at_most(x, gating.limit), gating.limit));
}

// Combines a value from each of the block's threads, in a fixed order. 0 must be neutral. Two calls need a
// barrier between them.
template <class Combine>
SLUICE_DEVICE float across_threads(float value, Combine combine) {
  __shared__ float of_warp[32];
  value = across_lanes(value, combine);
  if (lane_index() == 0) of_warp[threadIdx.x / 32] = value;
  __syncthreads();
  return across_lanes(lane_index() < blockDim.x / 32 ? of_warp[lane_index()] : 0, combine);
}

// The exponent of the power of two that brings `largest` just inside the range of F16.
SLUICE_DEVICE int shift_for_f16(float largest) {
  return 14 + 127 - (__float_as_int(fminf(fmaxf(largest, 0x1p-100F), 0x1p127F)) >> 23);
}

SLUICE_DEVICE float power_of_two(int exponent) { return __int_as_float((127 + exponent) << 23); }

// Writes value(column) into a row of an operand, scaled by the power of two that suits the largest, and returns what
// undoes that. By the whole block.
SLUICE_DEVICE float fit_row(const Operand& out, int64_t row, int width, auto value) {
  float largest = 0;
#pragma unroll 4
  for (int column = threadIdx.x; column < width; column += blockDim.x) largest = fmaxf(largest, fabsf(value(column)));
  const int shift = shift_for_f16(across_threads(largest, Max{}));
#pragma unroll 4
  for (int column = threadIdx.x; column < out.pitch; column += blockDim.x) {
    store(out.at(row, column), __float2half(column < width ? value(column) * power_of_two(shift) : 0));
  }
  return power_of_two(-shift);
}

}  // namespace sluice::cuda
