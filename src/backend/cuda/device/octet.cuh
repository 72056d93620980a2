#pragma once

// Eight consecutive elements: what a thread moves with one 16-byte access of a 16-bit type.

#include "backend/cuda/device/ptx.cuh"

namespace sluice::cuda {

struct Octet {
  float values[8];

  SLUICE_DEVICE float& operator[](int i) { return values[i]; }
  SLUICE_DEVICE float operator[](int i) const { return values[i]; }

  SLUICE_DEVICE float sum_of_squares() const {
    float sum = 0;
#pragma unroll
    for (const float value : values) sum = fmaf(value, value, sum);
    return sum;
  }

  SLUICE_DEVICE float largest_magnitude() const {
    float largest = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) largest = fmaxf(largest, fabsf(values[i]));
    return largest;
  }

  // By the whole warp, in which each order / 8 neighbouring lanes hold the columns of one transform.
  SLUICE_DEVICE Octet hadamard(int order) const {
    Octet x = *this;
#pragma unroll
    for (int distance = 1; distance < 8; distance *= 2) {
      const Octet before = x;
#pragma unroll
      for (int i = 0; i < 8; ++i) x[i] = before[i ^ distance] + ((i & distance) != 0 ? -before[i] : before[i]);
    }
    for (int distance = 1; distance < order / 8; distance *= 2) {
      const float sign = (lane_index() & distance) != 0 ? -1.0F : 1.0F;
#pragma unroll
      for (int i = 0; i < 8; ++i) x[i] = fmaf(x[i], sign, __shfl_xor_sync(kAllLanes, x[i], distance));
    }
    const float scale = rsqrtf(static_cast<float>(order));
#pragma unroll
    for (int i = 0; i < 8; ++i) x[i] *= scale;
    return x;
  }

  template <class Element>
  SLUICE_DEVICE uint4 packed() const {
    return {pack<Element>(values[0], values[1]), pack<Element>(values[2], values[3]),
            pack<Element>(values[4], values[5]), pack<Element>(values[6], values[7])};
  }
};

// From an address that is aligned to 16 bytes.
template <class Element>
SLUICE_DEVICE Octet load_octet(const Element* from) {
  if constexpr (std::is_same_v<Element, float>) {
    const float4 a = load<float4>(from);
    const float4 b = load<float4>(from + 4);
    return {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
  } else {
    const uint4 bits = load<uint4>(from);
    const float2 a = unpack<Element>(bits.x), b = unpack<Element>(bits.y);
    const float2 c = unpack<Element>(bits.z), d = unpack<Element>(bits.w);
    return {a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y};
  }
}

// From a row of any width, with zeros beyond its end.
SLUICE_DEVICE Octet load_octet(const float* row, int column, int width) {
  if (width % 4 == 0 && column + 8 <= width) return load_octet(row + column);
  Octet octet{};
  if (column >= width) return octet;
#pragma unroll
  for (int i = 0; i < 8; ++i) octet[i] = column + i < width ? row[column + i] : 0;
  return octet;
}

}  // namespace sluice::cuda
