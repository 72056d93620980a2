#pragma once

// The loops over rows and strips. `Codes` is StripCodes, or another reader with its dot_halves.

#include "backend/cpu/stored/decode_fields.h"
#include "backend/cpu/stored/decode_scales.h"

namespace sluice::cpu::stored {

using int8::kChains;
using int8::kStripColumns;
using int8::kStripSpans;
using RowSums = __m256[kTokensAtOnce][kChains];

// The hardware looks ahead only within a page, and not far enough for one core to keep memory busy.
constexpr int kPrefetchBytes = 2048;

SLUICE_INLINE void prefetch(const void* strip, int bytes) {
  for (int line = 0; line < bytes; line += 64)
    __builtin_prefetch(static_cast<const char*>(strip) + kPrefetchBytes + line);
}

template <class Codes, class Block>
SLUICE_INLINE void add_strip(const StripBlocks<Block>& stored, int strip, const StoredProduct& product, RowSums& sums) {
  prefetch(stored.first, kStripColumns / Block::kWeights * sizeof(Block));
  const Codes codes(stored);
  const StripScales<Block> weights(stored);
  for (int token = 0; token < product.tokens; ++token) {
    const Strip& in = product.in[token][strip];
    __m256i dots[2];
    codes.dot_halves(in, dots);
    __m256 sum = sums[token][strip % kChains];
    __m256i totals[2] = {load32(in.half_sums[0].data()), load32(in.half_sums[1].data())};
    if constexpr (StripScales<Block>::kHalves == 1) {
      dots[0] = _mm256_add_epi32(dots[0], dots[1]);
      totals[0] = _mm256_add_epi32(totals[0], totals[1]);
    }
    const __m256 scales = _mm256_loadu_ps(in.scales.data());
#pragma GCC unroll 2
    for (int half = 0; half < StripScales<Block>::kHalves; ++half) {
      const __v8si dot =
          reinterpret_cast<__v8si>(dots[half]) - CodeRange<Block>::kZero * reinterpret_cast<__v8si>(totals[half]);
      sum = _mm256_fmadd_ps(__builtin_convertvector(dot, __m256), weights.scales[half] * scales, sum);
      if constexpr (kHasOffsets<Block>)
        sum = _mm256_fmadd_ps(weights.offsets[half], scales * _mm256_cvtepi32_ps(totals[half]), sum);
    }
    sums[token][strip % kChains] = sum;
  }
}

template <class Codes, class Block>
struct QuantizedRow {
  SLUICE_INLINE static void add(const StoredProduct& product, const std::byte* row, RowSums& sums) {
    constexpr int kStripBlocks = kStripColumns / Block::kWeights;
    const auto* stored = reinterpret_cast<const Block*>(row);
    const int whole = product.columns / kStripColumns;
    for (int strip = 0; strip < whole; ++strip, stored += kStripBlocks)
      add_strip<Codes, Block>({stored, kStripBlocks - 1}, strip, product, sums);
    if constexpr (kStripBlocks > 1) {
      const int rest = product.columns % kStripColumns / Block::kWeights;
      if (rest > 0) add_strip<Codes, Block>({stored, rest - 1}, whole, product, sums);
    }
  }
};

// The sums of neighbouring lanes, of a and then of b, in each half.
SLUICE_INLINE __m256 add_neighbours(__m256 a, __m256 b) {
  return _mm256_shuffle_ps(a, b, 0x88) + _mm256_shuffle_ps(a, b, 0xdd);
}

// The sums of the first four lanes of each of four rows, and then of their last four. It clears them.
SLUICE_INLINE __m256 take_four_rows(RowSums* rows, int token, int chain) {
  const __m256 fours = add_neighbours(add_neighbours(rows[0][token][chain], rows[1][token][chain]),
                                      add_neighbours(rows[2][token][chain], rows[3][token][chain]));
  for (int row = 0; row < 4; ++row) rows[row][token][chain] = _mm256_setzero_ps();
  return fours;
}

// Writes the totals of a run of rows, a lane a row. Chains that no strip reaches add nothing.
[[gnu::noinline]] static void finish_run(RowSums (&sums)[kRunRows], const StoredProduct& product, int first_row) {
  const int chains = std::min(int8::strips_in(product.columns), kChains);
  const __m256i is_present =
      _mm256_cmpgt_epi32(_mm256_set1_epi32(product.rows - first_row), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
  for (int token = 0; token < product.tokens; ++token) {
    __m256 totals = _mm256_setzero_ps();
    for (int chain = 0; chain < chains; ++chain) {
      const __m256 first = take_four_rows(sums, token, chain);
      const __m256 second = take_four_rows(sums + 4, token, chain);
      totals += _mm256_permute2f128_ps(first, second, 0x20) + _mm256_permute2f128_ps(first, second, 0x31);
    }
    _mm256_maskstore_ps(product.out[token] + first_row, is_present, totals);
  }
}

template <class Row>
[[gnu::noinline]] void multiply_rows(const StoredProduct& product) {
  static_assert(kRunRows == 8);
  RowSums sums[kRunRows];
  for (RowSums& of_row : sums) {
    for (int token = 0; token < product.tokens; ++token)
      for (__m256& sum : of_row[token]) sum = _mm256_setzero_ps();
  }
  for (int first = 0; first < product.rows; first += kRunRows) {
    for (int row = first; row < std::min(first + kRunRows, product.rows); ++row)
      Row::add(product, product.data + row * product.row_bytes, sums[row - first]);
    finish_run(sums, product, first);
  }
}

}  // namespace sluice::cpu::stored
