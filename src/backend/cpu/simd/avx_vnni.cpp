// AVX2 with a dot product of bytes, as Intel's desktop processors have. Only the integer product gains from it.

#ifdef __x86_64__

#include <immintrin.h>

#include "backend/cpu/simd/target.h"

SLUICE_TARGET_BEGIN("avx2,fma,f16c,avxvnni")

#include "backend/cpu/simd/avx2.h"
#include "backend/cpu/simd/int_product.h"

namespace sluice::cpu::simd {
namespace {

struct AvxVnni : Avx2Vectors<AvxVnni> {
  // Twelve chains of sums, since two dot products can start each clock and each takes five.
  static constexpr int kTileTokens = 6;
  static constexpr bool kSignedBytes = false;
  static constexpr bool kPrefetchesBytes = true;

  static constexpr int partial_quads(int /*bits*/) { return 8; }

  template <bool kSigned>
  static Ints add_products(Ints partial, Words codes, Words values) {
    return reinterpret_cast<Ints>(_mm256_dpbusd_avx_epi32(
        reinterpret_cast<__m256i>(partial), reinterpret_cast<__m256i>(codes), reinterpret_cast<__m256i>(values)));
  }
  static Ints add_partial(Ints total, Ints partial) { return total + partial; }
};

FormatKernels with_dot_products(Format format) {
  FormatKernels kernels = avx2_kernels().for_format(format);
  visit_tile(format, [&]<class Tile>(std::type_identity<Tile>) {
    if constexpr (Tile::kColumns > 1) kernels.int_product = int_product<AvxVnni, Tile>;
  });
  return kernels;
}

}  // namespace
}  // namespace sluice::cpu::simd

SLUICE_TARGET_END

const sluice::cpu::Kernels& sluice::cpu::avx_vnni_kernels() {
  static const Kernels kernels = [] {
    Kernels changed = avx2_kernels();
    changed.name = "AVX-VNNI";
    changed.for_format = simd::with_dot_products;
    changed.quantize = simd::quantize<simd::AvxVnni>;
    return changed;
  }();
  return kernels;
}

#endif
