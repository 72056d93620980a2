#pragma once

// The integer product for 6-bit codes (Q6_K and IQ3_XXS) where partial sums are 16 bits wide, which two quads of such
// codes fill. Four fit once the zero point is taken off, so a partial sum starts at minus the zero point's share, and
// may wrap on its way. Widening it multiplies by the group's whole sub-scale too, so a span is scaled in F32 just once.

#include "backend/cpu/simd/decode.h"

namespace sluice::cpu::simd {

// A lane has two partial sums: of its quads' first two columns, and of their last two. Their values add up to `sums`.
[[gnu::always_inline]] inline int32_t partial_starts(std::array<int16_t, 2> sums) {
  return std::bit_cast<int32_t>(
      std::array{static_cast<int16_t>(-kCentre * sums[0]), static_cast<int16_t>(-kCentre * sums[1])});
}

template <class S, CodeShape kCodeShape, int kPanels>
requires(kCodeShape.zero == Zero::InPartials) class DecodedSpan<S, kCodeShape, kPanels> {
 public:
  static constexpr CodeShape kShape = kCodeShape;
  static constexpr int kVectors = kPanels * kPanelRows / S::kLanes;

  template <class Packed>
  [[gnu::always_inline]] void set(int panel, const Packed& span) {
#pragma GCC unroll 4
    for (int from = 0; from < Packed::kVectors; ++from) {
      const int vector = panel * Packed::kVectors + from;
      block_scales_[vector] = span.block_scale(from);
#pragma GCC unroll 2
      for (int group = 0; group < kShape.groups; ++group) sub_scales_[group][vector] = span.sub_scale(group, from);
#pragma GCC unroll 8
      for (int quad = 0; quad < kSpan / kQuad; ++quad) codes_[quad][vector] = span.codes(quad, from);
    }
  }

  [[gnu::always_inline]] typename S::Words codes(int quad, int vector) const { return codes_[quad][vector]; }
  [[gnu::always_inline]] typename S::Floats block_scale(int vector) const { return block_scales_[vector]; }
  [[gnu::always_inline]] typename S::Ints sub_scale(int group, int vector) const { return sub_scales_[group][vector]; }

 private:
  std::array<std::array<typename S::Words, kVectors>, kSpan / kQuad> codes_;
  std::array<std::array<typename S::Ints, kVectors>, kShape.groups> sub_scales_;
  std::array<typename S::Floats, kVectors> block_scales_;
};

// Adds a span's products with kTokens tokens to their sums. A total is below 2^24, so it is exact in F32.
template <class S, int kTokens, class Weights>
requires(Weights::kShape.zero == Zero::InPartials)
    [[gnu::always_inline]] inline void multiply_span(const Weights& weights, const QuantizedSpan* in, Rows sums) {
  using Ints = typename S::Ints;
  constexpr int kHalfQuads = kSpan / kQuad / 2;
  constexpr int kVectors = Weights::kVectors;
  std::array<std::array<Ints, kVectors>, kTokens> totals{};
  std::array<std::array<Ints, kVectors>, kTokens> partials;
#pragma GCC unroll 8
  for (int quad = 0; quad < kSpan / kQuad; ++quad) {
    const int half = quad / kHalfQuads;
#pragma GCC unroll 8
    for (int t = 0; t < kTokens; ++t) {
      const auto values = splat_quad<S>(in[t].values.data(), quad);
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        Ints& partial = partials[t][v];
        if (quad % kHalfQuads == 0) partial = in[t].half_starts[half] + Ints{};
        partial = S::template add_products<false>(partial, weights.codes(quad, v), values);
        if ((quad + 1) % kHalfQuads != 0) continue;
        totals[t][v] = S::add_partial(totals[t][v], partial, weights.sub_scale(half % Weights::kShape.groups, v));
      }
    }
  }
#pragma GCC unroll 8
  for (int t = 0; t < kTokens; ++t) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      float* sum = sums[t] + v * S::kLanes;
      store(S::fma(to_floats<S>(totals[t][v]), weights.block_scale(v) * in[t].scale, load<typename S::Floats>(sum)),
            sum);
    }
  }
}

}  // namespace sluice::cpu::simd
