#pragma once

// Decodes a strip of a row as its file stores it. Codes come as a vector a span, and scales as a lane a span. Include
// it where the target is AVX2.

namespace sluice::cpu::avx2 {

#define SLUICE_INLINE [[gnu::always_inline]] inline

template <class Block, class... Any>
concept OneOf = (std::is_same_v<Block, Any> || ...);

SLUICE_INLINE __m256i load32(const void* from) { return _mm256_loadu_si256(static_cast<const __m256i*>(from)); }
SLUICE_INLINE void store32(void* to, __m256i bytes) { _mm256_storeu_si256(static_cast<__m256i*>(to), bytes); }
SLUICE_INLINE __m128i load16(const void* from) { return _mm_loadu_si128(static_cast<const __m128i*>(from)); }
template <class T>
SLUICE_INLINE T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

SLUICE_INLINE __m256i each_byte(int value) { return _mm256_set1_epi8(static_cast<char>(value)); }

// The `bits` bits from bit `from` of each byte, moved to bit `to`.
SLUICE_INLINE __m256i field(__m256i bytes, int from, int bits, int to = 0) {
  const __m256i moved = from >= to ? _mm256_srli_epi32(bytes, from - to) : _mm256_slli_epi32(bytes, to - from);
  return moved & each_byte(((1 << bits) - 1) << to);
}

// As blocks::nibble.
SLUICE_INLINE __m256i nibbles(const void* bytes) {
  const __m256i twice = _mm256_broadcastsi128_si256(load16(bytes));
  return _mm256_srlv_epi32(twice, _mm256_setr_epi32(0, 0, 0, 0, 4, 4, 4, 4)) & each_byte(15);
}

// A byte of ones for each bit that is set.
SLUICE_INLINE __m256i spread(uint32_t bits) {
  constexpr int64_t kEachByte = 0x0101010101010101;
  const __m256i masks = _mm256_set1_epi64x(static_cast<int64_t>(0x8040201008040201));
  const __m256i bytes = _mm256_shuffle_epi8(_mm256_set1_epi32(static_cast<int>(bits)),
                                            _mm256_setr_epi64x(0, kEachByte, 2 * kEachByte, 3 * kEachByte));
  return _mm256_cmpeq_epi8(bytes & masks, masks);
}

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
  static constexpr int kBits = 7, kZero = 64;
};

template <class Block>
inline constexpr auto kLevelCodes = [] {
  std::array<int8_t, 16> codes{};
  for (size_t i = 0; i < codes.size(); ++i) codes[i] = static_cast<int8_t>(Block::kLevels[i] + CodeRange<Block>::kZero);
  return codes;
}();

// The codebook with a byte for each level. Those of the IQ1 formats are in eighths.
template <class Block>
alignas(64) inline constexpr auto kEntryBytes = [] {
  constexpr int kSteps = Block::kSigns == blocks::Signs::None ? 8 : 1;
  std::array<std::conditional_t<Block::kWidth == 4, uint32_t, uint64_t>, 1 << Block::kIndexBits> entries{};
  for (int entry = 0; entry < std::ssize(entries); ++entry) {
    for (int i = 0; i < Block::kWidth; ++i)
      entries[entry] |= uint64_t{static_cast<uint8_t>(kSteps * Block::level(entry, i))} << 8 * i;
  }
  return entries;
}();

// Makes the compiler read the array back from memory, which is cheaper than taking lanes out of a register.
SLUICE_INLINE void keep_in_memory(auto& array) { asm("" : "+m"(array)); }

// Keeps the compiler from turning a broadcast, which is only a load, into a shuffle.
SLUICE_INLINE __m256i broadcast(const uint32_t& word) {
  __m256i lanes = _mm256_set1_epi32(static_cast<int>(word));
  asm("" : "+x"(lanes));
  return lanes;
}

// Not with the gather instruction, which is microcoded on AMD's processors and on many of Intel's.
template <class Index>
SLUICE_INLINE __m256i look_up_eight(const uint32_t* table, const Index* at) {
  __m256i words = _mm256_blend_epi32(broadcast(table[at[0]]), broadcast(table[at[1]]), 0x02);
  words = _mm256_blend_epi32(words, broadcast(table[at[2]]), 0x04);
  words = _mm256_blend_epi32(words, broadcast(table[at[3]]), 0x08);
  words = _mm256_blend_epi32(words, broadcast(table[at[4]]), 0x10);
  words = _mm256_blend_epi32(words, broadcast(table[at[5]]), 0x20);
  words = _mm256_blend_epi32(words, broadcast(table[at[6]]), 0x40);
  return _mm256_blend_epi32(words, broadcast(table[at[7]]), 0x80);
}

template <class Block>
SLUICE_INLINE __m256i look_up_four(const Block& block, int first) {
  const auto* table = kEntryBytes<Block>.data();
  return _mm256_setr_epi64x(table[block.entry(first)], table[block.entry(first + 1)], table[block.entry(first + 2)],
                            table[block.entry(first + 3)]);
}

// As blocks::even_signs, for the four bytes of each of eight spans.
SLUICE_INLINE __m256i even_signs(__m256i words) {
  __m256i sevens = _mm256_setzero_si256();
  for (int i = 0; i < 4; ++i) sevens |= _mm256_slli_epi32(words, i) & _mm256_set1_epi32(127 << 8 * i);
  __m256i parity = sevens;
  for (int distance = 4; distance > 0; distance /= 2) parity ^= _mm256_slli_epi32(parity, distance);
  return sevens | (parity & each_byte(128));
}

template <blocks::HasCodebook Block>
SLUICE_INLINE void decode_entries(const Block& block, __m256i (&codes)[int8::kStripSpans]) {
  std::array<uint32_t, int8::kStripSpans> signs{};
  if constexpr (std::is_same_v<Block, blocks::IQ3_XXS>) {
    store32(signs.data(), even_signs(load32(block.groups.data())));
    keep_in_memory(signs);
  }
  [[maybe_unused]] std::array<uint16_t, 64> entries;  // where they have a ninth bit
  if constexpr (std::is_same_v<Block, blocks::IQ3_S>) {
    const __m256i masks =
        _mm256_setr_epi16(1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384, -32768);
#pragma GCC unroll 4
    for (int first = 0; first < 64; first += 16) {
      const __m256i high = _mm256_cmpeq_epi16(_mm256_set1_epi16(load<int16_t>(&block.high[first / 8])) & masks, masks);
      store32(&entries[first], _mm256_cvtepu8_epi16(load16(&block.low[first])) | (high & _mm256_set1_epi16(256)));
    }
    keep_in_memory(entries);
  }
#pragma GCC unroll 8
  for (int span = 0; span < int8::kStripSpans; ++span) {
    if constexpr (Block::kSigns == blocks::Signs::Free) signs[span] = load<uint32_t>(&block.sign_bits[4 * span]);
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) {
      if constexpr (OneOf<Block, blocks::IQ2_XXS, blocks::IQ2_XS>) signs[span] |= block.signs(4 * span + i) << 8 * i;
      if constexpr (std::is_same_v<Block, blocks::IQ1_M>)
        signs[span] |= block.lowered(4 * span + i) ? 255U << 8 * i : 0;
    }
    __m256i levels;
    if constexpr (std::is_same_v<Block, blocks::IQ3_XXS>) {
      levels = look_up_eight(kEntryBytes<Block>.data(), &block.low[8 * span]);
    } else if constexpr (std::is_same_v<Block, blocks::IQ3_S>) {
      levels = look_up_eight(kEntryBytes<Block>.data(), &entries[8 * span]);
    } else {
      levels = look_up_four(block, 4 * span);
    }
    const __m256i ones = spread(signs[span]) | each_byte(1);
    if constexpr (Block::kSigns != blocks::Signs::None) levels = _mm256_sign_epi8(levels, ones);
    if constexpr (std::is_same_v<Block, blocks::IQ1_M>) levels = _mm256_add_epi8(levels, ones);
    codes[span] = _mm256_add_epi8(levels, each_byte(CodeRange<Block>::kZero));
  }
}

// Span `span` of a block without a codebook, before any levels.
template <class Block>
SLUICE_INLINE __m256i codes_of_span(const Block& block, int span) {
  using namespace blocks;
  if constexpr (OneOf<Block, Q4_0, Q4_1, IQ4_NL, MXFP4>) {
    return nibbles(block.low.data());
  } else if constexpr (OneOf<Block, Q5_0, Q5_1>) {
    return nibbles(block.low.data()) | (spread(load<uint32_t>(block.high.data())) & each_byte(16));
  } else if constexpr (OneOf<Block, Q8_0>) {
    return load32(block.values.data());
  } else if constexpr (OneOf<Block, IQ4_XS>) {
    return nibbles(block.low[span].data());
  } else if constexpr (OneOf<Block, NVFP4>) {
    const __m256i twice = _mm256_permute4x64_epi64(_mm256_castsi128_si256(load16(&block.low[16 * span])), 0x50);
    return _mm256_srlv_epi64(twice, _mm256_setr_epi64x(0, 4, 0, 4)) & each_byte(15);
  } else if constexpr (OneOf<Block, Q4_K, Q5_K>) {
    __m256i codes = field(load32(&block.low[span / 2 * 32]), span % 2 * 4, 4);
    if constexpr (Block::kBits == 5) codes |= field(load32(block.high.data()), span, 1, 4);
    return codes;
  } else if constexpr (OneOf<Block, Q6_K>) {
    return field(load32(&block.low[span / 4 * 64 + span % 2 * 32]), span % 4 / 2 * 4, 4) |
           field(load32(&block.high[span / 4 * 32]), span % 4 * 2, 2, 4);
  } else if constexpr (OneOf<Block, Q2_K, Q3_K, TQ2_0>) {
    __m256i codes = field(load32(&block.low[span / 4 * 32]), span % 4 * 2, 2);
    if constexpr (Block::kBits == 3) codes |= field(load32(block.high.data()), span, 1, 2);
    return codes;
  } else if constexpr (OneOf<Block, Q2_0>) {  // in the order of Strip::dealt
    const __m256i bytes = _mm256_set1_epi64x(load<int64_t>(&block.low[8 * span]));
    return _mm256_srlv_epi64(bytes, _mm256_setr_epi64x(0, 2, 4, 6)) & each_byte(3);
  } else if constexpr (OneOf<Block, Q1_0>) {
    return spread(load<uint32_t>(&block.signs[4 * span])) & each_byte(2);
  } else {
    std::array<uint8_t, int8::kSpanColumns> codes;
    for (int i = 0; i < int8::kSpanColumns; ++i) codes[i] = static_cast<uint8_t>(block.code(32 * span + i));
    return load32(codes.data());
  }
}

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
struct DecodedStrip {
  static constexpr int kHalves = int8::kSpanColumns / Block::kGroup;
  static constexpr int kBlockSpans = Block::kWeights / int8::kSpanColumns;
  __m256i codes[int8::kStripSpans];
  __m256 scales[kHalves];
  __m256 offsets[kHalves];

  // Where a row ends within the strip, its `last` block stands for the rest, which meet zeros.
  SLUICE_INLINE DecodedStrip(const Block* stored, int last) {
    const Block* of_span[int8::kStripSpans];
#pragma GCC unroll 8
    for (int span = 0; span < int8::kStripSpans; ++span) of_span[span] = stored + std::min(span / kBlockSpans, last);
    if constexpr (blocks::HasCodebook<Block>) {
      decode_entries(*stored, codes);
    } else {
#pragma GCC unroll 8
      for (int span = 0; span < int8::kStripSpans; ++span) {
        codes[span] = codes_of_span(*of_span[span], span % kBlockSpans);
        if constexpr (blocks::HasLevels<Block>)
          codes[span] = _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load16(&kLevelCodes<Block>)), codes[span]);
      }
    }
    if constexpr (kBlockSpans == int8::kStripSpans) {
      decode_nested_scales(*stored);
    } else {
      decode_plain_scales(of_span);
    }
  }

 private:
  SLUICE_INLINE void decode_plain_scales(const Block* const (&of_span)[int8::kStripSpans]) {
    __v8hi bases{};
    __v8hi minimums{};
#pragma GCC unroll 8
    for (int span = 0; span < int8::kStripSpans; ++span) {
      const Block& block = *of_span[span];
      if constexpr (requires { block.d; }) {
        bases[span] = static_cast<int16_t>(block.d);
        if constexpr (kHasOffsets<Block>) minimums[span] = static_cast<int16_t>(block.m);
      } else {
        for (int half = 0; half < kHalves; ++half)
          scales[half][span] = scale_of_group(block, span % kBlockSpans * kHalves + half);
      }
    }
    if constexpr (requires { of_span[0]->d; }) scales[0] = _mm256_cvtph_ps(reinterpret_cast<__m128i>(bases));
    if constexpr (kHasOffsets<Block>) offsets[0] = _mm256_cvtph_ps(reinterpret_cast<__m128i>(minimums));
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
    } else if constexpr (OneOf<Block, IQ3_XXS>) {
      multiples[0] = _mm256_cvtepi32_ps(_mm256_srli_epi32(load32(block.groups.data()), 27) | _mm256_set1_epi32(1));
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

}  // namespace sluice::cpu::avx2
