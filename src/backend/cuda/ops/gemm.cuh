#pragma once

// What the GEMMs share. A block multiplies 8 or 16 tiles by 128 tokens, slab by slab. The activations, which
// all warps need, pass through shared memory. Each warp reads its own tiles straight into registers, a slab ahead.

#include "backend/cuda/ops/epilogue.cuh"
#include "backend/cuda/weights/slab.cuh"
#include "base/arithmetic.h"

namespace sluice::cuda::gemm_parts {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * 32;
constexpr int kGroups = kGemmBlockRows / 8;

inline int block_count(const ProductArgs& args, int tiles_per_warp) {
  int row_blocks = 0;
  for (int index = 0; index < args.matrix.part_count; ++index) {
    row_blocks += ceil_div(args.matrix.parts[index].tile_count, kWarps * tiles_per_warp);
  }
  return row_blocks * ceil_div(args.tokens, kGemmBlockRows);
}

// A warp's tiles and tokens.
template <int kTiles>
struct Share {
  int part = 0;
  int first_tile;
  int token_block;

  // Blocks that run together cover a few blocks of tokens and many of rows, so that both stay in L2.
  SLUICE_DEVICE explicit Share(const ProductArgs& args) {
    constexpr int kBand = 8;
    const int token_blocks = ceil_div(args.tokens, kGemmBlockRows);
    const int band_size = kBand * (gridDim.x / token_blocks);
    const int band = blockIdx.x / band_size;
    const int within = blockIdx.x % band_size;
    const int band_blocks = min(kBand, token_blocks - band * kBand);
    token_block = band * kBand + within % band_blocks;
    first_tile = within / band_blocks * kWarps * kTiles;
    while (first_tile >= args.matrix.parts[part].tile_count) {
      first_tile -= round_up(args.matrix.parts[part++].tile_count, kWarps * kTiles);
    }
    first_tile += warp_index() * kTiles;
  }

  SLUICE_DEVICE void find_tiles(const Matrix& matrix, int expert, const std::byte* (&tiles)[kTiles]) const {
    const Part& own = matrix.parts[part];
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile)
      tiles[tile] = matrix.tile(own, min(first_tile + tile, own.tile_count - 1), expert);
  }

  SLUICE_DEVICE void write(const ProductArgs& args, const TokenBlock& tokens, Sums (&sums)[kTiles][kGroups]) const {
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const Destination destination{args, part, first_tile + tile, tokens};
      unscale_tokens(destination, sums[tile]);
      if (args.epilogue.out == nullptr) {
        GatedWriter(destination).write(sums[tile]);
      } else {
        LinearWriter(destination).write(sums[tile]);
      }
    }
  }
};

// Past the last slab it reads that one again.
template <class Slab, int kTiles>
SLUICE_DEVICE void read_slab(Slab (&weights)[kTiles], const std::byte* const (&tiles)[kTiles], int slab, int slabs,
                             int lane) {
  constexpr TileGeometry kGeometry = Slab::kGeometry;
  constexpr int kPrefetchSlabs = 6;
#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile) {
    weights[tile] = Slab::read(tiles[tile], Slab::place(min(slab, slabs - 1), lane));
    if (slab + kPrefetchSlabs < slabs && lane * 128 < kGeometry.slab_bytes) {
      prefetch_to_l2(tiles[tile] + kGeometry.bytes(slab + kPrefetchSlabs) + lane * 128);
    }
  }
}

// The activations' slabs, in a ring that all threads fill.
template <int kStages, int kStageBytes>
class StagedSlabs {
 public:
  static constexpr int kBytes = kStages * kStageBytes;

  SLUICE_DEVICE StagedSlabs(std::byte* memory, const std::byte* activations, int slabs)
      : memory_(memory), activations_(activations), slabs_(slabs) {
    wait_for_previous_kernel();
    for (int slab = 0; slab < kStages - 1; ++slab) fill(slab);
  }

  // By the whole block, for each slab in turn.
  SLUICE_DEVICE const std::byte* take(unsigned slab) {
    wait_for_copies<kStages - 2>();
    __syncthreads();
    fill(slab + kStages - 1);
    return memory_ + slab % kStages * kStageBytes;
  }

 private:
  SLUICE_DEVICE void fill(unsigned slab) {
#pragma unroll
    for (int first = 0; first < kStageBytes; first += kThreads * 16) {
      const unsigned at = first + threadIdx.x * 16;
      if (slab < slabs_ && (first + kThreads * 16 <= kStageBytes || at < kStageBytes)) {
        copy_async(memory_ + slab % kStages * kStageBytes + at, activations_ + slab * kStageBytes + at);
      }
    }
    commit_copies();
  }

  std::byte* memory_;
  const std::byte* activations_;
  int slabs_;
};

}  // namespace sluice::cuda::gemm_parts
