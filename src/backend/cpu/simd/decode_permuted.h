#pragma once

// AVX-512's reader of a tile with a codebook.

#include "backend/cpu/simd/decode_codes.h"
#include "backend/cpu/simd/permuted_codebook.h"

namespace sluice::cpu::simd {

template <class S, class Block>
requires(S::kLanes == kPanelRows) class CodeReader<S, CodebookTile<Block>> {
 public:
  using Tile = CodebookTile<Block>;

  [[gnu::always_inline]] CodeReader(const Tile& tile, unsigned span) : tile_(tile), span_(span) {}

  // The compiler looks a pair of entries up once for all its quads.
  [[gnu::always_inline]] typename S::Words operator()(int quad, int /*lane*/) const {
    const int entry = quad * kQuad / Block::kWidth;
    const __m512i pair = PermutedCodebook<Block>::look_up(indices(entry & ~1));
    const Halves own = kHalfLanes / 2 + static_cast<uint16_t>(entry % 2 * kPanelRows);
    const Halves column = kHalfLanes % 2 * 2 + static_cast<uint16_t>(quad * kQuad % Block::kWidth);
    return reinterpret_cast<typename S::Words>(
        PermutedCodebook<Block>::codes(pair, own, column, kCodes, signs(quad, entry)));
  }

 private:
  static constexpr auto kCodes = [] {
    DigitCodes codes{};
    for (int digit = 0; const int level : Block::Codebook::kLevels) {
      const auto steps = static_cast<int>(static_cast<float>(level) / Tile::kStep);
      codes[0][digit] = static_cast<int8_t>(Tile::kZero + (Tile::kSigned ? steps : steps + 1));
      codes[1][digit++] = static_cast<int8_t>(Tile::kZero + (Tile::kSigned ? -steps : steps - 1));
    }
    return codes;
  }();

  size_t first() const { return span_ * (kSpan / Block::kWidth); }

  // Bit e of a row's word is that of the span's entry e.
  [[gnu::always_inline]] __m512i plane(int word) const {
    return reinterpret_cast<__m512i>(load<typename S::Words>(&tile_.words[word]) >> first() % 32);
  }

  // Those of `entry` for each row, and then those of the next entry.
  [[gnu::always_inline]] __m512i indices(int entry) const {
    __m512i indices = _mm512_cvtepu8_epi16(load<__m256i>(&tile_.low[first() + entry]));
    const auto low_halves = reinterpret_cast<__m512i>(kHalfLanes % kPanelRows * 2);
    const auto own_bits = reinterpret_cast<__m512i>((kHalfLanes / kPanelRows + 1) << entry);
#pragma GCC unroll 3
    for (int bit = 0; bit < Tile::kHighBits; ++bit) {
      const __m512i bits = _mm512_permutexvar_epi16(low_halves, plane(Tile::high_word(bit, first())));
      indices = _mm512_mask_add_epi16(indices, _mm512_test_epi16_mask(bits, own_bits), indices,
                                      _mm512_set1_epi16(static_cast<int16_t>(256 << bit)));
    }
    return indices;
  }

  [[gnu::always_inline]] __mmask64 signs(int quad, int entry) const {
    if constexpr (Tile::kSigned) {
      return _mm512_test_epi8_mask(load<__m512i>(&tile_.words[Tile::kSignsAt + span_]),
                                   _mm512_set1_epi8(static_cast<char>(1 << quad)));
    } else {
      const __m512i low_bytes = _mm512_broadcast_i32x4(_mm_setr_epi32(0, 4 * kEachByte, 8 * kEachByte, 12 * kEachByte));
      return _mm512_test_epi8_mask(_mm512_shuffle_epi8(plane(Tile::kSignsAt), low_bytes),
                                   _mm512_set1_epi8(static_cast<char>(1 << entry)));
    }
  }

  const Tile& tile_;
  size_t span_;
};

}  // namespace sluice::cpu::simd
