#ifdef __x86_64__

#include <immintrin.h>

#include <cstring>

#include "backend/cpu/simd/target.h"
#include "backend/cpu/stored_rows.h"

SLUICE_TARGET_BEGIN("avx2,fma,f16c")

#include "backend/cpu/stored_blocks_avx2.h"

namespace sluice::cpu::avx2 {
namespace {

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

// The integer sums of the first halves of the spans, and those of the second halves.
template <class Block>
SLUICE_INLINE void dot_halves(const __m256i (&codes)[kStripSpans], const Strip& in, __m256i (&halves)[2]) {
  constexpr int kBits = CodeRange<Block>::kBits;
  __m256i pairs[kStripSpans];
#pragma GCC unroll 8
  for (int span = 0; span < kStripSpans; ++span) {
    const __m256i values = load32((std::is_same_v<Block, blocks::Q2_0> ? in.dealt : in.rounded)[span].data());
    pairs[span] = kBits == 8 ? _mm256_maddubs_epi16(_mm256_abs_epi8(codes[span]), _mm256_sign_epi8(values, codes[span]))
                             : _mm256_maddubs_epi16(codes[span], values);
    if constexpr (kBits > 4) pairs[span] = _mm256_madd_epi16(pairs[span], _mm256_set1_epi16(1));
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

template <class Block>
SLUICE_INLINE __m256 add_strip(const DecodedStrip<Block>& weights, const Strip& in, __m256 sum) {
  __m256i dots[2];
  dot_halves<Block>(weights.codes, in, dots);
  __m256i totals[2] = {load32(in.half_sums[0].data()), load32(in.half_sums[1].data())};
  if constexpr (DecodedStrip<Block>::kHalves == 1) {
    dots[0] = _mm256_add_epi32(dots[0], dots[1]);
    totals[0] = _mm256_add_epi32(totals[0], totals[1]);
  }
  const __m256 scales = _mm256_loadu_ps(in.scales.data());
#pragma GCC unroll 2
  for (int half = 0; half < DecodedStrip<Block>::kHalves; ++half) {
    const __v8si dot =
        reinterpret_cast<__v8si>(dots[half]) - CodeRange<Block>::kZero * reinterpret_cast<__v8si>(totals[half]);
    sum = _mm256_fmadd_ps(__builtin_convertvector(dot, __m256), weights.scales[half] * scales, sum);
    if constexpr (kHasOffsets<Block>)
      sum = _mm256_fmadd_ps(weights.offsets[half], scales * _mm256_cvtepi32_ps(totals[half]), sum);
  }
  return sum;
}

template <class Block>
SLUICE_INLINE void add_row(std::type_identity<Block> /*type*/, const StoredProduct& product, const std::byte* row,
                           RowSums& sums) {
  constexpr int kStripBlocks = kStripColumns / Block::kWeights;
  const auto* stored = reinterpret_cast<const Block*>(row);
  const int whole = product.columns / kStripColumns;
  for (int strip = 0; strip < whole; ++strip, stored += kStripBlocks) {
    prefetch(stored, kStripBlocks * sizeof(Block));
    const DecodedStrip<Block> weights(stored, kStripBlocks - 1);
    for (int token = 0; token < product.tokens; ++token)
      sums[token][strip % kChains] = add_strip(weights, product.in[token][strip], sums[token][strip % kChains]);
  }
  if constexpr (kStripBlocks > 1) {
    if (product.columns % kStripColumns == 0) return;
    prefetch(stored, kStripBlocks * sizeof(Block));
    const DecodedStrip<Block> weights(stored, product.columns % kStripColumns / Block::kWeights - 1);
    for (int token = 0; token < product.tokens; ++token)
      sums[token][whole % kChains] = add_strip(weights, product.in[token][whole], sums[token][whole % kChains]);
  }
}

template <Format kFormat>
SLUICE_INLINE __m256 eight_weights(const std::byte* stored, float f16_scale) {
  __m256 weights;
  if constexpr (kFormat == Format::F16) {
    return _mm256_cvtph_ps(load16(stored));
  } else if constexpr (kFormat == Format::F32) {
    weights = _mm256_castsi256_ps(load32(stored));
  } else if constexpr (kFormat == Format::BF16) {
    weights = _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(load16(stored)), 16));
  } else {  // as e4m3_to_float
    const __m128i bits = _mm_slli_epi16(_mm_cvtepi8_epi16(_mm_loadu_si64(stored)), 7) & _mm_set1_epi16(~0x4000);
    const __m128i top = _mm_set1_epi16(0x3f80);
    weights = _mm256_cvtph_ps(bits | _mm_cmpeq_epi16(bits & top, top)) * 256;
  }
  return _mm256_cvtph_ps(_mm256_cvtps_ph(weights * f16_scale, _MM_FROUND_TO_NEAREST_INT));
}

template <Format kFormat>
SLUICE_INLINE void add_row(std::type_identity<Unquantized<kFormat>> /*type*/, const StoredProduct& product,
                           const std::byte* row, RowSums& sums) {
  constexpr int kBytes = kFormat == Format::F32 ? 4 : kFormat == Format::F8_E4M3 ? 1 : 2;
  for (int first = 0; first < product.columns; first += kStripColumns, row += kStripColumns * kBytes) {
    const int strip = first / kStripColumns;
    const int count = std::min(kStripColumns, product.columns - first);
    prefetch(row, kStripColumns * kBytes);
    for (int token = 0; token < product.tokens; ++token) {
      const float* values = product.in[token][strip].values.data();
      __m256 sum = sums[token][strip % kChains];
      for (ptrdiff_t at = 0; at < count; at += 8)
        sum = _mm256_fmadd_ps(eight_weights<kFormat>(row + at * kBytes, product.f16_scale), _mm256_load_ps(values + at),
                              sum);
      sums[token][strip % kChains] = sum;
    }
  }
}

SLUICE_INLINE float total_of(const __m256 (&chains)[kChains]) {
  const __m256 fours = _mm256_hadd_ps(_mm256_hadd_ps(chains[0], chains[1]), _mm256_hadd_ps(chains[2], chains[3]));
  const __m128 eights = _mm256_castps256_ps128(fours) + _mm256_extractf128_ps(fours, 1);
  return 0.0F + eights[0] + eights[1] + eights[2] + eights[3];
}

struct RowMultiplier {
  const StoredProduct& product;

  template <class Block>
  [[gnu::noinline]] void operator()(std::type_identity<Block> type) const {
    RowSums sums = {};
    for (int row = 0; row < product.rows; ++row) {
      add_row(type, product, product.data + row * product.row_bytes, sums);
      for (int token = 0; token < product.tokens; ++token) {
        product.out[token][row] = total_of(sums[token]);
        for (__m256& sum : sums[token]) sum = _mm256_setzero_ps();
      }
    }
  }
};

void multiply(Format format, const StoredProduct& product) {
  if (product.columns % 8 != 0) return portable_stored_kernels().multiply(format, product);
  visit_block(format, RowMultiplier{product});
}

void round(const float* values, int count, Strip* row, int span) { round_span(values, count, row, span); }
void finish(float* sums, int count, float scale, const float* bias) { finish_sums(sums, count, scale, bias); }
void gate(const Gating& gating, const float* gates, float* ups, int count) { gate_values(gating, gates, ups, count); }

}  // namespace
}  // namespace sluice::cpu::avx2

SLUICE_TARGET_END

const sluice::cpu::StoredKernels& sluice::cpu::avx2_stored_kernels() {
  static constexpr StoredKernels kKernels{avx2::multiply, avx2::round, avx2::finish, avx2::gate};
  return kKernels;
}

#endif
