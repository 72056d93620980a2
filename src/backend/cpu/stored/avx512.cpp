// AVX-512 for the formats with a codebook. The others take the AVX2 kernels.

#ifdef __x86_64__

#include "backend/cpu/simd/target_avx512.h"
#include "backend/cpu/stored/kernels.h"

SLUICE_AVX512_BEGIN

#include "backend/cpu/simd/permuted_codebook.h"
#include "backend/cpu/stored/row_product.h"

namespace sluice::cpu::stored {
namespace {

// For each digit, its code where the sign bit is clear, and where it is set.
template <class Block>
constexpr auto kSignedDigits = [] {
  simd::DigitCodes codes{};
  for (int digit = 0; const int level : Block::Codebook::kLevels) {
    for (const int sign : {1, -1}) {
      const int code =
          Block::kSigns != blocks::Signs::None ? sign * level : 8 * level + (kHasOffsets<Block> ? 0 : sign);
      codes[sign < 0][digit] = static_cast<int8_t>(kCodebookZero + code);
    }
    ++digit;
  }
  return codes;
}();

// A vector holds two spans, and each 16 bytes of it half a span.
template <class Block>
struct PermutedCodes {
  static constexpr int kVectors = kStripSpans / 2;
  __m512i codes[kVectors];

  SLUICE_INLINE explicit PermutedCodes(const StripBlocks<Block>& strip) {
    using Codebook = simd::PermutedCodebook<Block>;
    constexpr int kVectorEntries = 64 / Block::kWidth;
    const Block& block = *strip.first;
    std::array<uint64_t, kVectors> signs;
    store32(signs.data(), decode_signs(block));
    keep_in_memory(signs);
#pragma GCC unroll 4
    for (int vector = 0; vector < kVectors; ++vector) {
      // The compiler makes each lookup once.
      const int first = vector * kVectorEntries / 32 * 32;
      const __m512i entries = Codebook::look_up(_mm512_inserti64x4(_mm512_castsi256_si512(decode_indices(block, first)),
                                                                   decode_indices(block, first + 16), 1));
      const simd::Halves columns = 2 * simd::kHalfLanes + static_cast<uint16_t>(vector * 64 % (32 * Block::kWidth));
      codes[vector] = Codebook::codes(entries, columns / Block::kWidth, columns % Block::kWidth, kSignedDigits<Block>,
                                      signs[vector]);
    }
  }

  SLUICE_INLINE void dot_halves(const Strip& in, __m256i (&halves)[2]) const {
    __m512i quads[kVectors];
#pragma GCC unroll 4
    for (int vector = 0; vector < kVectors; ++vector)
      quads[vector] =
          _mm512_dpbusd_epi32(_mm512_setzero_si512(), codes[vector], _mm512_load_si512(&in.rounded[2 * vector]));
    const __m512i sums = add_pairs(add_pairs(quads[0], quads[1]), add_pairs(quads[2], quads[3]));
    const __m512i sorted =
        _mm512_permutexvar_epi32(_mm512_setr_epi32(0, 8, 1, 9, 2, 10, 3, 11, 4, 12, 5, 13, 6, 14, 7, 15), sums);
    halves[0] = _mm512_castsi512_si256(sorted);
    halves[1] = _mm512_extracti64x4_epi64(sorted, 1);
  }

 private:
  // As _mm256_hadd_epi32.
  SLUICE_INLINE static __m512i add_pairs(__m512i a, __m512i b) {
    const __m512 even = _mm512_shuffle_ps(_mm512_castsi512_ps(a), _mm512_castsi512_ps(b), 0x88);
    const __m512 odd = _mm512_shuffle_ps(_mm512_castsi512_ps(a), _mm512_castsi512_ps(b), 0xdd);
    return _mm512_add_epi32(_mm512_castps_si512(even), _mm512_castps_si512(odd));
  }
};

void multiply_permuted(Format format, const StoredProduct& product) {
  visit_block(format, [&]<class Block>(std::type_identity<Block>) {
    if constexpr (blocks::HasCodebook<Block>) {
      multiply_rows<QuantizedRow<PermutedCodes<Block>, Block>>(product);
    } else {
      avx2_stored_kernels().multiply(format, product);
    }
  });
}

}  // namespace
}  // namespace sluice::cpu::stored

SLUICE_TARGET_END

const sluice::cpu::StoredKernels& sluice::cpu::avx512_stored_kernels() {
  static const StoredKernels kernels = [] {
    StoredKernels changed = avx2_stored_kernels();
    changed.multiply = stored::multiply_permuted;
    return changed;
  }();
  return kernels;
}

#endif
