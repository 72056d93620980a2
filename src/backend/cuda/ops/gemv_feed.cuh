#pragma once

// What feeds the warps that multiply in the GEMV: a block's share of the tiles, and the two warps that fill its ring.

#include "backend/cuda/device/pair.cuh"
#include "backend/cuda/ops/epilogue.cuh"
#include "backend/cuda/ops/gemv_plan.h"
#include "backend/cuda/ops/route.cuh"
#include "base/arithmetic.h"

namespace sluice::cuda {

// The tiles that a block's teams multiply at once, and by which tokens.
struct Pass {
  TokenBlock tokens;
  int token_block;
  int first_tile;
  int tiles;
};

// A block's tiles, which are all of one part. A batch fills more or fewer of its experts' blocks of tokens, so those
// are laid end to end and shared out evenly here, where their number is known.
template <bool kDense, bool kWide>
class Share {
 public:
  SLUICE_DEVICE explicit Share(const GemvArgs& args) : args_(args) {
    for (; index_ >= args.blocks[part_]; ++part_) index_ -= args.blocks[part_];
  }

  SLUICE_DEVICE int part() const { return part_; }

  SLUICE_DEVICE void for_each_pass(auto visit) const {
    const ProductArgs& product = args_.product;
    const int tile_count = product.matrix.parts[part_].tile_count;
    int token_block = blockIdx.y;
    int tile = index_ * args_.tiles_per_block;
    int left = min(args_.tiles_per_block, tile_count - tile);
    if constexpr (kDense)
      return over_tiles(TokenBlock(product, token_block, kDense), token_block, tile, tile + left, visit);
    if (product.blocks.filled != nullptr) {
      if (!product.blocks.settled) wait_for_previous_kernel();
      const unsigned total = __ldcg(product.blocks.filled) * tile_count;
      const unsigned own = ceil_div(total, static_cast<unsigned>(args_.blocks[part_]));
      token_block = index_ * own / tile_count;
      tile = index_ * own % tile_count;
      left = min(static_cast<int>(own), static_cast<int>(total - index_ * own));
    }
#pragma unroll 1
    for (; left > 0; ++token_block, tile = 0) {
      const TokenBlock tokens(product, token_block, args_.routing.logits != nullptr);
      const int end = min(tile + left, tile_count);
      left -= end - tile;
      if (!tokens.empty()) over_tiles(tokens, token_block, tile, end, visit);
    }
  }

 private:
  SLUICE_DEVICE void over_tiles(const TokenBlock& tokens, int token_block, int tile, int end, auto visit) const {
    int full_passes = args_.full_passes;
    // The blocks of a pair take the same passes, even where one has run out of tiles.
    const int end_of_passes = kWide && args_.pairs ? tile + args_.tiles_per_block : end;
#pragma unroll 1
    do {
      const int tiles = args_.tiles_per_pass - (full_passes-- > 0 ? 0 : 1);
      visit(Pass{tokens, token_block, tile, kWide ? max(min(tiles, end - tile), 0) : min(tiles, end - tile)});
      tile += tiles;
    } while (tile < end_of_passes);
  }

  const GemvArgs& args_;
  int part_ = 0;
  int index_ = blockIdx.x;  // among the part's blocks
};

// Until a block that normalises has its row, it asks for weights no faster than memory
// delivers them. A ring's worth at once would queue up, and hold back the loads that the step is waiting for by
// microseconds.
class Brake {
 public:
  static constexpr int kBytesPerClock = 16;

  SLUICE_DEVICE void apply() { released_ = 0; }
  SLUICE_DEVICE void release() { atomicExch(&released_, 1); }

  // By a whole warp. Returns whether it is still on.
  SLUICE_DEVICE bool pause(unsigned clocks) {
    const unsigned start = clock();
    do {
      if (__any_sync(kAllLanes, lane_index() == 0 && atomicOr(&released_, 0) != 0)) return false;
    } while (__any_sync(kAllLanes, static_cast<unsigned>(clock()) - start < clocks));
    return true;
  }

 private:
  int released_;
};

// By one warp of a block that has one route.
SLUICE_DEVICE int find_expert(const GemvArgs& args) {
  const RouteArgs& routing = args.routing;
  const int token = kept_uniform(blockIdx.y / routing.used);
  wait_for_previous_kernel();
  return expert_of_rank(routing, routing.logits + token * routing.experts, blockIdx.y - token * routing.used);
}

// The next kernel starts only after this, and may then read the expert without waiting.
SLUICE_DEVICE void hand_on(const GemvArgs& args, int expert) {
  const RouteArgs& routing = args.routing;
  if (blockIdx.x == 0) {
    routing.routes[blockIdx.y + blockIdx.y / routing.used * routing.used] = static_cast<float>(expert);
    __threadfence();
  }
  let_next_kernel_start();
}

// One of the two warps that fill the ring.
template <bool kDense, bool kWide>
class Feeder {
 public:
  SLUICE_DEVICE Feeder(const GemvArgs& args, const Share<kDense, kWide>& share, const Ring& ring, Brake& brake)
      : args_(args),
        share_(share),
        part_(args.product.matrix.parts[share.part()]),
        staging_(args.staging[share.part()]),
        ring_(ring),
        brake_(brake),
        is_braked_(kDense && args.source.rows != nullptr) {}

  SLUICE_DEVICE void stream_weights_in_bulk() {
    const int lane = lane_index();
    const int stride = tile_bytes();
    const int most = staging_.tile_bytes;
    for_each_pass([&](const Pass& pass, const std::byte* from) {
#pragma unroll 1
      for (int left = stride; left > 0; left -= most, from += most) {
        const int bytes = min(left, most);
        ring_.fill([&](std::byte* stage, Barrier& filled) {
          if (lane == 0) filled.arrive_expecting(pass.tiles * bytes);
          __syncwarp();
          if (lane < pass.tiles) filled.copy_bulk(stage + lane * most, from + lane * stride, bytes, true);
        });
        if (is_braked_) is_braked_ = brake_.pause(pass.tiles * bytes / Brake::kBytesPerClock);
      }
    });
  }

  SLUICE_DEVICE void stream_activations_in_bulk(Pair& pair) {
    const Operand& in = args_.product.in;
    const int most = staging_.slabs * in.slab_bytes();
    share_.for_each_pass([&](const Pass& pass) {
      const std::byte* from = in.block(pass.token_block);
      wait_for_previous_kernel();
#pragma unroll 1
      for (int left = args_.product.matrix.slabs * in.slab_bytes(); left > 0; left -= most, from += most) {
        ring_.fill([&](std::byte* stage, Barrier& filled) {
          if (lane_index() == 0)
            copy_activations(pair, filled, stage + staging_.activations_offset, from, min(left, most));
          __syncwarp();
        });
      }
    });
    wait_for_previous_kernel();  // in a block with nothing to do as well
  }

  // Without the copy engine, one warp could not issue copies as fast as memory delivers them. So each takes every
  // other tile, and half of the activations.
  SLUICE_DEVICE void stream_by_lanes(int warp) {
    const Operand& in = args_.product.in;
    const int stride = tile_bytes();
    const int most = staging_.tile_bytes;
    const int slab_bytes = args_.source.rows != nullptr ? 0 : in.slab_bytes();
    wait_for_previous_kernel();
    for_each_pass([&](const Pass& pass, const std::byte* from) {
      const std::byte* activations = in.block(pass.token_block);
      int activations_left = args_.product.matrix.slabs * slab_bytes;
#pragma unroll 1
      for (int left = stride; left > 0; left -= most, from += most) {
        const int bytes = min(left, most);
        const int activation_bytes = min(activations_left, staging_.slabs * slab_bytes);
        ring_.fill([&](std::byte* stage, Barrier& filled) {
#pragma unroll 1
          for (int tile = warp; tile < pass.tiles; tile += 2)
            copy_by_lanes(stage + tile * most, from + tile * stride, bytes);
          const int half = activation_bytes / 2;
          copy_by_lanes(stage + staging_.activations_offset + warp * half, activations + warp * half, half);
          filled.arrive_after_copies();
        });
        if (is_braked_) is_braked_ = brake_.pause(pass.tiles * bytes / Brake::kBytesPerClock);
        activations += activation_bytes;
        activations_left -= activation_bytes;
      }
    });
    // A warp must not exit with copies pending.
    commit_copies();
    wait_for_copies<0>();
  }

 private:
  SLUICE_DEVICE int tile_bytes() const { return part_.geometry.bytes(args_.product.matrix.slabs); }

  // Calls visit(pass, its first tile).
  SLUICE_DEVICE void for_each_pass(auto visit) const {
    const bool routes = !kDense && args_.routing.logits != nullptr;
    const int routed = routes ? find_expert(args_) : 0;
    share_.for_each_pass([&](const Pass& pass) {
      visit(pass, kDense && part_.expert_tiles == nullptr
                      ? part_.tiles + int64_t{tile_bytes()} * pass.first_tile
                      : args_.product.matrix.tile(part_, pass.first_tile, routes ? routed : pass.tokens.expert));
    });
    if (routes && threadIdx.x == kGemvWarps * 32) hand_on(args_, routed);
  }

  SLUICE_DEVICE void copy_activations(Pair& pair, Barrier& filled, std::byte* to, const std::byte* from,
                                      int bytes) const {
    filled.arrive_expecting(bytes);
    if (!kWide || !args_.pairs) return filled.copy_bulk(to, from, bytes, false);
    pair.agree(ring_.index(), ring_.parity());
    const int half = bytes / 2;
    Pair::copy(filled, to + Pair::rank() * half, from + Pair::rank() * half, half);
  }

  SLUICE_DEVICE static void copy_by_lanes(std::byte* to, const std::byte* from, int bytes) {
#pragma unroll 4
    for (int at = lane_index() * 16; at < bytes; at += 512) copy_async(to + at, from + at);
  }

  const GemvArgs& args_;
  const Share<kDense, kWide>& share_;
  const Part& part_;
  const Staging staging_;
  Ring ring_;
  Brake& brake_;
  bool is_braked_;
};

}  // namespace sluice::cuda
