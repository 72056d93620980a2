#ifdef __x86_64__

#include <immintrin.h>

#include <cstring>

#include "backend/cpu/simd/target.h"
#include "backend/cpu/stored/kernels.h"

SLUICE_TARGET_BEGIN("avx2,fma,f16c")

#include "backend/cpu/stored/row_product.h"

namespace sluice::cpu::stored {
namespace {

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
struct UnquantizedRow {
  SLUICE_INLINE static void add(const StoredProduct& product, const std::byte* row, RowSums& sums) {
    constexpr int kBytes = kFormat == Format::F32 ? 4 : kFormat == Format::F8_E4M3 ? 1 : 2;
    for (int first = 0; first < product.columns; first += kStripColumns, row += kStripColumns * kBytes) {
      const int strip = first / kStripColumns;
      const int count = std::min(kStripColumns, product.columns - first);
      prefetch(row, kStripColumns * kBytes);
      for (int token = 0; token < product.tokens; ++token) {
        const float* values = product.in[token][strip].values.data();
        __m256 sum = sums[token][strip % kChains];
        for (ptrdiff_t at = 0; at < count; at += 8)
          sum = _mm256_fmadd_ps(eight_weights<kFormat>(row + at * kBytes, product.f16_scale),
                                _mm256_load_ps(values + at), sum);
        sums[token][strip % kChains] = sum;
      }
    }
  }
};

template <class Block>
struct RowOf : std::type_identity<QuantizedRow<StripCodes<Block>, Block>> {};
template <Format kFormat>
struct RowOf<Unquantized<kFormat>> : std::type_identity<UnquantizedRow<kFormat>> {};

void multiply(Format format, const StoredProduct& product) {
  if (product.columns % 8 != 0) return portable_stored_kernels().multiply(format, product);
  visit_block(format,
              [&]<class Block>(std::type_identity<Block>) { multiply_rows<typename RowOf<Block>::type>(product); });
}

void round(const float* values, int count, Strip* row, int span) { round_span(values, count, row, span); }
void finish(float* sums, int count, float scale, const float* bias) { finish_sums(sums, count, scale, bias); }
void gate(const Gating& gating, const float* gates, float* ups, int count) { gate_values(gating, gates, ups, count); }

}  // namespace
}  // namespace sluice::cpu::stored

SLUICE_TARGET_END

const sluice::cpu::StoredKernels& sluice::cpu::avx2_stored_kernels() {
  static constexpr StoredKernels kKernels{stored::multiply, stored::round, stored::finish, stored::gate};
  return kKernels;
}

#endif
