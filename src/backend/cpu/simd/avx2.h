#pragma once

// The operations that AVX2 and AVX-VNNI have in common. Include it where the target is one of those.

#include "backend/cpu/simd/vector.h"

namespace sluice::cpu::simd {

// `Set` gives each file a copy of its own, which is compiled for that file's target.
template <class Set>
struct Avx2Vectors {
  using Floats = float __attribute__((vector_size(32)));
  using Ints = int32_t __attribute__((vector_size(32)));
  using Words = uint32_t __attribute__((vector_size(32)));
  using Bytes = int8_t __attribute__((vector_size(32)));
  static constexpr int kLanes = 8, kProductRows = 6, kSums = 12, kTilePanels = 1;

  static Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
  static Ints widen(const int8_t* from) { return reinterpret_cast<Ints>(_mm256_cvtepi8_epi32(_mm_loadu_si64(from))); }
  static Words widen(const uint16_t* from) {
    return reinterpret_cast<Words>(_mm256_cvtepu16_epi32(load<__m128i>(from)));
  }
  static Floats load_f16(const uint16_t* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
  static void store_f16(Floats values, uint16_t* to) { store(_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT), to); }
  static void store_low_bytes(Ints values, int8_t* to) {
    const __m256i bytes = _mm256_shuffle_epi8(reinterpret_cast<__m256i>(values), _mm256_set1_epi32(0x0c080400));
    _mm_storeu_si64(to, _mm_unpacklo_epi32(_mm256_castsi256_si128(bytes), _mm256_extracti128_si256(bytes, 1)));
  }

  static Words pick_bytes(const int8_t* table, Words at) {
    const __m256i both_halves = _mm256_broadcastsi128_si256(load<__m128i>(table));
    return reinterpret_cast<Words>(_mm256_shuffle_epi8(both_halves, reinterpret_cast<__m256i>(at)));
  }
  // Not with the gather instruction, which is microcoded on AMD's processors and on many of Intel's.
  template <class Address>
  [[gnu::always_inline]] static Words load_lanes(const Address& address) {
    return reinterpret_cast<Words>(_mm256_set_m128i(load_four(address, 4), load_four(address, 0)));
  }

 private:
  template <class Address>
  [[gnu::always_inline]] static __m128i load_four(const Address& address, int first) {
    __m128i words = _mm_loadu_si32(address(first));
    words = _mm_insert_epi32(words, load<int>(address(first + 1)), 1);
    words = _mm_insert_epi32(words, load<int>(address(first + 2)), 2);
    return _mm_insert_epi32(words, load<int>(address(first + 3)), 3);
  }
};

}  // namespace sluice::cpu::simd
