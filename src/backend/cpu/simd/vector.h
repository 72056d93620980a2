#pragma once

// What every instruction set can do with the compiler's vector operators.

#include "backend/cpu/simd/target.h"

namespace sluice::cpu::simd {

// Always inlined, so that no copy compiled for one target can be called under another.
template <class Vector>
[[gnu::always_inline]] inline Vector load(const void* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

template <class Vector>
[[gnu::always_inline]] inline void store(Vector vector, void* to) {
  std::memcpy(to, &vector, sizeof vector);
}

template <class S>
[[gnu::always_inline]] inline typename S::Floats splat(float value) {
  return value - typename S::Floats{};
}

// Lanes 0 and 1 of every four are loaded into one vector and the others into a second, so that sorting the words
// moves none of them between a vector's 16-byte parts.
template <class S, class Address, int... kPair, int... kLane>
[[gnu::always_inline]] inline std::array<typename S::Words, 2> load_lane_pairs(
    const Address& address, std::integer_sequence<int, kPair...> /*pairs*/,
    std::integer_sequence<int, kLane...> /*lanes*/) {
  using Floats = typename S::Floats;
  using Words = typename S::Words;
  using Pairs [[gnu::vector_size(sizeof(Words))]] = uint64_t;
  const auto a = reinterpret_cast<Floats>(Pairs{load<uint64_t>(address(kPair / 2 * 4 + kPair % 2))...});
  const auto b = reinterpret_cast<Floats>(Pairs{load<uint64_t>(address(kPair / 2 * 4 + kPair % 2 + 2))...});
  constexpr auto kFirst = [](int lane) { return lane / 4 * 4 + lane % 2 * 2 + lane / 2 % 2 * S::kLanes; };
  return {reinterpret_cast<Words>(__builtin_shufflevector(a, b, kFirst(kLane)...)),
          reinterpret_cast<Words>(__builtin_shufflevector(a, b, (kFirst(kLane) + 1)...))};
}

// Of the two words at address(lane), a vector of the first ones and a vector of the second.
template <class S, class Address>
[[gnu::always_inline]] inline std::array<typename S::Words, 2> load_lane_pairs(const Address& address) {
  return load_lane_pairs<S>(address, std::make_integer_sequence<int, S::kLanes / 2>{},
                            std::make_integer_sequence<int, S::kLanes>{});
}

// The address need not be valid.
template <class S>
[[gnu::always_inline]] inline void prefetch(const void* base, int64_t offset, int bytes, CacheLevel into) {
  const char* first = static_cast<const char*>(base) + offset;
  if (into == CacheLevel::L2) {
    for (int line = 0; line < bytes; line += 64) __builtin_prefetch(first + line, 0, 2);
  } else {
    for (int line = 0; line < bytes; line += 64) __builtin_prefetch(first + line);
  }
}

// Quad `quad` of the activations, in every lane.
template <class S>
[[gnu::always_inline]] inline typename S::Words splat_quad(const int8_t* in, size_t quad) {
  uint32_t bytes = 0;
  std::memcpy(&bytes, in + quad * kQuad, sizeof bytes);
  return bytes + typename S::Words{};
}

template <class S, class Integers>
[[gnu::always_inline]] inline typename S::Floats to_floats(Integers integers) {
  return __builtin_convertvector(reinterpret_cast<typename S::Ints>(integers), typename S::Floats);
}

template <class S, Format kFormat>
[[gnu::always_inline]] inline typename S::Floats load_floats(const FloatTile<kFormat>& tile, int lane) {
  if constexpr (kFormat == Format::F32) {
    return load<typename S::Floats>(&tile.values[lane]);
  } else if constexpr (kFormat == Format::F16) {
    return S::load_f16(&tile.values[lane]);
  } else if constexpr (kFormat == Format::F8_E4M3) {
    using Words = typename S::Words;
    const auto byte = S::widen(&tile.values[lane]);
    const auto magnitude = byte & 0x7f;
    // Subnormal F32s are slow, so the subnormal codes are converted as integers.
    const auto small = reinterpret_cast<Words>(to_floats<S>(magnitude) * 0x1p-9F);
    const Words finite = magnitude < 8 ? small : reinterpret_cast<Words>((magnitude << 20) + (120 << 23));
    const auto nan = reinterpret_cast<Words>(magnitude == 0x7f) >> 1;
    return reinterpret_cast<typename S::Floats>(finite | nan | (reinterpret_cast<Words>(byte) & 0x80000000));
  } else {
    return reinterpret_cast<typename S::Floats>(S::widen(&tile.values[lane]) << 16);
  }
}

template <class S>
[[gnu::always_inline]] inline typename S::Floats load_floats(const ByteTile& tile, int lane) {
  return to_floats<S>(S::widen(&tile.values[lane]));
}

// Lane i of the result is lane i ^ kDistance.
template <int kDistance, class Vector, int... kLane>
[[gnu::always_inline]] inline Vector swap_lanes(Vector vector, std::integer_sequence<int, kLane...> /*lanes*/) {
  return __builtin_shufflevector(vector, vector, (kLane ^ kDistance)...);
}

template <class S, int kDistance = S::kLanes / 2, class Vector>
[[gnu::always_inline]] inline auto sum_lanes(Vector vector) {
  vector += swap_lanes<kDistance>(vector, std::make_integer_sequence<int, S::kLanes>{});
  if constexpr (kDistance == 1) {
    return vector[0];
  } else {
    return sum_lanes<S, kDistance / 2>(vector);
  }
}

template <class Vector>
[[gnu::always_inline]] inline Vector max(Vector a, Vector b) {
  return a > b ? a : b;
}

template <class S, int kDistance = S::kLanes / 2, class Vector>
[[gnu::always_inline]] inline auto max_lanes(Vector vector) {
  vector = max(vector, swap_lanes<kDistance>(vector, std::make_integer_sequence<int, S::kLanes>{}));
  if constexpr (kDistance == 1) {
    return vector[0];
  } else {
    return max_lanes<S, kDistance / 2>(vector);
  }
}

// Adding this to a small float leaves the nearest integer in the low bits.
constexpr float kRounder = 0x1.8p23F;

// Good to 3e-7. Exactly 1 at 0, and 0 below -80, so that no subnormal slows what follows. Stops growing at 80.
template <class S>
[[gnu::always_inline]] inline typename S::Floats exp(typename S::Floats x) {
  using Floats = typename S::Floats;
  constexpr float kLimit = 80;
  x = x > kLimit ? splat<S>(kLimit) : x;
  // x = n * ln 2 + r, with ln 2 in two parts so that the first product is exact.
  const Floats rounded = S::fma(x, splat<S>(0x1.715476p0F), splat<S>(kRounder));
  const Floats n = rounded - kRounder;
  const Floats r = S::fma(n, splat<S>(-0x1.7f7d1cp-20F), S::fma(n, splat<S>(-0x1.62e4p-1F), x));
  Floats series = splat<S>(1.0F / 720);
  for (const float term : {1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F})
    series = S::fma(series, r, splat<S>(term));
  const auto power = reinterpret_cast<Floats>((reinterpret_cast<typename S::Words>(rounded) + 127) << 23);
  return x < -kLimit ? Floats{} : series * power;
}

}  // namespace sluice::cpu::simd
