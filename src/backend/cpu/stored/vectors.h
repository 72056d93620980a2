#pragma once

// What the x86 kernels of this folder do with bytes. Include their headers where the target has AVX2.

namespace sluice::cpu::stored {

#define SLUICE_INLINE [[gnu::always_inline]] inline

template <class Block, class... Any>
concept OneOf = (std::is_same_v<Block, Any> || ...);

SLUICE_INLINE __m256i load32(const void* from) { return _mm256_loadu_si256(static_cast<const __m256i*>(from)); }
SLUICE_INLINE void store32(void* to, __m256i bytes) { _mm256_storeu_si256(static_cast<__m256i*>(to), bytes); }
SLUICE_INLINE __m128i load16(const void* from) { return _mm_loadu_si128(static_cast<const __m128i*>(from)); }
SLUICE_INLINE __m256i load_halves(const void* low, const void* high) {
  return _mm256_set_m128i(load16(high), load16(low));
}
template <class T>
SLUICE_INLINE T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

SLUICE_INLINE __m256i each_byte(int value) { return _mm256_set1_epi8(static_cast<char>(value)); }

// The `bits` bits from bit `from` of each byte, moved to bit `to`.
SLUICE_INLINE __m256i field(__m256i bytes, int from, int bits, int to = 0) {
  const __m256i moved = from >= to ? _mm256_srli_epi32(bytes, from - to) : _mm256_slli_epi32(bytes, to - from);
  return moved & each_byte(((1 << bits) - 1) << to);
}

// As blocks::nibble.
SLUICE_INLINE __m256i nibbles(const void* bytes) {
  const __m256i twice = _mm256_broadcastsi128_si256(load16(bytes));
  return _mm256_srlv_epi32(twice, _mm256_setr_epi32(0, 0, 0, 0, 4, 4, 4, 4)) & each_byte(15);
}

// A byte of ones for each bit that is set.
SLUICE_INLINE __m256i spread(uint32_t bits) {
  constexpr int64_t kEachByte = 0x0101010101010101;
  const __m256i masks = _mm256_set1_epi64x(static_cast<int64_t>(0x8040201008040201));
  const __m256i bytes = _mm256_shuffle_epi8(_mm256_set1_epi32(static_cast<int>(bits)),
                                            _mm256_setr_epi64x(0, kEachByte, 2 * kEachByte, 3 * kEachByte));
  return _mm256_cmpeq_epi8(bytes & masks, masks);
}

// Makes the compiler read the array back from memory, which is cheaper than taking lanes out of a register.
SLUICE_INLINE void keep_in_memory(auto& array) { asm("" : "+m"(array)); }

// Where a row ends within a strip, its `last` block stands for the rest, which meet zeros.
template <class Block>
struct StripBlocks {
  static constexpr int kBlockSpans = Block::kWeights / int8::kSpanColumns;
  const Block* first;
  int last;

  SLUICE_INLINE const Block& of_span(int span) const { return first[std::min(span / kBlockSpans, last)]; }
};

}  // namespace sluice::cpu::stored
