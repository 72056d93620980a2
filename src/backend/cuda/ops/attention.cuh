#pragma once

// What the prompt and decode kernels share.

#include "backend/cuda/device/octet.cuh"
#include "backend/cuda/device/tile.cuh"
#include "backend/cuda/ops/attention.h"

namespace sluice::cuda {

constexpr float kLog2E = 1.4426950408889634F;

// A softmax weight is exp2((cap(score) - largest) * gain).
class ScoreRule {
 public:
  SLUICE_DEVICE explicit ScoreRule(const AttentionArgs& args)
      : gain((args.softcap > 0 ? args.softcap : args.scale) * kLog2E),
        steepness_(args.softcap > 0 ? 2 * kLog2E * args.scale / args.softcap : 0) {}

  SLUICE_DEVICE bool caps() const { return steepness_ != 0; }
  // tanh, by way of exp2: the hardware's own has too few bits.
  SLUICE_DEVICE float cap(float score) const { return 1 - __fdividef(2, fast_exp2(score * steepness_) + 1); }

  float gain;

 private:
  float steepness_;
};

// The largest score so far of one query.
struct RunningMax {
  float largest = -INFINITY;

  // Returns the factor for all that has been summed. It is exactly 1 when nothing changes.
  SLUICE_DEVICE float raise(float score, float gain) {
    const float before = largest;
    largest = fmaxf(largest, score);
    return fast_exp2((before - reference()) * gain);
  }
  SLUICE_DEVICE float weight(float score, float gain) const {
    return fast_exp2(fmaf(score, gain, -reference() * gain));
  }
  SLUICE_DEVICE float reference() const { return largest == -INFINITY ? 0 : largest; }
};

// The softmax of a lane's two rows over the tiles of scores so far.
struct RunningSoftmax {
  RunningMax maxima[2];
  float factors[2];      // that bring earlier sums to the scale of the latest weights
  float totals[2] = {};  // of this lane's columns

  // Turns a tile of scores into weights.
  template <int kKeys>
  SLUICE_DEVICE void weigh(SumTile<kKeys>& scores, float gain) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      factors[row] = maxima[row].raise(scores.row_max(row), gain);
      totals[row] *= factors[row];
      scores.for_each_pair(row, [&](float& score, float& next, int) {
        score = maxima[row].weight(score, gain);
        next = maxima[row].weight(next, gain);
        totals[row] += score + next;
      });
    }
  }

  // By the whole warp.
  SLUICE_DEVICE float total(int row) const { return SumTile<8>::across_row(totals[row], Plus{}); }
};

// What a head's sink adds to the sum of its weights.
SLUICE_DEVICE float sink_weight(const AttentionArgs& args, int head, const RunningMax& maximum, float gain) {
  return args.sinks != nullptr ? fast_exp2(fmaf(args.sinks[head], kLog2E, -maximum.reference() * gain)) : 0;
}

SLUICE_DEVICE int first_visible(int position, int window) { return window > 0 ? max(position + 1 - window, 0) : 0; }

// Eight quantized elements as loaded. Loading many before widening any keeps the loads in flight together. `nibbles` is
// whether the codes have 4 bits, and is a constant in the kernels for which they never do.
struct QuantizedOctet {
  uint2 codes{};
  uint16_t scale = 0;

  SLUICE_DEVICE static QuantizedOctet read(const PageRows& page, bool nibbles, int position, int column) {
    if (!nibbles) return {load<uint2>(page.codes(position, column)), load<uint16_t>(page.scale(position, column))};
    return {{load<uint32_t>(page.nibbles(position, column)), 0}, load<uint16_t>(page.nibble_scale(position, column))};
  }

  template <class Element>
  SLUICE_DEVICE uint4 widen(bool nibbles) const {
    const uint32_t first = nibbles ? codes.x & 0x0f0f0f0f : codes.x ^ 0x80808080;
    const uint32_t second = nibbles ? codes.x >> 4 & 0x0f0f0f0f : codes.y ^ 0x80808080;
    const half2 zero = nibbles ? __float2half2_rn(1024 + 8) : __float2half2_rn(1024 + 128);
    const auto pair = [&](uint32_t bytes, uint32_t selector) {
      // The unsigned byte lands in the mantissa of 1024.
      const half2 code = __hsub2(bits_as<half2>(__byte_perm(bytes, 0x64646464, selector)), zero);
      const half2 value = __hmul2(code, __half2half2(bits_as<half>(scale)));
      if constexpr (std::is_same_v<Element, half>) return bits_as<uint32_t>(value);
      return pack<Element>(__low2float(value), __high2float(value));
    };
    return {pair(first, 0x4140), pair(first, 0x4342), pair(second, 0x4140), pair(second, 0x4342)};
  }
};

// Asks for some consecutive rows of a page.
SLUICE_DEVICE void prefetch_rows(const PageRows& page, bool quantized, bool nibbles, int position, int rows) {
  const int elements = rows * page.size;
  if (nibbles) return prefetch_bulk(page.nibbles(position, 0), elements / 2);
  prefetch_bulk(quantized ? page.codes(position, 0) : page.elements(position, 0), quantized ? elements : 2 * elements);
}

// What a kernel instance is for: the type of queries and of widened keys and values, and whether a cache may be Q4_0.
template <class ElementType, bool kMayHaveNibbles = false>
struct CacheTypes {
  using Element = ElementType;
  SLUICE_DEVICE static bool quantized(const HeadCache& cache) { return cache.quantized; }
  SLUICE_DEVICE static bool nibbles(const HeadCache& cache) { return kMayHaveNibbles && cache.nibbles; }
};

struct HalfCache : CacheTypes<half> {
  SLUICE_DEVICE static bool quantized(const HeadCache& /*cache*/) { return false; }
};

// Calls launch(the CacheTypes for these arguments).
void with_cache_types(const AttentionArgs& args, auto launch) {
  if (has_nibbles(args)) return launch(CacheTypes<half, true>{});
  if (args.cache.element == ElementType::F16) return launch(CacheTypes<half>{});
  launch(CacheTypes<bfloat16>{});
}

SLUICE_DEVICE uint32_t pack_as(ElementType type, float low, float high) {
  return type == ElementType::F16 ? pack<half>(low, high) : pack<bfloat16>(low, high);
}

}  // namespace sluice::cuda
