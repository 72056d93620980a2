#pragma once

// The indices and signs of a block with a codebook, and its codes by a load for each entry.

#include "backend/cpu/stored/vectors.h"

namespace sluice::cpu::stored {

// Codes are unsigned, and this one stands for 0.
constexpr int kCodebookZero = 64;

// The first or the second of each pair of words, in 64 bytes.
template <int kWhich>
SLUICE_INLINE __m256i every_other_word(const void* from) {
  const auto* words = static_cast<const float*>(from);
  const __m256 picked = _mm256_shuffle_ps(_mm256_loadu_ps(words), _mm256_loadu_ps(words + 8), 0x88 + kWhich * 0x55);
  return _mm256_permute4x64_epi64(_mm256_castps_si256(picked), 0xd8);
}

// A blocks::SignsAndScale for each span.
SLUICE_INLINE __m256i signs_and_scales(const blocks::IQ3_XXS& block) { return load32(block.groups.data()); }
SLUICE_INLINE __m256i signs_and_scales(const blocks::IQ2_XXS& block) {
  return every_other_word<1>(block.groups.data());
}

// As blocks::even_signs, for each byte.
SLUICE_INLINE __m256i even_signs(__m256i sevens) {
  __m256i parity = sevens;
  for (int distance = 4; distance > 0; distance /= 2) parity ^= _mm256_slli_epi32(parity, distance);
  return sevens | (parity & each_byte(128));
}

// A bit for each weight that is negated, or in IQ1_M lowered.
template <blocks::HasCodebook Block>
SLUICE_INLINE __m256i decode_signs(const Block& block) {
  using namespace blocks;
  if constexpr (Block::kSigns == Signs::Free) {
    return load32(block.sign_bits.data());
  } else if constexpr (OneOf<Block, IQ3_XXS, IQ2_XXS>) {
    const __m256i words = signs_and_scales(block);
    __m256i sevens = _mm256_setzero_si256();
    for (int i = 0; i < 4; ++i) sevens |= _mm256_slli_epi32(words, i) & _mm256_set1_epi32(127 << 8 * i);
    return even_signs(sevens);
  } else if constexpr (OneOf<Block, IQ2_XS>) {
    const __m256i sevens = _mm256_packus_epi16(_mm256_srli_epi16(load32(block.entries_and_signs.data()), 9),
                                               _mm256_srli_epi16(load32(&block.entries_and_signs[16]), 9));
    return even_signs(_mm256_permute4x64_epi64(sevens, 0xd8));
  } else if constexpr (OneOf<Block, IQ1_M>) {
    const __m256i pairs = _mm256_cvtepu8_epi16(load16(block.high.data()));
    return _mm256_cmpgt_epi8(field(pairs | _mm256_slli_epi16(pairs, 4), 3, 1), _mm256_setzero_si256());
  } else {
    return _mm256_setzero_si256();
  }
}

// How the index of each entry finds its bits beyond the eighth: the two bytes that hold them, and a factor that moves
// them to their place.
template <class Block>
struct HighBits {
  std::array<uint16_t, Block::kWeights / Block::kWidth> bytes{}, factors{};

  constexpr HighBits() {
    for (int entry = 0; entry < std::ssize(bytes); ++entry) {
      const int bit = OneOf<Block, blocks::IQ1_S>   ? entry / 4 * 16 + entry % 4 * 3
                      : OneOf<Block, blocks::IQ1_M> ? entry * 4
                                                    : entry * (Block::kIndexBits - 8);
      bytes[entry] = static_cast<uint16_t>(bit / 8 * 0x101 + 0x100);
      factors[entry] = static_cast<uint16_t>(256 >> bit % 8);
    }
  }
};

// Those of sixteen entries, from `first` on.
template <blocks::HasCodebook Block>
SLUICE_INLINE __m256i decode_indices(const Block& block, int first) {
  using namespace blocks;
  const __m256i all_bits = _mm256_set1_epi16((1 << Block::kIndexBits) - 1);
  if constexpr (OneOf<Block, IQ2_XS>) {
    return load32(&block.entries_and_signs[first]) & all_bits;
  } else if constexpr (OneOf<Block, IQ2_XXS>) {
    const __m256i low = every_other_word<0>(block.groups.data());
    return _mm256_cvtepu8_epi16(first == 0 ? _mm256_castsi256_si128(low) : _mm256_extracti128_si256(low, 1));
  } else if constexpr (OneOf<Block, IQ3_XXS>) {
    return _mm256_cvtepu8_epi16(load16(&block.low[first]));
  } else {
    static constexpr HighBits<Block> kHigh;
    __m256i high;
    if constexpr (OneOf<Block, IQ1_S>) {
      high = _mm256_broadcastsi128_si256(load16(block.groups.data()));
    } else {
      high = _mm256_broadcastsi128_si256(load16(block.high.data()));
    }
    high = _mm256_mullo_epi16(_mm256_shuffle_epi8(high, load32(&kHigh.bytes[first])), load32(&kHigh.factors[first]));
    return _mm256_cvtepu8_epi16(load16(&block.low[first])) | (high & all_bits & _mm256_set1_epi16(~255));
  }
}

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

template <blocks::HasCodebook Block>
SLUICE_INLINE void decode_entries(const Block& block, __m256i (&codes)[int8::kStripSpans]) {
  std::array<uint32_t, int8::kStripSpans> signs;
  store32(signs.data(), decode_signs(block));
  if constexpr (Block::kSigns == blocks::Signs::Even || OneOf<Block, blocks::IQ1_M>) keep_in_memory(signs);
  [[maybe_unused]] std::array<uint16_t, 64> indices;  // where they have a ninth bit
  if constexpr (OneOf<Block, blocks::IQ3_S>) {
#pragma GCC unroll 4
    for (int first = 0; first < 64; first += 16) store32(&indices[first], decode_indices(block, first));
    keep_in_memory(indices);
  }
#pragma GCC unroll 8
  for (int span = 0; span < int8::kStripSpans; ++span) {
    __m256i levels;
    if constexpr (OneOf<Block, blocks::IQ3_XXS>) {
      levels = look_up_eight(kEntryBytes<Block>.data(), &block.low[8 * span]);
    } else if constexpr (OneOf<Block, blocks::IQ3_S>) {
      levels = look_up_eight(kEntryBytes<Block>.data(), &indices[8 * span]);
    } else {
      levels = look_up_four(block, 4 * span);
    }
    const __m256i ones = spread(signs[span]) | each_byte(1);
    if constexpr (Block::kSigns != blocks::Signs::None) levels = _mm256_sign_epi8(levels, ones);
    if constexpr (OneOf<Block, blocks::IQ1_M>) levels = _mm256_add_epi8(levels, ones);
    codes[span] = _mm256_add_epi8(levels, each_byte(kCodebookZero));
  }
}

}  // namespace sluice::cpu::stored
