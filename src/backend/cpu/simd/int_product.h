#pragma once

// The product of quantized weights and 8-bit activations. For several tokens a span of weights is decoded once and
// then meets them all, so in a prompt the format's cost all but vanishes.

#include "backend/cpu/simd/decode.h"

namespace sluice::cpu::simd {

// The integer sums of kTokens tokens with a group of a panel, for each of its vectors.
// `weights` is a PackedSpan or a DecodedSpan, here and below.
template <class S, int kTokens, class Weights>
[[gnu::always_inline]] inline auto multiply_codes(const Weights& weights, int group, const QuantizedSpan* in) {
  constexpr CodeShape kShape = Weights::kShape;
  constexpr int kQuads = kShape.group_quads();
  constexpr int kVectors = kPanelRows / S::kLanes;
  std::array<std::array<typename S::Ints, kVectors>, kTokens> totals{};
  std::array<std::array<typename S::Ints, kVectors>, kTokens> partials{};
#pragma GCC unroll 8
  for (int done = 1; done <= kQuads; ++done) {
    const int quad = group * kQuads + done - 1;
#pragma GCC unroll 8
    for (int t = 0; t < kTokens; ++t) {
      const auto values = splat_quad<S>(in[t].values.data(), quad);
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        partials[t][v] = S::template add_products<kShape.is_signed>(partials[t][v], weights.codes(quad, v), values);
        if (done % kShape.partial_quads != 0) continue;
        totals[t][v] = S::add_partial(totals[t][v], partials[t][v]);
        partials[t][v] = typename S::Ints{};
      }
    }
  }
  return totals;
}

// Adds a span's products with kTokens tokens to their sums.
template <class S, int kTokens, class Weights>
[[gnu::always_inline]] inline void multiply_span(const Weights& weights, const QuantizedSpan* in, Rows sums) {
  using Floats = typename S::Floats;
  constexpr CodeShape kShape = Weights::kShape;
  constexpr int kVectors = kPanelRows / S::kLanes;
#pragma GCC unroll 2
  for (int group = 0; group < kShape.groups; ++group) {
    const auto totals = multiply_codes<S, kTokens>(weights, group, in);
#pragma GCC unroll 8
    for (int t = 0; t < kTokens; ++t) {
      const Floats scale = splat<S>(in[t].scale);
      const Floats in_sum = splat<S>(kShape.groups == 1 ? in[t].sum : in[t].half_sums[group]);
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        const Affine<S> affine = weights.affine(group, v);
        auto sum = load<Floats>(sums[t] + v * S::kLanes);
        if constexpr (!kShape.is_signed) sum = S::fma(affine.offset, in_sum, sum);
        store(S::fma(to_floats<S>(totals[t][v]), affine.scale * scale, sum), sums[t] + v * S::kLanes);
      }
    }
  }
}

// In tiles of kTokens, and then of fewer.
template <class S, int kTokens, class Weights>
[[gnu::always_inline]] inline void multiply_tiles(const Weights& weights, const QuantizedSpan* in, int tokens,
                                                  Rows sums) {
  for (; tokens >= kTokens; tokens -= kTokens, in += kTokens, sums.data = sums[kTokens])
    multiply_span<S, kTokens>(weights, in, sums);
  if constexpr (kTokens > 1) multiply_tiles<S, (kTokens + 1) / 2>(weights, in, tokens, sums);
}

// Formats of one shape share this code.
template <class S, CodeShape kShape>
[[gnu::noinline]] void multiply_tokens(const DecodedSpan<S, kShape>& weights, const QuantizedSpan* in, int tokens,
                                       Rows sums) {
  multiply_tiles<S, S::kTileTokens>(weights, in, tokens, sums);
}

template <class S, class Tile, bool kOneToken>
void multiply_panels(const IntProduct& product) {
  using Packed = PackedSpan<S, Tile>;
  constexpr int kSpans = Tile::kColumns / kSpan;
  constexpr int kSpanBytes = sizeof(Tile) / kSpans;
  const auto [in, tokens, panels, depth, out] = product;
  for (int token = 0; token < tokens; ++token) std::fill_n(out[token], panels.count * kPanelRows, 0.0F);
  for (size_t span = 0; span < static_cast<size_t>(depth / kSpan); ++span) {
    const std::byte* tile = panels.first + span / kSpans * sizeof(Tile);
    const int within = span % kSpans;
    for (int panel = 0; panel < panels.count; ++panel, tile += panels.stride) {
      prefetch<S>(tile, panels.prefetch + within * kSpanBytes, kSpanBytes);
      const Packed weights(*reinterpret_cast<const Tile*>(tile), within);
      const Rows sums{out.data + panel * kPanelRows, out.stride};
      if constexpr (kOneToken) {
        multiply_span<S, 1>(weights, in + span, sums);
      } else {
        const DecodedSpan<S, Packed::kShape> decoded(weights);
        multiply_tokens(decoded, in + span * tokens, tokens, sums);
      }
    }
  }
}

// Both ways do the same arithmetic.
template <class S, class Tile>
void int_product(const IntProduct& product) {
  (product.tokens == 1 ? multiply_panels<S, Tile, true> : multiply_panels<S, Tile, false>)(product);
}

// A NaN or an infinity among the values makes the scale one too, so it reaches the logits.
template <class S>
void quantize(const float* in, int spans, QuantizedSpan* out, int stride) {
  using Floats = typename S::Floats;
  using Ints = typename S::Ints;
  constexpr int kHalf = kSpan / 2;
  for (int span = 0; span < spans; ++span, in += kSpan, out += stride) {
    Ints magnitudes{};
    for (int i = 0; i < kSpan; i += S::kLanes) magnitudes = max(magnitudes, load<Ints>(in + i) & 0x7fffffff);
    const auto largest = std::bit_cast<float>(max_lanes<S>(magnitudes));
    const float inverse = largest > 1e-30F ? 127 / largest : 0;
    out->scale = largest / 127;
    for (int half = 0; half < 2; ++half) {
      Floats sum{};
      for (int i = half * kHalf; i < (half + 1) * kHalf; i += S::kLanes) {
        const Floats rounded = S::fma(load<Floats>(in + i), splat<S>(inverse), splat<S>(kRounder));
        S::store_low_bytes(reinterpret_cast<Ints>(rounded), &out->values[i]);
        sum += rounded - kRounder;
      }
      out->half_sums[half] = sum_lanes<S>(sum);
    }
    out->sum = (out->half_sums[0] + out->half_sums[1]) * out->scale;
    for (float& sum : out->half_sums) sum *= out->scale;
  }
}

}  // namespace sluice::cpu::simd
