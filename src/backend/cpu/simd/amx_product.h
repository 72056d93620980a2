#pragma once

// The integer product on Intel's matrix unit (AMX). One instruction gives the integer sums of 16 tokens with a span of
// a panel. Scaling those takes longer, so their F32 sums stay in registers over a run of spans. The arithmetic is
// multiply_span's, and so are the bits.

#include "backend/cpu/simd/int_product.h"

namespace sluice::cpu::simd::amx {

constexpr int kTokens = 16;
constexpr int kRunSpans = 16;  // decoded at once
constexpr int kRowBytes = 64;

// Two spans are under way at once, and each has three of the unit's eight registers.
constexpr int kSumRegister = 0, kInputRegister = 2, kCodeRegister = 4;

struct RegisterShapes {
  uint8_t palette = 1;
  std::array<uint8_t, 15> reserved{};
  std::array<uint16_t, 16> row_bytes{kRowBytes, kRowBytes, kSpan, kSpan, kRowBytes, kRowBytes};
  std::array<uint8_t, 16> rows{kTokens, kTokens, kTokens, kTokens, kSpan / kQuad, kSpan / kQuad};
};

// GCC 12's intrinsics do not tell the compiler what memory they touch, so these are written out.
inline void configure() {
  static constexpr RegisterShapes kShapes;
  asm volatile("ldtilecfg %0" ::"m"(kShapes));
}
inline void release() { asm volatile("tilerelease"); }

template <int kTurn>
[[gnu::always_inline]] inline void start_span(const void* codes, const QuantizedSpan* in) {
  asm volatile(
      "tilezero %%tmm%c[sums]\n"
      "tileloadd (%[in],%[in_stride]), %%tmm%c[inputs]\n"
      "tileloadd (%[from],%[stride]), %%tmm%c[codes]\n"
      "tdpbssd %%tmm%c[codes], %%tmm%c[inputs], %%tmm%c[sums]" ::[sums] "i"(kSumRegister + kTurn),
      [inputs] "i"(kInputRegister + kTurn), [codes] "i"(kCodeRegister + kTurn), [in] "r"(in),
      [in_stride] "r"(sizeof(QuantizedSpan)), [from] "r"(codes), [stride] "r"(size_t{kRowBytes})
      : "memory");
}

template <int kTurn>
[[gnu::always_inline]] inline void store_sums(void* to) {
  asm volatile("tilestored %%tmm%c0, (%1,%2)" ::"i"(kSumRegister + kTurn), "r"(to), "r"(size_t{kRowBytes}) : "memory");
}

using UnsignedBytes = uint8_t __attribute__((vector_size(kRowBytes)));

// A span of a panel, with the zero point taken off its codes.
template <class S>
struct SignedSpan {
  std::array<typename S::Words, kSpan / kQuad> codes;
  typename S::Floats scale;
  typename S::Floats offset;  // only where the format has no zero point

  template <class Packed>
  [[gnu::always_inline]] void set(const Packed& span) {
    const Affine<S> affine = span.affine(0, 0);
    scale = affine.scale;
    if constexpr (Packed::kShape.zero == Zero::InOffset) offset = affine.offset;
#pragma GCC unroll 8
    for (int quad = 0; quad < kSpan / kQuad; ++quad) {
      const auto bytes = reinterpret_cast<UnsignedBytes>(span.codes(quad, 0));
      codes[quad] = reinterpret_cast<typename S::Words>(bytes - uint8_t{Packed::kZero});
    }
  }
};

// Adds the products of kTokens tokens with a run of spans to their sums.
template <class S, Zero kZero>
[[gnu::noinline]] void multiply_run(std::span<const SignedSpan<S>> run, Strided<const QuantizedSpan> spans, Rows out) {
  static_assert(sizeof(typename S::Ints) == kRowBytes);
  std::array<typename S::Floats, kTokens> sums;
  std::array<std::array<typename S::Ints, kTokens>, 2> totals;
  const auto add_span = [&]<int kTurn>(size_t span) __attribute__((always_inline)) {
    if (span + 1 < run.size()) start_span<1 - kTurn>(run[span + 1].codes.data(), spans[span + 1]);
    store_sums<kTurn>(totals[kTurn].data());
    const QuantizedSpan* in = spans[span];
#pragma GCC unroll 16
    for (int t = 0; t < kTokens; ++t) {
      if constexpr (kZero == Zero::InOffset) sums[t] = S::fma(run[span].offset, splat<S>(in[t].sum), sums[t]);
      sums[t] = S::fma(to_floats<S>(totals[kTurn][t]), run[span].scale * in[t].scale, sums[t]);
    }
  };
  start_span<0>(run[0].codes.data(), spans[0]);
#pragma GCC unroll 16
  for (int t = 0; t < kTokens; ++t) sums[t] = load<typename S::Floats>(out[t]);
  for (size_t span = 0; span < run.size(); span += 2) {
    add_span.template operator()<0>(span);
    if (span + 1 < run.size()) add_span.template operator()<1>(span + 1);
  }
#pragma GCC unroll 16
  for (int t = 0; t < kTokens; ++t) store(sums[t], out[t]);
}

// For formats with one scale a span. With two, fetching the integer sums takes as long as the vector unit's product.
template <class S, class Tile>
void product(const IntProduct& product) {
  const int whole = product.tokens / kTokens * kTokens;
  if (whole < product.tokens) {
    IntProduct rest = product;
    rest.in.data += whole;
    rest.tokens -= whole;
    rest.out.data = product.out[whole];
    int_product<S, Tile>(rest);
  }
  if (whole == 0) return;
  for (int token = 0; token < whole; ++token) std::fill_n(product.out[token], product.panels.count * kPanelRows, 0.0F);
  configure();
  std::array<SignedSpan<S>, kRunSpans> run;
  PanelSet panels = product.panels;
  panels.prefetch = sizeof(Tile) * kRunSpans * kSpan / Tile::kColumns;
  panels.prefetch_into = CacheLevel::L1;  // as it reads one panel at a time
  const size_t spans = product.depth / kSpan;
  for (size_t first = 0; first < spans; first += kRunSpans) {
    const size_t count = std::min<size_t>(kRunSpans, spans - first);
    for (int panel = 0; panel < panels.count; ++panel) {
      for (size_t i = 0; i < count; ++i) run[i].set(fetch_span<S, Tile>(panels, panel, first + i));
      for (int token = 0; token < whole; token += kTokens) {
        multiply_run<S, zero_of<S, Tile>()>({run.data(), count}, {product.in[first] + token, product.in.stride},
                                            {product.out[token] + panel * kPanelRows, product.out.stride});
      }
    }
  }
  release();
}

}  // namespace sluice::cpu::simd::amx
