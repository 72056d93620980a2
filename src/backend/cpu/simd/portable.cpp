#include "backend/cpu/simd/table.h"

namespace sluice::cpu::simd {
namespace {

// The compiler turns these vectors into whatever every processor of the architecture has.
struct Portable {
  using Floats = float __attribute__((vector_size(16)));
  using Ints = int32_t __attribute__((vector_size(16)));
  using Words = uint32_t __attribute__((vector_size(16)));
  using Bytes = int8_t __attribute__((vector_size(16)));
  using Shorts = int16_t __attribute__((vector_size(16)));
  using UnsignedShorts = uint16_t __attribute__((vector_size(16)));
  static constexpr std::string_view kName = "portable";
  static constexpr int kLanes = 4, kProductRows = 2, kSums = 8, kTileTokens = 1, kTilePanels = 1;
  static constexpr bool kSignedBytes = true;
  static constexpr bool kPrefetchesBytes = true;

  static Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }
  static Ints widen(const int8_t* from) { return Ints{from[0], from[1], from[2], from[3]}; }
  static Words widen(const uint16_t* from) {
    using Halves = uint16_t __attribute__((vector_size(8)));
    return __builtin_convertvector(load<Halves>(from), Words);
  }
  static Floats load_f16(const uint16_t* from) {
    const Words bits = widen(from);
    const Words magnitude = bits & 0x7fff;
    const Words normal = (magnitude << 13) + (112U << 23);
    const auto subnormal = reinterpret_cast<Words>(to_floats<Portable>(magnitude) * 0x1p-24F);
    const auto order = reinterpret_cast<Ints>(magnitude);
    const Words widened = order < 0x400 ? subnormal : order < 0x7c00 ? normal : normal + (112U << 23);
    return reinterpret_cast<Floats>(widened | (bits ^ magnitude) << 16);
  }
  static void store_f16(Floats values, uint16_t* to) {
    for (int lane = 0; lane < kLanes; ++lane) to[lane] = float_to_f16(values[lane]);
  }
  static void store_low_bytes(Ints values, int8_t* to) {
    for (int lane = 0; lane < kLanes; ++lane) to[lane] = static_cast<int8_t>(values[lane]);
  }

  static Shorts odd_bytes(Words bytes) { return reinterpret_cast<Shorts>(bytes) >> 8; }
  static Shorts even_bytes(Words bytes) {
    return reinterpret_cast<Shorts>(reinterpret_cast<UnsignedShorts>(bytes) << 8) >> 8;
  }

  // Inlined everywhere, it would double the time that this file takes to compile.
  [[gnu::noinline]] static Words pick_bytes(const int8_t* table, Words at) {
    auto bytes = std::bit_cast<std::array<uint8_t, sizeof at>>(at);
    for (uint8_t& byte : bytes) byte = table[byte];
    return std::bit_cast<Words>(bytes);
  }
  static Words load_lanes(const auto& address) { return Words{*address(0), *address(1), *address(2), *address(3)}; }

  // Partial sums are 16 bits wide, and one quad of 8-bit codes fills them.
  static constexpr int partial_quads(int bits) { return bits == 8 ? 1 : 128 >> bits; }

  template <bool kSigned>
  static Ints add_products(Ints partial, Words codes, Words values) {
    const Shorts products = even_bytes(codes) * even_bytes(values) + odd_bytes(codes) * odd_bytes(values);
    return reinterpret_cast<Ints>(reinterpret_cast<Shorts>(partial) + products);
  }
  static Ints add_partial(Ints total, Ints partial) {
    return total + (reinterpret_cast<Ints>(reinterpret_cast<Words>(partial) << 16) >> 16) + (partial >> 16);
  }
};

}  // namespace
}  // namespace sluice::cpu::simd

const sluice::cpu::Kernels& sluice::cpu::portable_kernels() { return simd::kKernels<simd::Portable>; }
