// The int8 product for a batch, which memory and decoding limit. A block a multiprocessor takes an equal run of the
// groups' tiles. Its warps work alone, a few tiles at a time, and each asks for its strips a little before it needs
// them.

#include <algorithm>

#include "backend/common/expert_policy.h"
#include "backend/cuda/ops/int8_strip.cuh"
#include "base/arithmetic.h"

namespace sluice::cuda {
namespace {

constexpr int kWarps = 16;
constexpr int kLeastJobStrips = 6;
constexpr int kStripsAhead = 3;

struct KernelArgs : BatchProductArgs {
  int strips;
  int job_tiles;
};

// Goes through tiles in the order of the arithmetic, which is chain after chain.
struct StripCursor {
  int tile;
  int strip = 0;

  SLUICE_DEVICE bool ends_chain(int strips) const { return strip + int8::kChains >= strips; }
  SLUICE_DEVICE bool ends_tile(int strips) const {
    return ends_chain(strips) && strip % int8::kChains + 1 == min(strips, int8::kChains);
  }
  SLUICE_DEVICE void advance(int strips) {
    const bool next_tile = ends_tile(strips);
    strip = next_tile ? 0 : ends_chain(strips) ? strip % int8::kChains + 1 : strip + int8::kChains;
    tile += next_tile ? 1 : 0;
  }
};

// A group as a warp holds it: lane i knows visit i.
struct HeldGroup {
  int expert;
  int count;
  int visit;
};

SLUICE_DEVICE HeldGroup group_at(const KernelArgs& args, int index) {
  const int own = lane_index() % VisitGroup::kMost;
  const int first = index * VisitGroup::kMost;
  if (args.groups.list == nullptr) return {0, min(VisitGroup::kMost, args.tokens - first), first + own};
  const VisitGroup& group = args.groups.list[index];
  return {group.expert, group.count, group.visits[own]};
}

template <class Slab>
SLUICE_DEVICE void run_job(const KernelArgs& args, HeldGroup group, int first_tile, int end_tile) {
  const Int8Matrix& matrix = args.matrix;
  const int tile_bytes = bytes_of<Slab>(matrix.slabs);
  const std::byte* tiles = tiles_of(matrix.part, group.expert, tile_bytes);
  if (tiles == nullptr) return;
  __builtin_assume(__isGlobal(tiles));
  const auto address = [&](StripCursor at) {
    return tiles + (int64_t{at.tile} * tile_bytes + at.strip * bytes_of<Slab>(kSpanSlabs));
  };
  StripCursor ahead{first_tile};
  const auto look_ahead = [&] {
    ahead.advance(args.strips);
    if (ahead.tile < end_tile) prefetch_strip<Slab>(address(ahead), matrix.slabs - ahead.strip * kSpanSlabs);
  };
#pragma unroll 1
  for (int turn = 1; turn < kStripsAhead; ++turn) look_ahead();

  const int first_strip = group.visit / args.visits_per_row * args.strips;
  Sums sums[VisitGroup::kMost] = {};
  float totals[VisitGroup::kMost] = {};
#pragma unroll 1
  for (StripCursor at{first_tile}; at.tile < end_tile; at.advance(args.strips)) {
    WeightStrip<Slab> weights;
    weights.read(address(at), matrix.slabs - at.strip * kSpanSlabs);
    look_ahead();
    weights.add(
        group.count, [&](int i) -> const Strip& { return args.in[__shfl_sync(kAllLanes, first_strip, i) + at.strip]; },
        sums);
    if (!at.ends_chain(args.strips)) continue;
#pragma unroll
    for (int i = 0; i < VisitGroup::kMost; ++i) {
      if (i >= group.count) break;
      totals[i] += chain_total(sums[i]);
      sums[i][0] = sums[i][1] = sums[i][2] = sums[i][3] = 0;
    }
    if (!at.ends_tile(args.strips)) continue;

    const int row = at.tile * kTileRows + row_of_total();
    const int own = args.interleaved ? at.tile * 8 + row % 8 : row;
    const bool present = lane_index() % 4 < 2 && own < (args.interleaved ? args.stride / 2 : matrix.part.rows);
    float* out = args.sums + own + (args.interleaved ? row / 8 % 2 * args.stride / 2 : 0);
    const float scale = scale_of(matrix, group.expert);
    const float bias = bias_of(matrix, group.expert, row);
#pragma unroll
    for (int i = 0; i < VisitGroup::kMost; ++i) {
      if (i >= group.count) break;
      const int64_t index = __shfl_sync(kAllLanes, group.visit, i);
      if (present) out[index * args.stride] = fmaf(totals[i], scale, bias);
      totals[i] = 0;
    }
  }
}

template <class Slab>
__global__ void __launch_bounds__(kWarps * 32, 1) int8_batch_kernel(const __grid_constant__ KernelArgs args) {
  const Part& part = args.matrix.part;
  let_next_kernel_start();
  stage_byte_codebook<Slab>(part);
  __syncthreads();
  wait_for_previous_kernel();
  const int tiles = args.share != nullptr ? tiles_in_share(part.tile_count, *args.share) : part.tile_count;
  const int groups = args.groups.list != nullptr ? *args.groups.count : ceil_div(args.tokens, VisitGroup::kMost);
  const int jobs_of_group = ceil_div(tiles, args.job_tiles);
  const int own = ceil_div(groups * jobs_of_group, gridDim.x);
  const int end = min(static_cast<int>(blockIdx.x + 1) * own, groups * jobs_of_group);
#pragma unroll 1
  for (int job = blockIdx.x * own + warp_index(); job < end; job += kWarps) {
    const int first = job % jobs_of_group * args.job_tiles;
    run_job<Slab>(args, group_at(args, job / jobs_of_group), first, min(first + args.job_tiles, tiles));
  }
}

}  // namespace

void int8_batch_product(const Queue& queue, const BatchProductArgs& product) {
  const int strips = ceil_div(product.matrix.slabs, kSpanSlabs);
  const KernelArgs args{product, strips, ceil_div(kLeastJobStrips, strips)};
  const Part& part = product.matrix.part;
  const LaunchShape shape{dim3(queue.gpu.multiprocessors), kWarps * 32, part.geometry.codebook_bytes,
                          /*needs_l1=*/true};
  with_slab_type(part.format,
                 [&]<class Slab>(std::type_identity<Slab>) { launch(queue, int8_batch_kernel<Slab>, shape, args); });
}

}  // namespace sluice::cuda
