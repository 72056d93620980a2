// Down and the mixing for a few tokens. A block has one tile of each of a token's experts, and asks for all their bytes
// while gate and up still run.

#include <algorithm>

#include "backend/cuda/ops/int8_strip.cuh"
#include "base/arithmetic.h"

namespace sluice::cuda {
namespace {

constexpr int kMostWarps = 32;

// The grid is the tiles by the tokens, and a block's warps are the routes by some of the chains.
template <class Slab>
__global__ void __launch_bounds__(kMostWarps * 32) mix_routes_kernel(const __grid_constant__ MixRoutesArgs args) {
  __shared__ float totals[kMostMixedRoutes][int8::kChains][kTileRows];
  __shared__ float terms[kMostMixedRoutes][kTileRows];
  const Int8Matrix& matrix = args.matrix;
  const Mixing& mixing = args.mixing;
  const int token = blockIdx.y;
  const int used = args.routes.used;
  const int rank = warp_index() % used;
  const int first_chain = warp_index() / used;
  const int chain_step = blockDim.x / 32 / used;
  const int strips = ceil_div(matrix.slabs, kSpanSlabs);
  const int chains = min(strips, int8::kChains);
  const int tile_bytes = bytes_of<Slab>(matrix.slabs);
  let_next_kernel_start();
  const int expert = static_cast<int>(__ldcg(args.routes.routes + 2 * token * used + rank));
  const float weight = __ldcg(args.routes.routes + (2 * token + 1) * used + rank);
  const std::byte* tile = tiles_of(matrix.part, expert, tile_bytes);
  if (tile != nullptr) tile += blockIdx.x * tile_bytes;
#pragma unroll 1
  for (int strip = first_chain; tile != nullptr && strip < strips; strip += chain_step)
    prefetch_strip<Slab>(tile + strip * bytes_of<Slab>(kSpanSlabs), matrix.slabs - strip * kSpanSlabs);
  stage_byte_codebook<Slab>(matrix.part);
  if constexpr (Slab::kGeometry.codebook_bytes > 0) __syncthreads();
  wait_for_previous_kernel();

  const int visit = token * used + rank;
  const int row = blockIdx.x * kTileRows + row_of_total();
  const bool writes = warp_index() == 0 && lane_index() % 4 < 2 && row < mixing.width;
  const float residual = writes && mixing.accumulate ? mixing.out[token * mixing.width + row] : 0;
#pragma unroll 1
  for (int chain = first_chain; tile != nullptr && chain < chains; chain += chain_step) {
    __builtin_assume(__isGlobal(tile));
    Sums sums[1] = {};
#pragma unroll 1
    for (int strip = chain; strip < strips; strip += int8::kChains) {
      WeightStrip<Slab> own;
      own.read(tile + strip * bytes_of<Slab>(kSpanSlabs), matrix.slabs - strip * kSpanSlabs);
      own.add(
          1, [&](int /*token*/) -> const Strip& { return args.in[visit * strips + strip]; }, sums);
    }
    totals[rank][chain][row_of_total()] = chain_total(sums[0]);
  }
  __syncthreads();
  if (first_chain == 0) {
    float total = 0;
#pragma unroll
    for (int chain = 0; chain < int8::kChains; ++chain)
      total += chain < chains ? totals[rank][chain][row_of_total()] : 0;
    total = fmaf(total, scale_of(matrix, expert), bias_of(matrix, expert, row));
    if (tile == nullptr && row < mixing.width) total = __ldcv(mixing.elsewhere + visit * mixing.width + row);
    terms[rank][row_of_total()] = weight * total;
  }
  __syncthreads();
  if (!writes) return;
  float sum = 0;
#pragma unroll 4
  for (int index = 0; index < used; ++index) sum += terms[index][row_of_total()];
  mixing.out[token * mixing.width + row] = residual + sum;
}

}  // namespace

void mix_routes(const Queue& queue, const MixRoutesArgs& args) {
  // With more, a block would not fit beside one of gate and up.
  constexpr int kUsualWarps = 16;
  constexpr int kCodebookWarps = 8;
  const Part& part = args.matrix.part;
  const int used = args.routes.used;
  const int chains = std::min(ceil_div(args.matrix.slabs, kSpanSlabs), int8::kChains);
  const int least = part.geometry.codebook_bytes > 0 ? ceil_div(kCodebookWarps, used) : 1;
  const int chains_at_once = std::max(std::min(kUsualWarps / used, chains), least);
  const LaunchShape shape{dim3(part.tile_count, args.routes.tokens), 32 * used * chains_at_once,
                          part.geometry.codebook_bytes};
  with_slab_type(part.format,
                 [&]<class Slab>(std::type_identity<Slab>) { launch(queue, mix_routes_kernel<Slab>, shape, args); });
}

}  // namespace sluice::cuda
