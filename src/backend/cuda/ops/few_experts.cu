// A block of the mixing kernel has a few tiles of the result, and takes them from each route's expert. Two warps share
// a route. Each keeps two of the four sums that a team of the GEMV has, so the order of the additions is the same.

#include "backend/cuda/ops/route.cuh"
#include "backend/cuda/weights/slab.cuh"
#include "base/arithmetic.h"

namespace sluice::cuda {
namespace {

constexpr int kFewestThreads = 512;  // that multiply, and stage a codebook
constexpr int kMostUsed = 11;
constexpr int kMostThreads = 64 * kMostUsed + 32;

// What lies where in shared memory. An item is one of the block's tiles, for one token.
struct Sharing {
  int tiles_per_block;
  int tile_bytes;
  int hidden_bytes;
  int sums_offset;     // [item][route][row][member]
  int weights_offset;  // [token][route]
  int staged_offset;   // the first item's tiles; 0: they do not fit
  int bytes;
};

Sharing share_memory(const Gpu& gpu, const Matrix& down, const Assignments& assignments) {
  const Part& part = down.parts.front();
  Sharing sharing{.tiles_per_block = ceil_div(part.tile_count, gpu.multiprocessors),
                  .tile_bytes = part.geometry.bytes(down.slabs),
                  .hidden_bytes = assignments.count() * down.slabs * kSlabRowBytes};
  sharing.sums_offset = sharing.hidden_bytes;
  sharing.weights_offset = sharing.sums_offset + sharing.tiles_per_block * assignments.count() * kTileRows * 16;
  const int end = sharing.weights_offset + round_up(assignments.count() * 4, 128);
  const int staged_bytes = round_up(assignments.used * sharing.tile_bytes, 128);
  sharing.bytes = end + part.geometry.codebook_bytes;
  if (sharing.bytes + staged_bytes <= gpu.shared_bytes) {
    sharing.staged_offset = end;
    sharing.bytes += staged_bytes;
  }
  return sharing;
}

struct KernelArgs {
  Sharing sharing;
  MixingArgs mixing;
};

// Slabs first, first + 2 and so on, which go to the two sums in turn. Each is read a turn ahead of its use.
template <class Slab>
SLUICE_DEVICE void multiply(const std::byte* tile, int first, int slabs, const std::byte* row, Sums (&sums)[2]) {
  const int lane = lane_index();
  const auto read = [&](int slab) { return Slab::read(tile, Slab::place(min(slab, slabs - 1), lane)); };
  Slab next = read(first);
#pragma unroll 1
  for (int slab = first; slab < slabs; slab += 4) {
#pragma unroll
    for (int own = 0; own < 2; ++own) {
      if (slab + 2 * own >= slabs) break;
      const Slab weights = next;
      next = read(slab + 2 * own + 2);
#pragma unroll
      for (int step = 0; step < kSteps; step += 2) {
        const Fragment b = load_matrices(row + (slab + 2 * own) * kSlabRowBytes + step * 32 + lane / 8 * 16);
        mma(sums[own], weights.fragment(step), b.pairs[0], b.pairs[1]);
        mma(sums[own], weights.fragment(step + 1), b.pairs[2], b.pairs[3]);
      }
    }
  }
}

// By the block's last warp.
SLUICE_DEVICE void find_weights(const MixingArgs& args, float* weights) {
  const Assignments& assignments = args.mix.assignments;
  const int rank = min(lane_index(), assignments.used - 1);
#pragma unroll 1
  for (int token = 0; token < assignments.tokens; ++token) {
    const float* routes = assignments.routes + 2 * token * assignments.used;
    const RouteArgs& routing = args.routing;
    const float weight = routing.logits != nullptr ? route_weight(routing, routing.logits + token * routing.experts,
                                                                  static_cast<int>(__ldcg(routes + rank)))
                                                   : __ldcg(routes + assignments.used + rank);
    if (lane_index() == rank) weights[token * assignments.used + rank] = weight;
  }
}

// By the other warps. The experts were settled before the previous kernel let this one start.
SLUICE_DEVICE void multiply_routes(const KernelArgs& args, int first_tile, int tiles, std::byte* memory) {
  const Sharing& sharing = args.sharing;
  const Matrix& matrix = args.mixing.down.matrix;
  const Part& part = matrix.parts[0];
  const Assignments& assignments = args.mixing.mix.assignments;
  const int lane = lane_index();
  const int rank = warp_index() / 2;
  const int half = warp_index() % 2;
  const int tokens = rank < assignments.used ? assignments.tokens : 0;
  const int expert =
      lane < tokens ? static_cast<int>(__ldcg(assignments.routes + 2 * lane * assignments.used + rank)) : 0;
  const auto tile_of = [&](int expert, int index) {
    return part.tiles + (int64_t{expert} * part.tile_count + first_tile + index) * sharing.tile_bytes;
  };
  std::byte* staged = memory + sharing.staged_offset + rank * sharing.tile_bytes;
  if (sharing.staged_offset != 0 && tokens > 0) {
    const std::byte* from = tile_of(__shfl_sync(kAllLanes, expert, 0), 0);
#pragma unroll 2
    for (int at = threadIdx.x % 64 * 16; at < sharing.tile_bytes; at += 1024) copy_async(staged + at, from + at);
  }
  if (const int skipped = lane == 0 && sharing.staged_offset != 0 ? 1 : 0;
      half == 0 && lane < tokens && tiles > skipped)
    prefetch_bulk(tile_of(expert, skipped), (tiles - skipped) * sharing.tile_bytes);
  if (threadIdx.x < kFewestThreads) stage_codebook<kFewestThreads>(part);
  wait_for_previous_kernel();

  const int threads = blockDim.x - 32;
#pragma unroll 1
  for (int at = threadIdx.x * 16; at < sharing.hidden_bytes; at += threads * 16)
    copy_async(memory + at, args.mixing.down.in.data + at);
  commit_copies();
  wait_for_copies<0>();
  asm volatile("bar.sync 8, %0;" ::"r"(threads) : "memory");

  auto* results = reinterpret_cast<float*>(memory + sharing.sums_offset) + (rank * kTileRows + lane / 4) * 4 + half;
#pragma unroll 1
  for (int token = 0; token < tokens; ++token) {
#pragma unroll 1
    for (int index = 0; index < tiles; ++index, results += assignments.used * kTileRows * 4) {
      const std::byte* in_memory = tile_of(__shfl_sync(kAllLanes, expert, token), index);
      const std::byte* tile = token + index == 0 && sharing.staged_offset != 0 ? staged : in_memory;
      const std::byte* row = memory + (token * assignments.used + rank) * matrix.slabs * kSlabRowBytes;
      Sums sums[2] = {};
      with_slab_type(part.format, [&]<class Slab>(std::type_identity<Slab>) {
        multiply<Slab>(tile, half, matrix.slabs, row, sums);
      });
      if (lane % 4 != 0) continue;
#pragma unroll
      for (int i = 0; i < 4; ++i) results[i / 2 * 8 * 4 + i % 2 * 2] = sums[i % 2][i / 2 * 2];
    }
  }
}

__global__ void __launch_bounds__(kMostThreads) mixing_kernel(const __grid_constant__ KernelArgs args) {
  extern __shared__ __align__(128) std::byte memory[];
  let_next_kernel_start();
  const MixArgs& mix = args.mixing.mix;
  const Epilogue& epilogue = args.mixing.down.epilogue;
  const Part& part = args.mixing.down.matrix.parts[0];
  const int first_tile = blockIdx.x * args.sharing.tiles_per_block;
  const int tiles = min(args.sharing.tiles_per_block, part.tile_count - first_tile);
  auto* weights = reinterpret_cast<float*>(memory + args.sharing.weights_offset);
  if (threadIdx.x < blockDim.x - 32) {
    multiply_routes(args, first_tile, tiles, memory);
  } else {
    find_weights(args.mixing, weights);
  }
  const int used = mix.assignments.used;
  const float scale = part.scale * epilogue.scale;
  const int token = threadIdx.x / (tiles * kTileRows);
  const int column = first_tile * kTileRows + threadIdx.x % (tiles * kTileRows);
  __syncthreads();

  if (token >= mix.assignments.tokens || column >= mix.width) return;
  const auto* results = reinterpret_cast<const float4*>(memory + args.sharing.sums_offset) +
                        threadIdx.x / kTileRows * used * kTileRows + threadIdx.x % kTileRows;
  float sum = 0;
#pragma unroll 4
  for (int rank = 0; rank < used; ++rank) {
    const float4 members = results[rank * kTileRows];
    sum += weights[token * used + rank] * fmaf(members.x + members.y + members.z + members.w, scale, 0);
  }
  float* out = mix.out + token * mix.width + column;
  if (mix.accumulate) return add_in_memory(out, sum);
  *out = 0 + sum;
}

// A block takes a token, and each of its warps a rank.
__global__ void __launch_bounds__(1024) rank_kernel(const __grid_constant__ RouteArgs args) {
  __shared__ int chosen[32];
  let_next_kernel_start();
  const float* logits = args.logits + blockIdx.x * args.experts;
  float* routes = args.routes + 2 * blockIdx.x * args.used;
  wait_for_previous_kernel();
  const int own = expert_of_rank(args, logits, warp_index());
  if (lane_index() == 0) chosen[threadIdx.x / 32] = own;
  __syncthreads();
  if (threadIdx.x >= 32) return;
  const int expert = chosen[min(lane_index(), args.used - 1)];
  const float weight = route_weight(args, logits, expert);
  if (lane_index() >= args.used) return;
  routes[lane_index()] = static_cast<float>(expert);
  routes[args.used + lane_index()] = weight;
}

}  // namespace

void route_by_rank(const Queue& queue, const RouteArgs& args) {
  launch(queue, rank_kernel, {.blocks = dim3(args.tokens), .threads = 32 * args.used}, args);
}

bool can_mix_in_product(const Gpu& gpu, const Matrix& down, const Assignments& assignments) {
  const Sharing sharing = share_memory(gpu, down, assignments);
  return assignments.used <= kMostUsed && sharing.bytes <= gpu.shared_bytes &&
         assignments.tokens * sharing.tiles_per_block * kTileRows <= kFewestThreads;
}

void mixing_gemv(const Queue& queue, const MixingArgs& args) {
  const Sharing sharing = share_memory(queue.gpu, args.down.matrix, args.mix.assignments);
  launch(queue, mixing_kernel,
         {.blocks = dim3(ceil_div(args.down.matrix.parts.front().tile_count, sharing.tiles_per_block)),
          .threads = std::max(64 * args.mix.assignments.used, kFewestThreads) + 32,
          // As for the GEMV, so that two never land on one multiprocessor.
          .shared_bytes = std::max(sharing.bytes, queue.gpu.shared_bytes / 2 + 1024)},
         {sharing, args});
}

}  // namespace sluice::cuda
