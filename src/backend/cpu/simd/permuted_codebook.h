#pragma once

// AVX-512 looks a codebook up in registers, 64 of its entries at a time. Its gather instruction is microcoded on AMD's
// processors, and there slower even than a load for each lane. Include this where the target is AVX-512.

#include "backend/cpu/simd/vector.h"

namespace sluice::cpu::simd {

using Halves = uint16_t __attribute__((vector_size(64)));
constexpr Halves kHalfLanes = {0,  1,  2,  3,  4,  5,  6,  7,  8,  9,  10, 11, 12, 13, 14, 15,
                               16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31};

// The code of each digit where a weight's sign bit is clear, and where it is set.
using DigitCodes = std::array<std::array<int8_t, 16>, 2>;

template <class Block>
class PermutedCodebook {
 public:
  // An entry for each of 32 indices.
  [[gnu::always_inline]] static __m512i look_up(__m512i indices) {
    return look_up_in<1 << Block::kIndexBits>(kEntries.data(), indices);
  }

  // Each 16-bit lane of the result has the codes of two weights: from an even `column` on, of the lane `entry`.
  [[gnu::always_inline]] static __m512i codes(__m512i entries, Halves entry, Halves column, const DigitCodes& table,
                                              __mmask64 signs) {
    const __m512i chosen = _mm512_permutexvar_epi16(reinterpret_cast<__m512i>(entry), entries);
    __m512i digits = _mm512_srlv_epi16(chosen, reinterpret_cast<__m512i>(column / 2 * kDigitBits));
    // A byte is picked by the low nibble, if the top bit is clear, as it is in a nibble's digit.
    if constexpr (kDigitBits < 4) digits &= _mm512_set1_epi8((1 << kDigitBits) - 1);
    const __m512i plain = _mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(&table[0])), digits);
    return _mm512_mask_shuffle_epi8(plain, signs, _mm512_broadcast_i32x4(load<__m128i>(&table[1])), digits);
  }

 private:
  static constexpr uint16_t kDigitBits = 16 / Block::kWidth;

  // With the even digits in the low byte, and the odd ones in the high byte.
  alignas(64) static constexpr auto kEntries = [] {
    std::array<uint16_t, 1 << Block::kIndexBits> entries{};
    for (int entry = 0; entry < std::ssize(entries); ++entry) {
      for (int i = 0; i < Block::kWidth; ++i)
        entries[entry] |= Block::digit(Block::Codebook::kEntries[entry], i) << (i % 2 * 8 + i / 2 * kDigitBits);
    }
    return entries;
  }();

  template <int kCount>
  [[gnu::always_inline]] static __m512i look_up_in(const uint16_t* table, __m512i indices) {
    const uint16_t* upper = table + kCount / 2;
    if constexpr (kCount == 64) {
      return _mm512_permutex2var_epi16(load<__m512i>(table), indices, load<__m512i>(upper));
    } else {
      return _mm512_mask_blend_epi16(_mm512_test_epi16_mask(indices, _mm512_set1_epi16(kCount / 2)),
                                     look_up_in<kCount / 2>(table, indices), look_up_in<kCount / 2>(upper, indices));
    }
  }
};

}  // namespace sluice::cpu::simd
