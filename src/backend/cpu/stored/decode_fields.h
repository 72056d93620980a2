#pragma once

// Sums across lanes are slow. So where a format's codes are plain fields of its bytes, and a span's halves share their
// scale, a vector takes one field of two distant spans. A span's products then add up within their lanes, and all of
// its sum counts as that of its first half.

#include "backend/cpu/stored/decode_codes.h"

namespace sluice::cpu::stored {

template <class Block>
requires OneOf<Block, blocks::Q4_0, blocks::Q4_1, blocks::Q4_K, blocks::IQ4_NL, blocks::IQ4_XS, blocks::MXFP4>
struct StripCodes<Block> {
  __m256i codes[4][2];  // [s][h]: half h of spans s and s + 4, as in Strip::paired

  SLUICE_INLINE explicit StripCodes(const StripBlocks<Block>& strip) {
#pragma GCC unroll 8
    for (int at = 0; at < 8; ++at) {
      const int span = at / 2;
      const int half = at % 2;
      const __m256i bytes = load_halves(bytes_of(strip, span, half), bytes_of(strip, span + 4, half));
      codes[span][half] = with_levels<Block>(field(bytes, 4 * (OneOf<Block, blocks::Q4_K> ? span % 2 : half), 4));
    }
  }

  SLUICE_INLINE void dot_halves(const Strip& in, __m256i (&halves)[2]) const {
    halves[0] = _mm256_hadd_epi32(sums_of_two(in, 0), sums_of_two(in, 2));
    halves[1] = _mm256_setzero_si256();
  }

 private:
  SLUICE_INLINE static const uint8_t* bytes_of(const StripBlocks<Block>& strip, int span, int half) {
    const Block& block = strip.of_span(span);
    if constexpr (OneOf<Block, blocks::Q4_K>) {
      return &block.low[span / 2 * 32 + 16 * half];
    } else if constexpr (OneOf<Block, blocks::IQ4_XS>) {
      return block.low[span].data();
    } else {
      return block.low.data();
    }
  }

  // Two sums of 32 bits for span `first`, and two for the next.
  SLUICE_INLINE __m256i sums_of_two(const Strip& in, int first) const {
    constexpr bool kIsWide = CodeRange<Block>::kBits == 8;  // and fills 16 bits with one pair of products
    __m256i sums[2];
#pragma GCC unroll 2
    for (int i = 0; i < 2; ++i) {
      const __m256i low = paired_products<Block>(codes[first + i][0], in.paired[first + i][0]);
      const __m256i high = paired_products<Block>(codes[first + i][1], in.paired[first + i][1]);
      sums[i] = kIsWide ? _mm256_add_epi32(widened_pairs(low), widened_pairs(high)) : _mm256_add_epi16(low, high);
    }
    return kIsWide ? _mm256_hadd_epi32(sums[0], sums[1]) : widened_pairs(_mm256_hadd_epi16(sums[0], sums[1]));
  }
};

// A byte of Q2_0 has four neighbouring columns. A vector has one of them from each byte of two blocks.
template <>
struct StripCodes<blocks::Q2_0> {
  __m256i codes[2][4];  // [blocks 0 and 2, or 1 and 3][field], as in Strip::dealt

  SLUICE_INLINE explicit StripCodes(const StripBlocks<blocks::Q2_0>& strip) {
#pragma GCC unroll 2
    for (int odd = 0; odd < 2; ++odd) {
      const __m256i bytes = load_halves(strip.of_span(2 * odd).low.data(), strip.of_span(2 * odd + 4).low.data());
#pragma GCC unroll 4
      for (int index = 0; index < 4; ++index) codes[odd][index] = field(bytes, 2 * index, 2);
    }
  }

  SLUICE_INLINE void dot_halves(const Strip& in, __m256i (&halves)[2]) const {
    __m256i sums[2] = {};
#pragma GCC unroll 8
    for (int at = 0; at < 8; ++at) {
      const __m256i products = paired_products<blocks::Q2_0>(codes[at / 4][at % 4], in.dealt[at]);
      sums[at / 4] = _mm256_add_epi16(sums[at / 4], products);
    }
    halves[0] = widened_pairs(_mm256_hadd_epi16(sums[0], sums[1]));
    halves[1] = _mm256_setzero_si256();
  }
};

}  // namespace sluice::cpu::stored
