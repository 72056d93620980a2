#pragma once

// The arithmetic of a generated token's experts, and of dense matrices that lie in RAM. A GPU and the CPU both follow
// it to the bit, whatever layout each reads, so it does not matter which of them computes a row.
//
// A row of activations is cut into strips of 256 columns, and a strip into 8 spans. Each span is rounded to 8 bits with
// a scale of its own. A quantized weight is scale * code + offset, where a group of 16 or 32 columns shares the scale
// and the offset, and both are exact in F32. A row's product has kChains * 8 sums. Strip s belongs to chain
// s % kChains, and for each group of its span j, in the order of the columns,
//   sum[chain][j] = fma(the integer sum of code * rounded value, scale * span scale, sum[chain][j])
//   sum[chain][j] = fma(offset, span scale * the integer sum of the rounded values, sum[chain][j]), if it has offsets
// An unquantized weight is rounded to F16, the activations stay as they are, and for each column c
//   sum[chain][c % 8] = fma(weight, value, sum[chain][c % 8])
// A chain's eight sums are added as a balanced tree, and the chains in order, starting from zero.

#include <bit>
#include <cmath>
#include <cstdint>

#include "plan/activation.h"

#ifdef __CUDACC__
#define SLUICE_EVERYWHERE __host__ __device__ __forceinline__
#else
#define SLUICE_EVERYWHERE [[gnu::always_inline]] inline
#endif

namespace sluice::int8 {

constexpr int kSpanColumns = 32;
constexpr int kStripSpans = 8;
constexpr int kStripColumns = kStripSpans * kSpanColumns;
constexpr int kChains = 4;

constexpr int strips_in(int columns) { return (columns + kStripColumns - 1) / kStripColumns; }

// Adding this to a small float leaves the nearest integer in the low bits.
constexpr float kRounder = 0x1.8p23F;

// Integers that sort as magnitudes do, with NaN on top.
SLUICE_EVERYWHERE uint32_t magnitude_bits(float value) { return std::bit_cast<uint32_t>(value) & 0x7fffffffU; }

struct SpanRounding {
  float scale;
  float inverse;

  // A NaN or an infinity in the span makes the scale a NaN, so that it reaches the logits.
  SLUICE_EVERYWHERE explicit SpanRounding(uint32_t largest_bits) {
    const auto largest = std::bit_cast<float>(largest_bits);
    scale = fmaf(largest, 1.0F / 127, largest * 0.0F);
    inverse = largest > 1e-30F ? 127 / largest : 0;
  }
  SLUICE_EVERYWHERE int8_t operator()(float value) const {
    return static_cast<int8_t>(std::bit_cast<uint32_t>(fmaf(value, inverse, kRounder)));
  }
};

// Good to 3e-7, and constant beyond 80 on either side. The libraries' functions differ between processors.
SLUICE_EVERYWHERE float exponential(float x) {
  constexpr float kLimit = 80;
  x = x > kLimit ? kLimit : x < -kLimit ? -kLimit : x;
  // x = n * ln 2 + r, with ln 2 in two parts so that the first product is exact.
  const float rounded = fmaf(x, 0x1.715476p0F, kRounder);
  const float n = rounded - kRounder;
  const float r = fmaf(n, -0x1.7f7d1cp-20F, fmaf(n, -0x1.62e4p-1F, x));
  const float tail = fmaf(fmaf(fmaf(1.0F / 720, r, 1.0F / 120), r, 1.0F / 24), r, 1.0F / 6);
  const float series = fmaf(fmaf(fmaf(tail, r, 0.5F), r, 1), r, 1);
  return series * std::bit_cast<float>((std::bit_cast<uint32_t>(rounded) + 127) << 23);
}

SLUICE_EVERYWHERE float sigmoid(float x) { return 1 / (1 + exponential(-x)); }

// The standard normal distribution function, by formula 7.1.26 of Abramowitz and Stegun, which is good to 1e-7.
SLUICE_EVERYWHERE float normal_share(float x) {
  const float t = 1 / fmaf(0.3275911F * 0.70710678F, x < 0 ? -x : x, 1);
  const float tail = fmaf(fmaf(1.061405429F, t, -1.453152027F), t, 1.421413741F);
  const float beyond = 0.5F * t * fmaf(fmaf(tail, t, -0.284496736F), t, 0.254829592F) * exponential(-0.5F * x * x);
  return x < 0 ? beyond : 1 - beyond;
}

SLUICE_EVERYWHERE float activated(Activation activation, float x) {
  switch (activation) {
    case Activation::Identity: break;
    case Activation::Silu: return x * sigmoid(x);
    case Activation::Gelu: return x * sigmoid(1.59576912F * fmaf(0.044715F * x * x, x, x));
    case Activation::Sigmoid: return sigmoid(x);
    case Activation::GeluErf: return x * normal_share(x);
    case Activation::Tanh: return fmaf(2, sigmoid(2 * x), -1);
    case Activation::ReluSquared: return x < 0 ? 0 : x * x;
  }
  return x;
}

SLUICE_EVERYWHERE float gated(const Gating& gating, float gate, float x) {
  if (!gating.clamped) return activated(gating.activation, gate) * x;
  gate = gate > gating.limit ? gating.limit : gate;
  x = x > gating.limit ? gating.limit : x < -gating.limit ? -gating.limit : x;
  return gate * sigmoid(gating.slope * gate) * (x + 1);
}

}  // namespace sluice::int8
