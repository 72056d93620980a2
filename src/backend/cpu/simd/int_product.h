#pragma once

// The product of quantized weights and 8-bit activations. For several tokens a span of weights is decoded once and
// then meets them all, so in a prompt the format's cost all but vanishes.

#include "backend/cpu/simd/centred_product.h"

namespace sluice::cpu::simd {

// The integer sums of kTokens tokens with a group of a panel, for each of its vectors.
// `weights` is a PackedSpan or a DecodedSpan, here and below.
template <class S, int kTokens, class Weights>
[[gnu::always_inline]] inline auto multiply_codes(const Weights& weights, int group, const QuantizedSpan* in) {
  constexpr CodeShape kShape = Weights::kShape;
  constexpr int kQuads = kShape.group_quads();
  constexpr int kVectors = Weights::kVectors;
  std::array<std::array<typename S::Ints, kVectors>, kTokens> totals{};
  std::array<std::array<typename S::Ints, kVectors>, kTokens> partials{};
  if constexpr (kShape.zero == Zero::InTotals) {
    constexpr int kShift = std::countr_zero<unsigned>(kByteCentre / Weights::kZero);
    static_assert(Weights::kZero << kShift == kByteCentre);
#pragma GCC unroll 8
    for (int t = 0; t < kTokens; ++t) {
      const auto start = (kShape.groups == 1 ? in[t].start : in[t].half_starts[group]) + typename S::Ints{};
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) partials[t][v] = start >> kShift;
    }
  }
#pragma GCC unroll 8
  for (int done = 1; done <= kQuads; ++done) {
    const int quad = group * kQuads + done - 1;
#pragma GCC unroll 8
    for (int t = 0; t < kTokens; ++t) {
      const auto values = splat_quad<S>(in[t].values.data(), quad);
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        partials[t][v] = S::template add_products<kShape.is_signed()>(partials[t][v], weights.codes(quad, v), values);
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
  constexpr int kVectors = Weights::kVectors;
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
        if constexpr (kShape.zero == Zero::InOffset) sum = S::fma(affine.offset, in_sum, sum);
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

// Formats of one shape share this code. A panel that is left over needs more tokens to keep the multipliers busy.
template <class S, class Decoded>
[[gnu::noinline]] void multiply_tokens(const Decoded& weights, const QuantizedSpan* in, int tokens, Rows sums) {
  constexpr int kPanels = Decoded::kVectors * S::kLanes / kPanelRows;
  multiply_tiles<S, (kPanels < S::kTilePanels ? 2 : 1) * S::kTileTokens>(weights, in, tokens, sums);
}

// Span `span` of a panel. Asks for the weights that will be needed soon.
template <class S, class Tile, bool kOneToken = false>
[[gnu::always_inline]] inline PackedSpan<S, Tile> fetch_span(const PanelSet& panels, int panel, size_t span) {
  constexpr int kSpans = Tile::kColumns / kSpan;
  constexpr int kSpanBytes = sizeof(Tile) / kSpans;
  const std::byte* tile = panels.first + panel * panels.stride + span / kSpans * sizeof(Tile);
  const int within = span % kSpans;
  if constexpr (!kOneToken || S::kPrefetchesBytes || kSpanBytes < kPanelRows * kSpan)
    prefetch<S>(tile, panels.prefetch + within * kSpanBytes, kSpanBytes, panels.prefetch_into);
  return {*reinterpret_cast<const Tile*>(tile), within};
}

// One span of kPanels panels, from `panel` on. Both ways do the same arithmetic.
template <class S, class Tile, bool kOneToken, int kPanels>
[[gnu::always_inline]] inline void multiply_at(const IntProduct& product, int panel, size_t span) {
  const Rows sums{product.out.data + panel * kPanelRows, product.out.stride};
  if constexpr (kOneToken) {
    multiply_span<S, 1>(fetch_span<S, Tile, true>(product.panels, panel, span), product.in[span], sums);
  } else {
    DecodedSpan<S, PackedSpan<S, Tile>::kShape, kPanels> decoded;
#pragma GCC unroll 4
    for (int i = 0; i < kPanels; ++i) decoded.set(i, fetch_span<S, Tile>(product.panels, panel + i, span));
    multiply_tokens<S>(decoded, product.in[span], product.tokens, sums);
  }
}

// Where memory is the limit, each panel gets instructions of its own. A processor that sees one instruction step from
// panel to panel prefetches further ones that nobody reads, which costs Zen 5 up to 40% of its bandwidth.
template <class S, class Tile, bool kOneToken>
void multiply_panels(const IntProduct& given) {
  constexpr bool kOutrunsMemory = S::kLanes >= (blocks::HasCodebook<typename Tile::Block> ? 16 : 8);
  constexpr int kPanels = kOneToken ? 1 : S::kTilePanels;
  const IntProduct product = given;  // which the stores to the sums cannot change
  const int whole = product.panels.count / kPanels * kPanels;
  for (int token = 0; token < product.tokens; ++token)
    std::fill_n(product.out[token], product.panels.count * kPanelRows, 0.0F);
  for (size_t span = 0; span < static_cast<size_t>(product.depth / kSpan); ++span) {
    int panel = 0;
    if constexpr (kOutrunsMemory) {
#pragma GCC unroll 4
      for (int step = 0; step < kStreams / kPanels; ++step, panel += kPanels) {
        if (panel == whole) break;
        multiply_at<S, Tile, kOneToken, kPanels>(product, panel, span);
      }
    }
    if constexpr (!kOutrunsMemory || kPanels > 1) {
      for (; panel < product.panels.count; ++panel) multiply_at<S, Tile, kOneToken, 1>(product, panel, span);
    }
  }
}

template <class S, class Tile>
void int_product(const IntProduct& product) {
  (product.tokens == 1 ? multiply_panels<S, Tile, true> : multiply_panels<S, Tile, false>)(product);
}

// Of the low 16 bits, as signed numbers: the sum of the first two lanes of every four, and that of the last two.
template <class S, int kDistance = S::kLanes / 2>
[[gnu::always_inline]] inline std::array<int16_t, 2> sum_pairs(typename S::Words sums) {
  if constexpr (kDistance != 2) sums += swap_lanes<kDistance>(sums, std::make_integer_sequence<int, S::kLanes>{});
  if constexpr (kDistance == 1) {
    return {static_cast<int16_t>(sums[0]), static_cast<int16_t>(sums[2])};
  } else {
    return sum_pairs<S, kDistance / 2>(sums);
  }
}

// A NaN or an infinity among the values makes the scale one too, so it reaches the logits.
template <class S>
void quantize(const float* in, int spans, QuantizedSpan* out, int stride) {
  using Floats = typename S::Floats;
  using Ints = typename S::Ints;
  using Words = typename S::Words;
  constexpr int kHalf = kSpan / 2;
  constexpr int64_t kSpansAhead = 4;
  for (int span = 0; span < spans; ++span, in += kSpan, out += stride) {
    if (span + kSpansAhead < spans) prefetch_to_write(out + kSpansAhead * stride);
    Ints magnitudes{};
    for (int i = 0; i < kSpan; i += S::kLanes) magnitudes = max(magnitudes, load<Ints>(in + i) & 0x7fffffff);
    const auto largest = std::bit_cast<float>(max_lanes<S>(magnitudes));
    const float inverse = largest > 1e-30F ? 127 / largest : 0;
    const float scale = largest / 127;
    std::array<int, 2> half_sums{};
    for (int half = 0; half < 2; ++half) {
      Words sum{};
      for (int i = half * kHalf; i < (half + 1) * kHalf; i += S::kLanes) {
        const Floats rounded = S::fma(load<Floats>(in + i), splat<S>(inverse), splat<S>(kRounder));
        S::store_low_bytes(reinterpret_cast<Ints>(rounded), &out->values[i]);
        sum += reinterpret_cast<Words>(rounded);
      }
      const std::array<int16_t, 2> pair_sums = sum_pairs<S>(sum);
      half_sums[half] = pair_sums[0] + pair_sums[1];
      out->half_sums[half] = static_cast<float>(half_sums[half]) * scale;
      out->half_starts[half] = CentresCodes<S> ? partial_starts(pair_sums) : -kByteCentre * half_sums[half];
    }
    out->scale = scale;
    out->sum = static_cast<float>(half_sums[0] + half_sums[1]) * scale;
    out->start = -kByteCentre * (half_sums[0] + half_sums[1]);
  }
}

}  // namespace sluice::cpu::simd
