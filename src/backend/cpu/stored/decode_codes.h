#pragma once

// The codes of a strip of a row as its file stores it, a vector a span.

#include "backend/cpu/stored/decode_entries.h"

namespace sluice::cpu::stored {

// Codes of 8 bits are signed. Narrower ones are unsigned, and kZero stands for 0.
template <class Block>
struct CodeRange {
  static constexpr int kBits = Block::kBits, kZero = kBits == 8 ? 0 : Block::kZero;
};
template <blocks::HasLevels Block>
struct CodeRange<Block> {
  static constexpr bool kWide = std::is_base_of_v<blocks::NonLinearLevels, Block>;
  static constexpr int kBits = kWide ? 8 : 5, kZero = kWide ? 0 : 12;
};
template <blocks::HasCodebook Block>
struct CodeRange<Block> {
  static constexpr int kBits = 7, kZero = kCodebookZero;
};

template <class Block>
inline constexpr auto kLevelCodes = [] {
  std::array<int8_t, 16> codes{};
  for (size_t i = 0; i < codes.size(); ++i) codes[i] = static_cast<int8_t>(Block::kLevels[i] + CodeRange<Block>::kZero);
  return codes;
}();

// Span `span` of a block without a codebook, before any levels.
template <class Block>
SLUICE_INLINE __m256i codes_of_span(const Block& block, int span) {
  using namespace blocks;
  if constexpr (OneOf<Block, Q5_0, Q5_1>) {
    return nibbles(block.low.data()) | (spread(load<uint32_t>(block.high.data())) & each_byte(16));
  } else if constexpr (OneOf<Block, Q8_0>) {
    return load32(block.values.data());
  } else if constexpr (OneOf<Block, NVFP4>) {
    const __m256i twice = _mm256_permute4x64_epi64(_mm256_castsi128_si256(load16(&block.low[16 * span])), 0x50);
    return _mm256_srlv_epi64(twice, _mm256_setr_epi64x(0, 4, 0, 4)) & each_byte(15);
  } else if constexpr (OneOf<Block, Q5_K>) {
    return field(load32(&block.low[span / 2 * 32]), span % 2 * 4, 4) | field(load32(block.high.data()), span, 1, 4);
  } else if constexpr (OneOf<Block, Q6_K>) {
    return field(load32(&block.low[span / 4 * 64 + span % 2 * 32]), span % 4 / 2 * 4, 4) |
           field(load32(&block.high[span / 4 * 32]), span % 4 * 2, 2, 4);
  } else if constexpr (OneOf<Block, Q2_K, Q3_K, TQ2_0>) {
    __m256i codes = field(load32(&block.low[span / 4 * 32]), span % 4 * 2, 2);
    if constexpr (Block::kBits == 3) codes |= field(load32(block.high.data()), span, 1, 2);
    return codes;
  } else if constexpr (OneOf<Block, Q1_0>) {
    return spread(load<uint32_t>(&block.signs[4 * span])) & each_byte(2);
  } else {
    std::array<uint8_t, int8::kSpanColumns> codes;
    for (int i = 0; i < int8::kSpanColumns; ++i) codes[i] = static_cast<uint8_t>(block.code(32 * span + i));
    return load32(codes.data());
  }
}

template <class Block>
SLUICE_INLINE __m256i with_levels(__m256i codes) {
  if constexpr (blocks::HasLevels<Block>)
    return _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load16(&kLevelCodes<Block>)), codes);
  return codes;
}

// The products of codes and values, added in pairs.
template <class Block>
SLUICE_INLINE __m256i paired_products(__m256i codes, const Strip::Span& span) {
  const __m256i values = load32(span.data());
  if constexpr (CodeRange<Block>::kBits == 8)
    return _mm256_maddubs_epi16(_mm256_abs_epi8(codes), _mm256_sign_epi8(values, codes));
  return _mm256_maddubs_epi16(codes, values);
}

SLUICE_INLINE __m256i widened_pairs(__m256i halves) { return _mm256_madd_epi16(halves, _mm256_set1_epi16(1)); }

template <class Block>
struct StripCodes {
  __m256i codes[int8::kStripSpans];

  SLUICE_INLINE explicit StripCodes(const StripBlocks<Block>& strip) {
    if constexpr (blocks::HasCodebook<Block>) {
      decode_entries(strip.of_span(0), codes);
    } else {
#pragma GCC unroll 8
      for (int span = 0; span < int8::kStripSpans; ++span)
        codes[span] = with_levels<Block>(codes_of_span(strip.of_span(span), span % strip.kBlockSpans));
    }
  }

  // The integer sums of the first halves of the spans, and those of the second halves.
  SLUICE_INLINE void dot_halves(const Strip& in, __m256i (&halves)[2]) const {
    constexpr int kBits = CodeRange<Block>::kBits;
    __m256i pairs[int8::kStripSpans];
#pragma GCC unroll 8
    for (int span = 0; span < int8::kStripSpans; ++span) {
      pairs[span] = paired_products<Block>(codes[span], in.rounded[span]);
      if constexpr (kBits > 4) pairs[span] = widened_pairs(pairs[span]);
    }
    if constexpr (kBits > 4) {
      const __m256i first =
          _mm256_hadd_epi32(_mm256_hadd_epi32(pairs[0], pairs[1]), _mm256_hadd_epi32(pairs[2], pairs[3]));
      const __m256i second =
          _mm256_hadd_epi32(_mm256_hadd_epi32(pairs[4], pairs[5]), _mm256_hadd_epi32(pairs[6], pairs[7]));
      halves[0] = _mm256_permute2x128_si256(first, second, 0x20);
      halves[1] = _mm256_permute2x128_si256(first, second, 0x31);
    } else {  // sixteen such products fit 16 bits
      const __m256i first =
          _mm256_hadd_epi16(_mm256_hadd_epi16(pairs[0], pairs[1]), _mm256_hadd_epi16(pairs[2], pairs[3]));
      const __m256i second =
          _mm256_hadd_epi16(_mm256_hadd_epi16(pairs[4], pairs[5]), _mm256_hadd_epi16(pairs[6], pairs[7]));
      const __m256i both = _mm256_hadd_epi16(first, second);
      halves[0] = _mm256_cvtepi16_epi32(_mm256_castsi256_si128(both));
      halves[1] = _mm256_cvtepi16_epi32(_mm256_extracti128_si256(both, 1));
    }
  }
};

}  // namespace sluice::cpu::stored
