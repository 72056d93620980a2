#pragma once

// A lane's share of one slab of a tile, for each format. Kernels are templates over these types:
//   place(slab, lane)        where it lies in the tile
//   read(tile, place)        loads it, from device or shared memory
//   fragment(step)           16 of its columns, rounded to F16 for a product that has called stage_codebook
//   bytes(step, bottom)      a row's four codes of that fragment as int8, in units of kCodeUnit, if it is quantized
//   exact(step, index)       one pair of that fragment, without rounding
// A thread that decodes a share must have the same index as its lane, modulo 4.

#include "backend/cuda/weights/matrix.h"
#include "backend/cuda/weights/scales.cuh"

namespace sluice::cuda {

struct HalfSlab {
  static constexpr TileGeometry kGeometry{.slab_bytes = kTileRows * kSlabRowBytes};
  Fragment fragments[kSteps];

  static constexpr int kStepBytes = 512;
  static constexpr SlabPlace place(unsigned slab, unsigned lane) {
    return {.codes = slab * kGeometry.slab_bytes + lane * 16};
  }

  SLUICE_DEVICE static HalfSlab read(const std::byte* tile, const SlabPlace& place) {
    HalfSlab result;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      result.fragments[step] = bits_as<Fragment>(load<uint4>(tile + place.codes + step * kStepBytes));
    }
    return result;
  }
  SLUICE_DEVICE Fragment fragment(int step) const { return fragments[step]; }
  SLUICE_DEVICE float2 exact(int step, int index) const { return unpack<half>(fragments[step].pairs[index]); }
};

template <class FileBlock, class SlabScales, class BlockCodes = Codes<FileBlock::kBits>>
struct QuantizedSlab {
  using Block = FileBlock;
  using Scales = SlabScales;
  using SlabCodes = BlockCodes;
  static constexpr int kRowBytes = SlabCodes::kSharedBytes + Scales::kBytes;
  static constexpr TileGeometry kGeometry{.slab_bytes = SlabCodes::kBytes + 8 * kRowBytes,
                                          .header_bytes = 8 * Scales::kHeaderBytes,
                                          .codebook_bytes = blocks::HasCodebook<Block> ? kCodebookBytes : 0};
  // People choose a format to fit their card. Only Q1_0, whose scale is in both of a block's slabs, grows further.
  static constexpr double kMostGrowth = std::is_same_v<Block, blocks::Q1_0> ? 1.12 : 1.05;
  static_assert(kGeometry.bytes(kSpanSlabs) * Block::kWeights <=
                kMostGrowth * kTileRows * kSpanSlabs * kSlabColumns * sizeof(Block));
  SlabCodes codes;
  Scales scales;

  static constexpr SlabPlace place(unsigned slab, unsigned lane) {
    const unsigned span = slab / kSpanSlabs;
    const unsigned start = slab * kGeometry.slab_bytes + (span + 1) * kGeometry.header_bytes;
    return {.codes = start + SlabCodes::place(lane).codes,
            .high_bits = start + SlabCodes::place(lane).high_bits,
            .scales = start + SlabCodes::kBytes + lane / 4 * kRowBytes + SlabCodes::kSharedBytes,
            .header = span * kGeometry.bytes(kSpanSlabs) + lane / 4 * Scales::kHeaderBytes};
  }

  SLUICE_DEVICE static QuantizedSlab read(const std::byte* tile, const SlabPlace& place) {
    return {SlabCodes::read(tile, place), Scales::read(tile + place.header, tile + place.scales)};
  }

  static constexpr float kCodeUnit = [] {
    if constexpr (blocks::HasCodebook<Block>) {
      return Block::kSigns == blocks::Signs::None ? blocks::kIq1Shift : Block::kUnit;
    }
    return 1.0F;
  }();

  SLUICE_DEVICE half2 code_pair(int step, int index) const {
    if constexpr (blocks::HasCodebook<Block>) {
      return codes.staged_pair(step, index);
    } else {
      return codes.pair(step, index, Block::kZero);
    }
  }

  // Added to 1536, a small integer is the low byte of the F16.
  SLUICE_DEVICE uint32_t bytes(int step, int bottom) const {
    const auto biased = [&](int index) {
      return bits_as<uint32_t>(
          __hfma2(code_pair(step, index), __float2half2_rn(1 / kCodeUnit), __float2half2_rn(1536)));
    };
    return __byte_perm(biased(bottom), biased(bottom + 2), 0x6420);
  }

  SLUICE_DEVICE Fragment fragment(int step) const {
    const auto of_row = [](half2 pair, int index) { return index % 2 == 0 ? __low2half2(pair) : __high2half2(pair); };
    Fragment result;
#pragma unroll
    for (int index = 0; index < 4; ++index) {
      const half2 code = code_pair(step, index);
      const half2 scale = of_row(scales.scale(step).rounded(), index);
      if constexpr (Scales::kHasOffset) {
        result.pairs[index] = bits_as<uint32_t>(__hfma2(code, scale, of_row(scales.offset(step).rounded(), index)));
      } else {
        result.pairs[index] = bits_as<uint32_t>(__hmul2(code, scale));
      }
    }
    return result;
  }

  SLUICE_DEVICE float2 exact(int step, int index) const {
    const float2 code = __half22float2(codes.pair(step, index, Block::kZero));
    const float scale = scales.scale(step).exact(index % 2);
    float offset = 0;
    if constexpr (Scales::kHasOffset) offset = scales.offset(step).exact(index % 2);
    return {scale * code.x + offset, scale * code.y + offset};
  }
};

template <class Block, class Scales>
using LevelSlab = QuantizedSlab<Block, Scales, LevelCodes<Block>>;

template <class Block, class Scales = NestedScales<4, Block::kGroup>>
using CodebookSlab = QuantizedSlab<Block, Scales, CodebookCodes<Block>>;

// Calls visit(std::type_identity<Slab>) for the format's slab.
#pragma nv_exec_check_disable
template <class Visitor>
__host__ __device__ __forceinline__ void with_slab_type(Format format, Visitor visit) {
  using std::type_identity;
  switch (format) {
    case Format::F32:
    case Format::BF16:
    case Format::F8_E4M3:
    case Format::F16: return visit(type_identity<HalfSlab>{});
    case Format::Q4_0: return visit(type_identity<QuantizedSlab<blocks::Q4_0, BlockScales>>{});
    case Format::Q5_0: return visit(type_identity<QuantizedSlab<blocks::Q5_0, BlockScales>>{});
    case Format::Q8_0: return visit(type_identity<QuantizedSlab<blocks::Q8_0, BlockScales>>{});
    case Format::Q4_1: return visit(type_identity<QuantizedSlab<blocks::Q4_1, BlockScalesAndOffsets>>{});
    case Format::Q5_1: return visit(type_identity<QuantizedSlab<blocks::Q5_1, BlockScalesAndOffsets>>{});
    case Format::Q4_K: return visit(type_identity<QuantizedSlab<blocks::Q4_K, NestedScalesAndOffsets>>{});
    case Format::Q5_K: return visit(type_identity<QuantizedSlab<blocks::Q5_K, NestedScalesAndOffsets>>{});
    case Format::Q6_K: return visit(type_identity<QuantizedSlab<blocks::Q6_K, NestedScales<8, 16>>>{});
    case Format::Q2_K: return visit(type_identity<QuantizedSlab<blocks::Q2_K, NibbleScalesAndOffsets>>{});
    case Format::Q3_K: return visit(type_identity<QuantizedSlab<blocks::Q3_K, NestedScales<8, 16>>>{});
    case Format::IQ1_S: return visit(type_identity<CodebookSlab<blocks::IQ1_S, ShiftingScales>>{});
    case Format::IQ1_M: return visit(type_identity<CodebookSlab<blocks::IQ1_M>>{});
    case Format::IQ2_XXS: return visit(type_identity<CodebookSlab<blocks::IQ2_XXS>>{});
    case Format::IQ2_XS: return visit(type_identity<CodebookSlab<blocks::IQ2_XS>>{});
    case Format::IQ2_S: return visit(type_identity<CodebookSlab<blocks::IQ2_S>>{});
    case Format::IQ3_XXS: return visit(type_identity<CodebookSlab<blocks::IQ3_XXS>>{});
    case Format::IQ3_S: return visit(type_identity<CodebookSlab<blocks::IQ3_S, NestedScales<8, 32>>>{});
    case Format::IQ4_NL: return visit(type_identity<LevelSlab<blocks::IQ4_NL, BlockScales>>{});
    case Format::IQ4_XS: return visit(type_identity<LevelSlab<blocks::IQ4_XS, NestedScales<8, 32>>>{});
    case Format::MXFP4: return visit(type_identity<LevelSlab<blocks::MXFP4, Float8Scales<blocks::MXFP4>>>{});
    case Format::NVFP4: return visit(type_identity<LevelSlab<blocks::NVFP4, Float8Scales<blocks::NVFP4>>>{});
    case Format::TQ1_0: return visit(type_identity<QuantizedSlab<blocks::TQ1_0, SpanScales, TritCodes>>{});
    case Format::TQ2_0: return visit(type_identity<QuantizedSlab<blocks::TQ2_0, SpanScales>>{});
    case Format::Q1_0: return visit(type_identity<QuantizedSlab<blocks::Q1_0, SlabScale, SignCodes>>{});
    case Format::Q2_0: return visit(type_identity<QuantizedSlab<blocks::Q2_0, SlabScale>>{});
  }
}

// For a kernel that has code for every format. One for a single slab type is smaller, and so starts sooner.
struct AnySlab {};

template <class Known>
SLUICE_DEVICE void with_slab_of(const Part& part, auto visit) {
  if constexpr (std::is_same_v<Known, AnySlab>) {
    with_slab_type(part.format, visit);
  } else {
    visit(std::type_identity<Known>{});
  }
}

// The block's first kThreads threads copy the part's codebook, if it has one, to the end of shared memory.
template <int kThreads, class Known = AnySlab>
SLUICE_DEVICE void stage_codebook(const Part& part) {
  if (part.geometry.codebook_bytes == 0) return;
  with_slab_of<Known>(part, []<class Slab>(std::type_identity<Slab>) {
    if constexpr (Slab::kGeometry.codebook_bytes != 0) {
      uint4 chunks[kCodebookBytes / 16 / kThreads];
      unsigned index = threadIdx.x;
#pragma unroll
      for (uint4& chunk : chunks) chunk = Slab::SlabCodes::staged_chunk(index), index += kThreads;
      uint4* to = shared_pointer<uint4>(staged_codebook()) + threadIdx.x;
#pragma unroll
      for (const uint4& chunk : chunks) *to = chunk, to += kThreads;
    }
  });
  sync_first<kThreads>();
}

}  // namespace sluice::cuda
