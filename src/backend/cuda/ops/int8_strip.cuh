#pragma once

// The product of a tile's 16 rows with one token over a strip, by a warp. The strip's eight spans take the eight
// columns of mma's result, each with zeros in the other spans' products. So lane 4g + t ends with spans 2t and 2t + 1
// of rows g and g + 8, and needs the scales of slab t alone.

#include "backend/cuda/ops/int8_gemv.h"
#include "backend/cuda/weights/slab.cuh"

namespace sluice::cuda {

static_assert(int8::kStripColumns == kSpanSlabs * kSlabColumns);

template <class Slab>
constexpr int bytes_of(int slabs) {
  constexpr TileGeometry kGeometry = Slab::kGeometry;
  return kGeometry.bytes(slabs);
}

SLUICE_DEVICE uint2 own_values(const Strip& in) { return load<uint2>(in.rounded + 8 * lane_index()); }

// How a kind of codes gives four bytes of a row at least cost. Those that are unsigned stand for kZero more.
template <class Slab, class SlabCodes = typename Slab::SlabCodes>
struct ByteCodes {
  static constexpr bool kUnsigned = false;
  static constexpr int kZero = 0;
  // codes[2 * step + bottom]
  SLUICE_DEVICE static void decode(const SlabCodes& stored, uint32_t* codes) {
    const Slab slab{stored};
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i) codes[i] = slab.bytes(i / 2, i % 2);
  }
  // A span's activations in the same order.
  SLUICE_DEVICE static uint2 values(const Strip& in) { return own_values(in); }
};

template <class Slab, int kBits>
requires(kBits >= 4) struct ByteCodes<Slab, Codes<kBits>> {
  static constexpr bool kUnsigned = true;
  static constexpr int kZero = Slab::Block::kZero;
  SLUICE_DEVICE static void decode(const Codes<kBits>& stored, uint32_t* codes) {
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i) codes[i] = stored.crossed(i / 2, i % 2);
  }
  SLUICE_DEVICE static uint2 values(const Strip& in) {
    const uint2 own = own_values(in);
    return {__byte_perm(own.x, 0, 0x3120), __byte_perm(own.y, 0, 0x3120)};
  }
};

// A word has both steps of a span, so it takes the first pairs of both, and then the second pairs.
template <class Slab>
requires(Slab::Block::kGroup == 32) struct ByteCodes<Slab, Codes<2>> {
  static constexpr bool kUnsigned = true;
  static constexpr int kZero = Slab::Block::kZero;
  SLUICE_DEVICE static void decode(const Codes<2>& stored, uint32_t* codes) {
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i) codes[i] = stored.low[i / 4] >> i % 4 * 2 & 0x03030303;
  }
  SLUICE_DEVICE static uint2 values(const Strip& in) {
    const uint2 own = own_values(in);
    return {__byte_perm(own.x, own.y, 0x5140), __byte_perm(own.x, own.y, 0x7362)};
  }
};

template <class Slab, class Block>
struct ByteCodes<Slab, LevelCodes<Block>> {
  static constexpr bool kUnsigned = true;
  static constexpr int kZero = 128;
  SLUICE_DEVICE static void decode(const LevelCodes<Block>& stored, uint32_t* codes) {
#pragma unroll
    for (int i = 0; i < 2 * kSteps; ++i)
      codes[i] = __byte_perm(stored.levels(i / 2, 0), stored.levels(i / 2, 1), i % 2 == 0 ? 0x5410 : 0x7632);
  }
  SLUICE_DEVICE static uint2 values(const Strip& in) { return own_values(in); }
};

template <class Block>
struct QuadTable {
  uint32_t entries[1 << Block::kIndexBits] = {};

  constexpr QuadTable() {
    for (int at = 0; at < 4 << Block::kIndexBits; ++at) entries[at / 4] |= Block::level(at / 4, at % 4) << at % 4 * 8;
  }
};

template <class Block>
static __device__ constexpr QuadTable<Block> kQuadTable{};

// Entries of four weights. Two lanes hold half of each of two entries, and here take a whole one each: the even lane
// the left, and the odd lane the right. The staged codebook has a word of levels for each, in lines as codebook.cuh's.
template <class Slab, class Block>
requires(Block::kWidth == 4) struct ByteCodes<Slab, CodebookCodes<Block>> {
  static constexpr bool kUnsigned = false;
  static constexpr int kZero = 0;
  static constexpr int kCopiesBytes = kLineBytes >> (Block::kIndexBits - 8);

  SLUICE_DEVICE static void stage() {
#pragma unroll 4
    for (unsigned at = threadIdx.x * 16; at < kCodebookBytes; at += blockDim.x * 16) {
      const uint32_t entry = kQuadTable<Block>.entries[at / kLineBytes + at % kLineBytes / kCopiesBytes * 256];
      *shared_pointer<uint4>(staged_codebook() + at) = {entry, entry, entry, entry};
    }
  }

  SLUICE_DEVICE static void decode(const CodebookCodes<Block>& stored, uint32_t* codes) {
    const int right = lane_index() % 2;
    const uint32_t base = staged_codebook() + lane_index() * 4 % kCopiesBytes;
    const uint32_t others = __shfl_xor_sync(kAllLanes, stored.signs.planes, 1);
#pragma unroll
    for (int bottom = 0; bottom < 2; ++bottom) {
      // A byte for each of the four weights, with the sign of step 3 on top.
      const uint32_t signs = __byte_perm(stored.signs.planes, others, (right == 0 ? 0x6420 : 0x2064) + bottom * 0x1111)
                             << (4 - 4 * right);
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        uint32_t address = __dp4a(stored.low[step], uint32_t{kLineBytes} << 8 * (2 * right + bottom), base);
        if constexpr (Block::kIndexBits > 8) {
          const uint32_t plane = stored.high[0] >> (lane_index() / 2 % 2 * 16 + 4 * right) << 6;
          address = mask_into(plane >> plane_bit(step, bottom), kCopiesBytes, address);
        }
        const uint32_t levels = *shared_pointer<uint32_t>(address);
        const uint32_t negative = permute(signs << (3 - step), 0, 0xba98);
        // No level is zero, so this negates each byte.
        codes[2 * step + bottom] = (levels & ~negative) | ((0x01010100 - levels) & negative);
      }
    }
  }

  SLUICE_DEVICE static uint2 values(const Strip& in) {
    const uint4 both = load<uint4>(in.rounded + lane_index() / 2 * 16);
    const uint32_t halves = lane_index() % 2 == 0 ? 0x5410 : 0x7632;
    return {__byte_perm(both.x, both.z, halves), __byte_perm(both.y, both.w, halves)};
  }
};

// By a block of at least 256 threads, which must then meet at a barrier.
template <class Slab>
SLUICE_DEVICE void stage_byte_codebook(const Part& part) {
  if constexpr (Slab::kGeometry.codebook_bytes == 0) {
    return;
  } else if constexpr (Slab::Block::kWidth == 4) {
    ByteCodes<Slab>::stage();
  } else if (threadIdx.x < 256) {
    stage_codebook<256, Slab>(part);
  }
}

// sums += a * b in 8 bits, with the operands of mma_int8.
template <int kColumns, bool kUnsigned>
SLUICE_DEVICE void add_byte_product(int (&sums)[4], const uint32_t* a, const uint32_t* b) {
#define SLUICE_MMA(TYPE)                                                                                              \
  if constexpr (kColumns == 16) {                                                                                     \
    asm("mma.sync.aligned.m16n8k16.row.col.s32." TYPE ".s8.s32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"          \
        : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])                                                  \
        : "r"(a[0]), "r"(a[1]), "r"(b[0]));                                                                           \
  } else {                                                                                                            \
    asm("mma.sync.aligned.m16n8k32.row.col.s32." TYPE ".s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
        : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])                                                  \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));                                          \
  }
  if constexpr (kUnsigned) {
    SLUICE_MMA("u8")
  } else {
    SLUICE_MMA("s8")
  }
#undef SLUICE_MMA
}

// A lane's share of a strip of a tile, as it is stored.
template <class Slab>
class WeightStrip {
  using Bytes = ByteCodes<Slab>;
  static constexpr int kGroup = Slab::Block::kGroup;
  static constexpr int kHalves = int8::kSpanColumns / kGroup;

 public:
  // Where a row ends within the strip, its last slab stands for the rest, which meet zeros.
  SLUICE_DEVICE void read(const std::byte* strip, int slabs_left) {
    const int last = Slab::Block::kWeights == int8::kStripColumns ? kSpanSlabs - 1 : slabs_left - 1;
    const auto place = [&](int slab) { return Slab::place(min(slab, last) % unsigned{kSpanSlabs}, lane_index()); };
#pragma unroll
    for (int slab = 0; slab < kSpanSlabs; ++slab) codes_[slab] = Slab::SlabCodes::read(strip, place(slab));
    const SlabPlace own = place(lane_index() % 4);
    scales_ = Slab::Scales::read(strip + own.header, strip + own.scales);
  }

  // Adds its products with `count` tokens, of which in(i) is the i-th's strip, to their sums.
  template <int kTokens>
  SLUICE_DEVICE void add(int count, auto in, Sums (&sums)[kTokens]) const {
    uint32_t codes[kSpanSlabs * 2 * kSteps];
    const auto decode = [&](int slab) { Bytes::decode(codes_[slab], codes + slab * 2 * kSteps); };
    add_token(in(0), sums[0], codes, decode);
#pragma unroll
    for (int i = 1; i < kTokens; ++i) {
      if (i < count) add_token(in(i), sums[i], codes, [](int /*slab*/) {});
    }
  }

 private:
  SLUICE_DEVICE void add_token(const Strip& in, Sums& sums, const uint32_t* codes, auto before_slab) const {
    const int lane = lane_index();
    const uint2 values = Bytes::values(in);
    const auto span_scales = bits_as<std::array<float, 2>>(load<float2>(in.scales + lane % 4 * 2));
    const auto half_sums = bits_as<std::array<int, 4>>(load<int4>(in.half_sums[lane % 4 * 2]));
    const auto total = [&](int span, int half) {
      return kHalves == 2 ? half_sums[2 * span + half] : half_sums[2 * span] + half_sums[2 * span + 1];
    };
    int dots[kHalves][4] = {};
#pragma unroll
    for (int span = 0; span < int8::kStripSpans; ++span) {
      if (span % 2 == 0) before_slab(span / 2);
      const uint32_t own[2] = {lane / 4 == span ? values.x : 0, lane / 4 == span ? values.y : 0};
#pragma unroll
      for (int half = 0; half < kHalves; ++half)
        add_byte_product<kGroup, Bytes::kUnsigned>(dots[half], codes + 4 * span + 2 * half, own + half);
    }
#pragma unroll
    for (int i = 0; i < 4 * kHalves; ++i) {
      const int half = i / 4, bottom = i / 2 % 2, span = i % 2, step = 2 * span + half;
      float& sum = sums[i % 4];
      const float scale = scales_.scale(step).exact(bottom) * Slab::kCodeUnit;
      sum = fmaf(static_cast<float>(dots[half][i % 4] - Bytes::kZero * total(span, half)), scale * span_scales[span],
                 sum);
      if constexpr (Slab::Scales::kHasOffset)
        sum = fmaf(scales_.offset(step).exact(bottom), span_scales[span] * static_cast<float>(total(span, half)), sum);
    }
  }

  typename Slab::SlabCodes codes_[kSpanSlabs];
  typename Slab::Scales scales_;
};

// Too large for registers, so it is read as it is used.
template <>
class WeightStrip<HalfSlab> {
 public:
  SLUICE_DEVICE void read(const std::byte* strip, int slabs_left) {
    strip_ = strip;
    slabs_ = min(slabs_left, kSpanSlabs);
  }

  template <int kTokens>
  SLUICE_DEVICE void add(int count, auto in, Sums (&sums)[kTokens]) const {
#pragma unroll 1
    for (int slab = 0; slab < slabs_; ++slab) {
      const HalfSlab weights = HalfSlab::read(strip_, HalfSlab::place(slab, lane_index()));
#pragma unroll
      for (int i = 0; i < kTokens; ++i) {
        if (i >= count) break;
#pragma unroll
        for (int pair = 0; pair < 4 * kSteps; ++pair) {
          const float2 weight = weights.exact(pair / 4, pair % 4);
          const float2 value =
              load<float2>(in(i).values + slab * kSlabColumns + pair_column(lane_index(), pair / 4, pair % 4));
          sums[i][pair % 2 * 2] = fmaf(weight.x, value.x, sums[i][pair % 2 * 2]);
          sums[i][pair % 2 * 2 + 1] = fmaf(weight.y, value.y, sums[i][pair % 2 * 2 + 1]);
        }
      }
    }
  }

 private:
  const std::byte* strip_;
  int slabs_;
};

// A chain's total for one row: lane 4g + t gets that of row g if t is even, and of row g + 8 if it is odd.
SLUICE_DEVICE float chain_total(const Sums& sums) {
  const bool bottom = lane_index() % 2 != 0;
  const float top_pair = sums[0] + sums[1];
  const float bottom_pair = sums[2] + sums[3];
  const float four = (bottom ? bottom_pair : top_pair) + __shfl_xor_sync(kAllLanes, bottom ? top_pair : bottom_pair, 1);
  return four + __shfl_xor_sync(kAllLanes, four, 2);
}
SLUICE_DEVICE int row_of_total() { return lane_index() / 4 + lane_index() % 2 * 8; }

// Null if the expert is left out.
SLUICE_DEVICE const std::byte* tiles_of(const Part& part, int expert, int tile_bytes) {
  if (part.expert_tiles == nullptr) return part.tiles + int64_t{expert} * part.tile_count * tile_bytes;
  return reinterpret_cast<const std::byte*>(__ldcg(reinterpret_cast<const uint64_t*>(part.expert_tiles) + expert));
}

SLUICE_DEVICE float scale_of(const Int8Matrix& matrix, int expert) {
  return matrix.scales != nullptr ? matrix.part.scale * matrix.scales[expert] : matrix.part.scale;
}
SLUICE_DEVICE float bias_of(const Int8Matrix& matrix, int expert, int row) {
  return matrix.bias != nullptr && row < matrix.part.rows ? matrix.bias[expert * matrix.part.rows + row] : 0;
}

// By a warp.
template <class Slab>
SLUICE_DEVICE void prefetch_strip(const std::byte* strip, int slabs_left) {
  const int bytes = bytes_of<Slab>(min(slabs_left, kSpanSlabs));
#pragma unroll
  for (int at = 0; at < bytes_of<Slab>(kSpanSlabs); at += 32 * 128) {
    if (at + lane_index() * 128 < bytes) prefetch_to_l2(strip + at + lane_index() * 128);
  }
}

}  // namespace sluice::cuda
