#ifdef __x86_64__

#include "backend/cpu/simd/target_avx512.h"

SLUICE_AVX512_BEGIN

#include "backend/cpu/simd/amx_product.h"
#include "backend/cpu/simd/decode_permuted.h"
#include "backend/cpu/simd/table.h"

namespace sluice::cpu::simd {
namespace {

struct Avx512 {
  using Floats = float __attribute__((vector_size(64)));
  using Ints = int32_t __attribute__((vector_size(64)));
  using Words = uint32_t __attribute__((vector_size(64)));
  using Bytes = int8_t __attribute__((vector_size(64)));
  static constexpr std::string_view kName = "AVX-512 VNNI";
  static constexpr int kLanes = 16, kProductRows = 6, kSums = 24, kTileTokens = 4, kTilePanels = 4;
  static constexpr bool kSignedBytes = false;
  static constexpr bool kPrefetchesBytes = true;

  static Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
  static Ints widen(const int8_t* from) { return reinterpret_cast<Ints>(_mm512_cvtepi8_epi32(load<__m128i>(from))); }
  static Words widen(const uint16_t* from) {
    return reinterpret_cast<Words>(_mm512_cvtepu16_epi32(load<__m256i>(from)));
  }
  static Floats load_f16(const uint16_t* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }
  static void store_f16(Floats values, uint16_t* to) { store(_mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT), to); }
  static void store_low_bytes(Ints values, int8_t* to) {
    store(_mm512_cvtepi32_epi8(reinterpret_cast<__m512i>(values)), to);
  }

  static Words pick_bytes(const int8_t* table, Words at) {
    const __m512i all_quarters = _mm512_broadcast_i32x4(load<__m128i>(table));
    return reinterpret_cast<Words>(_mm512_shuffle_epi8(all_quarters, reinterpret_cast<__m512i>(at)));
  }

  static constexpr int partial_quads(int /*bits*/) { return 8; }

  template <bool kSigned>
  static Ints add_products(Ints partial, Words codes, Words values) {
    return reinterpret_cast<Ints>(_mm512_dpbusd_epi32(
        reinterpret_cast<__m512i>(partial), reinterpret_cast<__m512i>(codes), reinterpret_cast<__m512i>(values)));
  }
  static Ints add_partial(Ints total, Ints partial) { return total + partial; }
};

FormatKernels with_amx(Format format) {
  FormatKernels kernels = for_format<Avx512>(format);
  visit_tile(format, [&]<class Tile>(std::type_identity<Tile>) {
    if constexpr (Tile::kColumns > 1) {
      if constexpr (Tile::Block::kGroup == kSpan) kernels.int_product = amx::product<Avx512, Tile>;
    }
  });
  return kernels;
}

}  // namespace
}  // namespace sluice::cpu::simd

SLUICE_TARGET_END

const sluice::cpu::Kernels& sluice::cpu::avx512_kernels() { return simd::kKernels<simd::Avx512>; }

const sluice::cpu::Kernels& sluice::cpu::amx_kernels() {
  static const Kernels kernels = [] {
    Kernels changed = avx512_kernels();
    changed.name = "AVX-512 VNNI and AMX";
    changed.for_format = simd::with_amx;
    return changed;
  }();
  return kernels;
}

#endif
