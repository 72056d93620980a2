#pragma once

// The two products of prompt attention, on tiles in shared memory, for Hopper and for other cards. score() and mix()
// start a product, and finish<n>() waits for all but the last n.

#include <algorithm>

#include "backend/cuda/device/operand.h"
#include "backend/cuda/device/tile.cuh"
#include "backend/cuda/device/wgmma.cuh"
#include "backend/cuda/ops/kv.h"

namespace sluice::cuda {

// A warp takes 16 query rows. For the widest heads two warps take the same rows, and each mixes half of the values.
template <class Types, int kWidth, int kRowWarpCount, int kKeyCount, int kStageCount>
struct TileShape : Types {
  static constexpr bool kSplitsHead = kWidth > kMaxWholeHeadSize;
  static constexpr int kRowWarps = kRowWarpCount;
  static constexpr int kWarps = kSplitsHead ? 2 * kRowWarps : kRowWarps;
  static constexpr int kRows = kRowWarps * 16;
  static constexpr int kKeys = kKeyCount;
  static constexpr int kStages = kStageCount;  // each a tile of keys or of values
  static constexpr int kChunks = kWidth / 8;
  static constexpr int kOwnChunks = kSplitsHead ? kMaxValueSize / 16 : kChunks;  // of the values
  static constexpr int kChunksAtOnce = kSplitsHead ? 8 : kChunks;  // of one row, that neighbouring lanes copy
  static constexpr int kQueryBytes = kRows * kWidth * 2;
  static constexpr int kStageBytes = kKeys * kWidth * 2;
  using Scores = SumTile<kKeys>;  // [query][key]
  using Weights = Fragment[kKeys / 16];
  using Outputs = SumTile<8 * kOwnChunks>;  // [query][column of the values]
};

template <class Types, int kWidth>
struct HopperTiles : TileShape<Types, kWidth, kWidth <= 128 ? 8 : 4,
                               kWidth <= 128   ? 128
                               : kWidth <= 256 ? 64
                                               : 32,
                               kWidth <= 256 ? 6 : 4> {
  using Shape = typename HopperTiles::TileShape;
  using Element = typename Types::Element;
  static constexpr bool kCompiled = wgmma::kCompiled;

  // Three warpgroups start with 168 registers a thread; two have all that they can use.
  SLUICE_DEVICE static void become_copier() {
    if constexpr (Shape::kWarps == 8) wgmma::shrink_registers<56>();
  }
  SLUICE_DEVICE static void become_multiplier() {
    if constexpr (Shape::kWarps == 8) wgmma::grow_registers<224>();
  }

  // Once each warp has copied its queries. Two warpgroups with rows of their own need not wait for each other.
  SLUICE_DEVICE static void share_queries(int warp) {
    if constexpr (Shape::kSplitsHead) return sync_first<Shape::kWarps * 32>();
    asm volatile("bar.sync %0, 128;" ::"r"(3 + warp / 4) : "memory");
  }

  // Two warpgroups start their products in turns, so that one's run during the other's softmax.
  SLUICE_DEVICE static void take_turn(int warp) {
    if constexpr (Shape::kWarps == 8) asm volatile("bar.sync %0, 256;" ::"r"(5 + warp / 4) : "memory");
  }
  SLUICE_DEVICE static void end_turn(int warp) {
    if constexpr (Shape::kWarps == 8) asm volatile("bar.arrive %0, 256;" ::"r"(6 - warp / 4) : "memory");
  }

  SLUICE_DEVICE static void score(typename Shape::Scores& scores, const std::byte* queries, const std::byte* keys,
                                  int warp) {
    const uint64_t a = wgmma::describe(queries + warp / 4 * 64 * kSlabRowBytes);
    const uint64_t b = wgmma::describe(keys);
    wgmma::pin(scores.groups);
    wgmma::begin();
    wgmma::multiply_shared<Element, Shape::kKeys, false>(scores.groups, a, b);
#pragma unroll
    for (int chunk = 2; chunk < Shape::kChunks; chunk += 2) {
      wgmma::multiply_shared<Element, Shape::kKeys, true>(scores.groups, a + tile_offset<Shape::kRows>(0, chunk) / 16,
                                                          b + tile_offset<Shape::kKeys>(0, chunk) / 16);
    }
    wgmma::commit();
  }

  SLUICE_DEVICE static void mix(typename Shape::Outputs& outputs, typename Shape::Weights& weights,
                                const std::byte* values) {
    constexpr int kColumns = std::min(kWidth, 128);
    const uint64_t b = wgmma::describe(values, Shape::kKeys * kSlabRowBytes);
    wgmma::pin(outputs.groups);
    wgmma::pin(weights);
    wgmma::begin();
#pragma unroll
    for (int step = 0; step < Shape::kKeys / 16; ++step) {
#pragma unroll
      for (int chunk = 0; chunk < Shape::kOwnChunks; chunk += kColumns / 8) {
        wgmma::multiply<Element, kColumns, true>(outputs.groups + chunk, weights[step],
                                                 b + tile_offset<Shape::kKeys>(16 * step, chunk) / 16);
      }
    }
    wgmma::commit();
  }

  template <int kStillPending>
  SLUICE_DEVICE static void finish(auto& tile) {
    wgmma::wait<kStillPending>();
    wgmma::pin(tile.groups);
  }
};

// Within the 99 KiB of shared memory that most cards have.
template <class Types, int kWidth>
struct PortableTiles : TileShape<Types, kWidth,
                                 kWidth <= 128   ? 8
                                 : kWidth <= 256 ? 4
                                                 : 2,
                                 kWidth <= 128   ? 64
                                 : kWidth <= 256 ? 32
                                                 : 16,
                                 kWidth <= 256 ? 4 : 3> {
  using Shape = typename PortableTiles::TileShape;
  using Element = typename Types::Element;
  static constexpr bool kCompiled = true;

  SLUICE_DEVICE static void become_copier() {}
  SLUICE_DEVICE static void become_multiplier() {}
  SLUICE_DEVICE static void share_queries(int /*warp*/) {
    if constexpr (Shape::kSplitsHead) sync_first<Shape::kWarps * 32>();
    __syncwarp();
  }
  SLUICE_DEVICE static void take_turn(int /*warp*/) {}
  SLUICE_DEVICE static void end_turn(int /*warp*/) {}

  SLUICE_DEVICE static void score(typename Shape::Scores& scores, const std::byte* queries, const std::byte* keys,
                                  int warp) {
    const unsigned lane = lane_index();
    scores = {};
#pragma unroll
    for (int chunk = 0; chunk < Shape::kChunks; chunk += 2) {
      const Fragment a =
          load_matrices(queries + 16 * warp * kSlabRowBytes + tile_offset<Shape::kRows>(lane % 16, chunk + lane / 16));
      const std::byte* row = keys + tile_offset<Shape::kKeys>(lane % 8 + lane / 16 * 8, chunk + lane / 8 % 2);
#pragma unroll
      for (int group = 0; group < Shape::kKeys / 8; group += 2) {
        const Fragment b = load_matrices(row + group * 8 * kSlabRowBytes);
        mma<Element>(scores.groups[group], a, b.pairs[0], b.pairs[1]);
        mma<Element>(scores.groups[group + 1], a, b.pairs[2], b.pairs[3]);
      }
    }
  }

  SLUICE_DEVICE static void mix(typename Shape::Outputs& outputs, typename Shape::Weights& weights,
                                const std::byte* values) {
    const unsigned lane = lane_index();
#pragma unroll
    for (int step = 0; step < Shape::kKeys / 16; ++step) {
#pragma unroll
      for (int chunk = 0; chunk < Shape::kOwnChunks; chunk += 2) {
        const Fragment b = load_matrices_transposed(values + 16 * step * kSlabRowBytes +
                                                    tile_offset<Shape::kKeys>(lane % 16, chunk + lane / 16));
        mma<Element>(outputs.groups[chunk], weights[step], b.pairs[0], b.pairs[1]);
        mma<Element>(outputs.groups[chunk + 1], weights[step], b.pairs[2], b.pairs[3]);
      }
    }
  }

  template <int kStillPending>
  SLUICE_DEVICE static void finish(auto& /*tile*/) {}
};

}  // namespace sluice::cuda
