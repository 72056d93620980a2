#ifdef __x86_64__

#include <immintrin.h>

#include "backend/cpu/simd/target.h"

SLUICE_TARGET_BEGIN("avx2,fma,f16c")

#include "backend/cpu/simd/avx2.h"
#include "backend/cpu/simd/table.h"

namespace sluice::cpu::simd {
namespace {

struct Avx2 : Avx2Vectors<Avx2> {
  static constexpr std::string_view kName = "AVX2";
  static constexpr int kTileTokens = 4;
  static constexpr bool kSignedBytes = true;
  static constexpr bool kPrefetchesBytes = false;  // Zen 3 reads them 6 to 11% faster without

  // Partial sums are 16 bits wide, and one quad of 8-bit codes fills them.
  static constexpr int partial_quads(int bits) { return bits == 8 ? 1 : 128 >> bits; }

  template <bool kSigned>
  static Ints add_products(Ints partial, Words codes, Words values) {
    auto unsigned_factors = reinterpret_cast<__m256i>(codes);
    auto signed_factors = reinterpret_cast<__m256i>(values);
    if constexpr (kSigned) {
      signed_factors = _mm256_sign_epi8(signed_factors, unsigned_factors);
      unsigned_factors = _mm256_abs_epi8(unsigned_factors);
    }
    const __m256i products = _mm256_maddubs_epi16(unsigned_factors, signed_factors);
    return in_order(reinterpret_cast<Ints>(_mm256_add_epi16(reinterpret_cast<__m256i>(partial), products)));
  }
  static Ints add_partial(Ints total, Ints partial, Ints factors = 0x10001 + Ints{}) {
    const __m256i widened = _mm256_madd_epi16(reinterpret_cast<__m256i>(partial), reinterpret_cast<__m256i>(factors));
    return in_order(total + reinterpret_cast<Ints>(widened));
  }
  static Ints in_both_halves(Ints factors) {
    const __m256i low_halves =
        _mm256_broadcastsi128_si256(_mm_setr_epi32(0x01000100, 0x05040504, 0x09080908, 0x0d0c0d0c));
    return reinterpret_cast<Ints>(_mm256_shuffle_epi8(reinterpret_cast<__m256i>(factors), low_halves));
  }

  // Keeps the compiler from regrouping a chain of sums into a tree, which needs more registers than there are.
  static Ints in_order(Ints sum) {
    asm("" : "+x"(sum));
    return sum;
  }
};

}  // namespace
}  // namespace sluice::cpu::simd

SLUICE_TARGET_END

const sluice::cpu::Kernels& sluice::cpu::avx2_kernels() { return simd::kKernels<simd::Avx2>; }

#endif
