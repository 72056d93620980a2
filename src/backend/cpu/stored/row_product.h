#pragma once

// The loops over rows and strips. `Codes` is StripCodes, or another reader with its dot_halves.

#include "backend/cpu/stored/decode_codes.h"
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

SLUICE_INLINE float total_of(const __m256 (&chains)[kChains]) {
  const __m256 fours = _mm256_hadd_ps(_mm256_hadd_ps(chains[0], chains[1]), _mm256_hadd_ps(chains[2], chains[3]));
  const __m128 eights = _mm256_castps256_ps128(fours) + _mm256_extractf128_ps(fours, 1);
  return 0.0F + eights[0] + eights[1] + eights[2] + eights[3];
}

template <class Row>
[[gnu::noinline]] void multiply_rows(const StoredProduct& product) {
  RowSums sums = {};
  for (int row = 0; row < product.rows; ++row) {
    Row::add(product, product.data + row * product.row_bytes, sums);
    for (int token = 0; token < product.tokens; ++token) {
      product.out[token][row] = total_of(sums[token]);
      for (__m256& sum : sums[token]) sum = _mm256_setzero_ps();
    }
  }
}

}  // namespace sluice::cpu::stored
