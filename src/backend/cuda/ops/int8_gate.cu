// Gate and up for a few tokens, where the time goes on waiting rather than on arithmetic. A warp takes one chain of one
// tile, and asks for all of its bytes as soon as it knows its expert. The chains' sums meet in shared memory.

#include <algorithm>

#include "backend/cuda/ops/int8_strip.cuh"
#include "backend/cuda/ops/strips.cuh"
#include "base/arithmetic.h"

namespace sluice::cuda {
namespace {

constexpr int kSpanTiles = int8::kSpanColumns / 8;  // that give a span of gated values
constexpr int kGateThreads = kSpanTiles * int8::kChains * 32;

template <class Slab>
class Chain {
 public:
  SLUICE_DEVICE Chain(const std::byte* tile, int chain, int slabs)
      : first_(tile + chain * kStripBytes), strip_(chain), slabs_left_(slabs - chain * kSpanSlabs) {
    if (slabs_left_ > 0) weights_.read(first_, slabs_left_);
#pragma unroll 1
    for (int turn = std::is_same_v<Slab, HalfSlab> ? 0 : 1; turn * kTurnSlabs < slabs_left_; ++turn)
      prefetch_strip<Slab>(first_ + turn * kTurnBytes, slabs_left_ - turn * kTurnSlabs);
  }

  // As chain_total.
  SLUICE_DEVICE float multiply(const Strip* in) {
    Sums sums[1] = {};
#pragma unroll 1
    for (in += strip_; slabs_left_ > 0; in += int8::kChains) {
      weights_.add(
          1, [&](int /*token*/) -> const Strip& { return *in; }, sums);
      slabs_left_ -= kTurnSlabs;
      first_ += kTurnBytes;
      if (slabs_left_ > 0) weights_.read(first_, slabs_left_);
    }
    return chain_total(sums[0]);
  }

 private:
  static constexpr int kStripBytes = bytes_of<Slab>(kSpanSlabs);
  static constexpr int kTurnBytes = int8::kChains * kStripBytes;
  static constexpr int kTurnSlabs = int8::kChains * kSpanSlabs;

  const std::byte* first_;
  int strip_;
  int slabs_left_;
  WeightStrip<Slab> weights_;
};

// The grid is a visit's spans, by a token's routes, by the tokens.
template <class Slab>
__global__ void __launch_bounds__(kGateThreads, 2) gate_routes_kernel(const __grid_constant__ GateRoutesArgs args) {
  extern __shared__ __align__(128) std::byte memory[];  // a row of strips, and a codebook
  __shared__ float totals[int8::kChains][kSpanTiles * kTileRows];
  const Int8Matrix& matrix = args.matrix;
  const int token = blockIdx.z;
  const int tile = warp_index() / int8::kChains;
  const int tile_bytes = bytes_of<Slab>(matrix.slabs);
  stage_byte_codebook<Slab>(matrix.part);
  RowRounder rounder(args.source);
  wait_for_previous_kernel();
  // The next kernel counts on the routes being settled.
  let_next_kernel_start();

  // The row is asked for first, or it would queue behind the weights.
  const auto value = [&](int column) { return args.source.rows[token * args.source.width + column]; };
  if (args.in == nullptr) rounder.read(value);
  const int expert = static_cast<int>(__ldcg(args.routes.routes + 2 * token * args.routes.used + blockIdx.y));
  const std::byte* tiles = tiles_of(matrix.part, expert, tile_bytes);
  if (tiles == nullptr) return;
  __builtin_assume(__isGlobal(tiles));
  const Strip* in = args.in + token * ceil_div(matrix.slabs, kSpanSlabs);
  Chain<Slab> chain(tiles + (blockIdx.x * kSpanTiles + tile) * tile_bytes, warp_index() % int8::kChains, matrix.slabs);
  if (args.in == nullptr) {
    rounder.finish(value, reinterpret_cast<Strip*>(memory), nullptr);
    in = reinterpret_cast<const Strip*>(memory);
  }
  __syncthreads();
  totals[warp_index() % int8::kChains][tile * kTileRows + row_of_total()] = chain.multiply(in);
  __syncthreads();

  // The last block's other warps fill the rest of the strip.
  const int spans = round_up(gridDim.x, int8::kStripSpans);
  const int span = blockIdx.x + warp_index();
  if (warp_index() > 0 && (blockIdx.x + 1 < gridDim.x || span >= spans)) return;
  const auto result = [&](int row) {
    float total = 0;
#pragma unroll
    for (const auto& of_chain : totals) total += of_chain[row];
    return fmaf(total, matrix.part.scale, 0);
  };
  const int row = lane_index() / 8 * kTileRows + lane_index() % 8;
  const float hidden = warp_index() == 0 ? int8::gated(args.gating, result(row), result(row + 8)) : 0;
  round_span(hidden, args.out + (token * gridDim.y + blockIdx.y) * (spans / int8::kStripSpans), span);
}

// Blocks start early, and would otherwise gather on the multiprocessors that the previous kernel leaves idle.
int spread_out(const Gpu& gpu, dim3 blocks, int shared_bytes) {
  const bool one_each = static_cast<int>(blocks.x * blocks.y * blocks.z) <= gpu.multiprocessors;
  return round_up(one_each ? std::max(shared_bytes, gpu.exclusive_shared_bytes()) : shared_bytes, 128);
}

}  // namespace

void gate_routes(const Queue& queue, const GateRoutesArgs& args) {
  const Part& part = args.matrix.part;
  const dim3 blocks(part.tile_count / kSpanTiles, args.routes.used, args.routes.tokens);
  const int strips_bytes =
      args.in == nullptr ? int8::strips_in(args.source.width) * static_cast<int>(sizeof(Strip)) : 0;
  const LaunchShape shape{blocks, kGateThreads,
                          spread_out(queue.gpu, blocks, strips_bytes + part.geometry.codebook_bytes)};
  with_slab_type(part.format,
                 [&]<class Slab>(std::type_identity<Slab>) { launch(queue, gate_routes_kernel<Slab>, shape, args); });
}

}  // namespace sluice::cuda
