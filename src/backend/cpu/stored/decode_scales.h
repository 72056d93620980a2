#pragma once

// The scales and offsets of a strip of a row as its file stores it, a lane a span.

#include "backend/cpu/stored/decode_entries.h"

namespace sluice::cpu::stored {

SLUICE_INLINE __m256 each_lane(uint16_t f16) { return _mm256_cvtph_ps(_mm_set1_epi16(static_cast<int16_t>(f16))); }
SLUICE_INLINE __m256 bytes_as_floats(uint32_t low, uint32_t high) {
  return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(static_cast<int64_t>(low | uint64_t{high} << 32))));
}

// A lane for each of the first eight fields of that many bits.
SLUICE_INLINE __m256i fields_of_word(uint32_t word, int bits) {
  const __m256i shifts = _mm256_mullo_epi32(_mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7), _mm256_set1_epi32(bits));
  return _mm256_srlv_epi32(_mm256_set1_epi32(static_cast<int>(word)), shifts) & _mm256_set1_epi32((1 << bits) - 1);
}

// A byte for each of sixteen groups.
SLUICE_INLINE __m128i scale_bytes(const auto& block) { return load16(block.scales.data()); }
SLUICE_INLINE __m128i scale_bytes(const blocks::Q3_K& block) {
  const __m128i low = _mm_srlv_epi64(_mm_set1_epi64x(load<int64_t>(block.scales.data())), _mm_set_epi64x(4, 0));
  const __m128i high = _mm_srlv_epi32(_mm_set1_epi32(load<int32_t>(&block.scales[8])), _mm_setr_epi32(0, 2, 4, 6));
  return _mm_sub_epi8((low & _mm_set1_epi8(15)) | _mm_slli_epi32(high & _mm_set1_epi8(3), 4), _mm_set1_epi8(32));
}

template <class Block>
struct StripScales {
  static constexpr int kHalves = int8::kSpanColumns / Block::kGroup;
  __m256 scales[kHalves];
  __m256 offsets[kHalves];

  SLUICE_INLINE explicit StripScales(const StripBlocks<Block>& strip) {
    if constexpr (Block::kWeights == int8::kStripColumns) {
      decode_nested_scales(*strip.first);
    } else {
      decode_plain_scales(strip);
    }
  }

 private:
  SLUICE_INLINE void decode_plain_scales(const StripBlocks<Block>& strip) {
    __v8hi bases{};  // of whole spans, or of their first halves
    __v8hi second_bases{};
    __v8hi minimums{};
#pragma GCC unroll 8
    for (int span = 0; span < int8::kStripSpans; ++span) {
      const Block& block = strip.of_span(span);
      if constexpr (requires { block.d; }) {
        if (span % strip.kBlockSpans == 0) bases[span] = static_cast<int16_t>(block.d);
        if constexpr (kHasOffsets<Block>) minimums[span] = static_cast<int16_t>(block.m);
      } else {
        const int group = span % strip.kBlockSpans * kHalves;
        bases[span] = block.scale_byte(group);
        if constexpr (kHalves == 2) second_bases[span] = block.scale_byte(group + 1);
      }
    }
    if constexpr (requires { strip.first->d; } && StripBlocks<Block>::kBlockSpans > 1) bases = repeated(bases);
    scales[0] = widen(bases);
    if constexpr (kHalves == 2) scales[1] = widen(second_bases);
    if constexpr (kHasOffsets<Block>) offsets[0] = widen(minimums);
  }

  // Gives each span the lane of its block's first.
  SLUICE_INLINE static __v8hi repeated(__v8hi firsts) {
    constexpr int kFirst = ~(StripBlocks<Block>::kBlockSpans - 1);
    return __builtin_shufflevector(firsts, firsts, 0, 0, 2 & kFirst, 3 & kFirst, 4 & kFirst, 5 & kFirst, 6 & kFirst,
                                   7 & kFirst);
  }

  // F16s, or as the block widens its scale bytes.
  SLUICE_INLINE static __m256 widen(__v8hi stored) {
    if constexpr (OneOf<Block, blocks::MXFP4>) {
      const auto bytes = __builtin_convertvector(stored, __v8si);
      return reinterpret_cast<__m256>(bytes < 2 ? (bytes + 1) << 21 : (bytes - 1) << 23);
    } else if constexpr (OneOf<Block, blocks::NVFP4>) {
      return _mm256_cvtph_ps(reinterpret_cast<__m128i>(stored << Block::kF16Shift)) * Block::kF16Factor;
    } else {
      return _mm256_cvtph_ps(reinterpret_cast<__m128i>(stored));
    }
  }

  SLUICE_INLINE void decode_nested_scales(const Block& block) {
    using namespace blocks;
    __m256 multiples[kHalves];
    __m256 minimums[kHalves];
    if constexpr (OneOf<Block, Q4_K, Q5_K>) {
      const auto [first, second, third] = load<std::array<uint32_t, 3>>(block.packed.data());
      multiples[0] = bytes_as_floats(first & 0x3f3f3f3f, (third & 0x0f0f0f0f) | (first >> 2 & 0x30303030));
      minimums[0] = bytes_as_floats(second & 0x3f3f3f3f, (third >> 4 & 0x0f0f0f0f) | (second >> 2 & 0x30303030));
    } else if constexpr (OneOf<Block, Q6_K, Q3_K, Q2_K>) {
      const __m256i pairs = _mm256_cvtepu16_epi32(scale_bytes(block));
      for (int half = 0; half < kHalves; ++half) {
        const __m256i bytes = _mm256_srai_epi32(_mm256_slli_epi32(pairs, 24 - 8 * half), 24);
        const __m256i nibble = _mm256_set1_epi32(15);
        multiples[half] = _mm256_cvtepi32_ps(OneOf<Block, Q2_K> ? bytes & nibble : bytes);
        minimums[half] = _mm256_cvtepi32_ps(_mm256_srli_epi32(bytes, 4) & nibble);
      }
    } else if constexpr (OneOf<Block, IQ3_XXS, IQ2_XXS>) {
      multiples[0] = _mm256_cvtepi32_ps(_mm256_srli_epi32(signs_and_scales(block), 27) | _mm256_set1_epi32(1));
    } else if constexpr (OneOf<Block, IQ3_S>) {
      multiples[0] = _mm256_cvtepi32_ps(fields_of_word(load<uint32_t>(block.scales.data()), 4)) * 2 + 1;
    } else if constexpr (OneOf<Block, IQ2_XS, IQ2_S>) {
      const __m256i pairs = _mm256_cvtepu8_epi32(_mm_loadu_si64(block.scales.data()));
      multiples[0] = _mm256_cvtepi32_ps(pairs & _mm256_set1_epi32(15)) * 2 + 1;
      multiples[1] = _mm256_cvtepi32_ps(_mm256_srli_epi32(pairs, 4)) * 2 + 1;
    } else if constexpr (OneOf<Block, IQ4_XS>) {
      const __m256i high = _mm256_slli_epi32(fields_of_word(load<uint16_t>(block.high_scales.data()), 2), 4);
      multiples[0] = _mm256_cvtepi32_ps(fields_of_word(load<uint32_t>(block.low_scales.data()), 4) | high) - 32;
    } else {
      for (int half = 0; half < kHalves; ++half) {
        const int second = kHalves + half;
        multiples[half] = _mm256_cvtepi32_ps(
            _mm256_setr_epi32(block.group_scale(half), block.group_scale(second), block.group_scale(kHalves + second),
                              block.group_scale(2 * kHalves + second), block.group_scale(3 * kHalves + second),
                              block.group_scale(4 * kHalves + second), block.group_scale(5 * kHalves + second),
                              block.group_scale(6 * kHalves + second)));
      }
    }
    for (int half = 0; half < kHalves; ++half) {
      scales[half] = each_lane(d_bits(block)) * multiples[half] * code_unit<Block>();
      if constexpr (requires { block.dmin; }) offsets[half] = -(each_lane(block.dmin) * minimums[half]);
    }
    if constexpr (OneOf<Block, IQ1_S>) {
      const __m256i lowered = _mm256_srli_epi32(_mm256_cvtepu16_epi32(load16(block.groups.data())), 15);
      offsets[0] = _mm256_xor_ps(scales[0], _mm256_castsi256_ps(_mm256_slli_epi32(lowered, 31)));
    }
  }
};

}  // namespace sluice::cpu::stored
