// A block of the mixing kernel has a few tiles of the result, and takes them from each route's expert. Two warps share
// a route. Each keeps two of the four sums that a team of the GEMV has, so the order of the additions is the same.
// A shared expert is one more route, with four warps if its own GEMV would have teams of eight.

#include "backend/cuda/ops/elementwise.cuh"
#include "backend/cuda/ops/gemv_plan.h"
#include "backend/cuda/ops/route.cuh"
#include "backend/cuda/weights/slab.cuh"
#include "base/arithmetic.h"

namespace sluice::cuda {
namespace {

constexpr int kFewestThreads = 512;  // that multiply, and stage a codebook
constexpr int kMostWarps = 22;
constexpr int kMostThreads = 32 * kMostWarps + 32;
constexpr int kRouteSums = kTileRows * 4;  // [row][member]

struct SharedExpert {
  Part part;
  int slabs = 0;
  int warps = 0;  // 0: there is none
  Operand hidden;
  float scale = 1;
  const float* token_gates = nullptr;
};

SharedExpert shared_expert(const Gpu& gpu, const ProductArgs& product) {
  if (product.matrix.part_count == 0) return {};
  const Part& part = product.matrix.parts.front();
  return {.part = part,
          .slabs = product.matrix.slabs,
          .warps = (1 << plan_gemv(gpu, product, {}).args.split_shift) / 2,
          .hidden = product.in,
          .scale = part.scale * product.epilogue.scale,
          .token_gates = product.epilogue.token_gates};
}

// What lies where in shared memory. An item is one of the block's tiles, for one token.
struct Sharing {
  int tiles_per_block;
  int tile_bytes;
  int hidden_bytes;    // of the routes; the shared expert's rows follow
  int item_sums;       // a route's for each two warps
  int sums_offset;     // [item][route][row][member]
  int weights_offset;  // [token][route], and then each token's gate of the shared expert
  int staged_offset;   // the first item's tiles; 0: they do not fit
  int bytes;
};

Sharing share_memory(const Gpu& gpu, const Matrix& down, const Assignments& assignments, const SharedExpert& shared) {
  const Part& part = down.parts.front();
  Sharing sharing{.tiles_per_block = ceil_div(part.tile_count, gpu.multiprocessors),
                  .tile_bytes = part.geometry.bytes(down.slabs),
                  .hidden_bytes = assignments.count() * down.slabs * kSlabRowBytes,
                  .item_sums = (assignments.used + shared.warps / 2) * kRouteSums};
  sharing.sums_offset = sharing.hidden_bytes + assignments.tokens * shared.slabs * kSlabRowBytes;
  sharing.weights_offset = sharing.sums_offset + sharing.tiles_per_block * assignments.tokens * sharing.item_sums * 4;
  const int end = sharing.weights_offset + round_up((assignments.count() + assignments.tokens) * 4, 128);
  const int staged_bytes =
      round_up(assignments.used * sharing.tile_bytes + shared.part.geometry.bytes(shared.slabs), 128);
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
  SharedExpert shared;
};

// Slabs first, first + stride and so on, which go to the two sums in turn. Each is read a turn ahead of its use.
template <class Slab>
SLUICE_DEVICE void multiply(const std::byte* tile, int first, int stride, int slabs, const std::byte* row,
                            Sums (&sums)[2]) {
  const int lane = lane_index();
  const auto read = [&](int slab) { return Slab::read(tile, Slab::place(min(slab, slabs - 1), lane)); };
  Slab next = read(first);
#pragma unroll 1
  for (int slab = first; slab < slabs;) {
#pragma unroll
    for (int own = 0; own < 2; ++own, slab += stride) {
      if (slab >= slabs) break;
      const Slab weights = next;
      next = read(slab + stride);
#pragma unroll
      for (int step = 0; step < kSteps; step += 2) {
        const Fragment b = load_matrices(row + slab * kSlabRowBytes + step * 32 + lane / 8 * 16);
        mma(sums[own], weights.fragment(step), b.pairs[0], b.pairs[1]);
        mma(sums[own], weights.fragment(step + 1), b.pairs[2], b.pairs[3]);
      }
    }
  }
}

// By the block's last warp. All that it reads was written before the previous kernel let this one start.
SLUICE_DEVICE void find_weights(const MixingArgs& args, const float* token_gates, float* weights) {
  const Assignments& assignments = args.mix.assignments;
  const int rank = min(lane_index(), assignments.used - 1);
  if (token_gates != nullptr && lane_index() < assignments.tokens)
    weights[assignments.count() + lane_index()] = __ldcg(token_gates + lane_index());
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

// By the other warps: each route's row, and then each token's for the shared expert.
template <bool kShares>
SLUICE_DEVICE void stage_hidden(const KernelArgs& args, std::byte* memory) {
  const int threads = blockDim.x - 32;
#pragma unroll 1
  for (int at = threadIdx.x * 16; at < args.sharing.hidden_bytes; at += threads * 16)
    copy_async(memory + at, args.mixing.down.in.data + at);
  if constexpr (kShares) {
    const int row_bytes = args.shared.slabs * kSlabRowBytes;
    std::byte* row = memory + args.sharing.hidden_bytes;
#pragma unroll 1
    for (int token = 0; token < args.mixing.mix.assignments.tokens; ++token, row += row_bytes) {
#pragma unroll 1
      for (int at = threadIdx.x * 16; at < row_bytes; at += threads * 16)
        copy_async(row + at, args.shared.hidden.at(token, at / 2));
    }
  }
  commit_copies();
  wait_for_copies<0>();
  asm volatile("bar.sync 8, %0;" ::"r"(threads) : "memory");
}

// By those warps too. The experts were settled before the previous kernel let this one start.
template <bool kShares, class Known>
SLUICE_DEVICE void multiply_routes(const KernelArgs& args, int first_tile, int tiles, std::byte* memory) {
  const Sharing& sharing = args.sharing;
  const Matrix& matrix = args.mixing.down.matrix;
  const Assignments& assignments = args.mixing.mix.assignments;
  const int lane = lane_index();
  const int rank = min(warp_index() / 2, assignments.used);
  const bool is_shared = kShares && rank == assignments.used;
  const Part& part = is_shared ? args.shared.part : matrix.parts[0];
  const int slabs = is_shared ? args.shared.slabs : matrix.slabs;
  const int tile_bytes = is_shared ? part.geometry.bytes(slabs) : sharing.tile_bytes;
  const int warps = is_shared ? args.shared.warps : 2;  // of the route
  const int member = warp_index() - 2 * rank;
  const int tokens = (is_shared ? member < warps : rank < assignments.used) ? assignments.tokens : 0;
  const int experts = is_shared ? min(tokens, 1) : tokens;  // whose tiles it reads, one for each lane
  const int expert = lane < experts && !is_shared
                         ? static_cast<int>(__ldcg(assignments.routes + 2 * lane * assignments.used + rank))
                         : 0;
  const auto tile_of = [&](int expert, int index) {
    return part.tiles + (int64_t{expert} * part.tile_count + first_tile + index) * tile_bytes;
  };
  std::byte* staged = memory + sharing.staged_offset + rank * sharing.tile_bytes;
  if (sharing.staged_offset != 0 && tokens > 0) {
    const std::byte* from = tile_of(__shfl_sync(kAllLanes, expert, 0), 0);
#pragma unroll 2
    for (int at = (32 * member + lane) * 16; at < tile_bytes; at += 512 * warps) copy_async(staged + at, from + at);
  }
  if (const int skipped = lane == 0 && sharing.staged_offset != 0 ? 1 : 0;
      member == 0 && lane < experts && tiles > skipped)
    prefetch_bulk(tile_of(expert, skipped), (tiles - skipped) * tile_bytes);
  if (threadIdx.x < kFewestThreads) stage_codebook<kFewestThreads, Known>(matrix.parts[0]);
  wait_for_previous_kernel();
  stage_hidden<kShares>(args, memory);

  // Its second sum is that of member + warps, and every four members have the sums of one route.
  float* results = reinterpret_cast<float*>(memory + sharing.sums_offset) + rank * kRouteSums + lane / 4 * 4 + member;
  const int second_sum = warps == 4 ? kRouteSums : 2;
#pragma unroll 1
  for (int token = 0; token < tokens; ++token) {
    const std::byte* row = is_shared ? memory + sharing.hidden_bytes + token * slabs * kSlabRowBytes
                                     : memory + (token * assignments.used + rank) * slabs * kSlabRowBytes;
#pragma unroll 1
    for (int index = 0; index < tiles; ++index, results += sharing.item_sums) {
      const std::byte* in_memory = tile_of(__shfl_sync(kAllLanes, expert, token), index);
      const bool is_staged = index == 0 && (token == 0 || is_shared) && sharing.staged_offset != 0;
      Sums sums[2] = {};
      with_slab_of<Known>(part, [&]<class Slab>(std::type_identity<Slab>) {
        multiply<Slab>(is_staged ? staged : in_memory, member, warps, slabs, row, sums);
      });
      if (lane % 4 != 0) continue;
#pragma unroll
      for (int i = 0; i < 4; ++i) results[i / 2 * 8 * 4 + i % 2 * second_sum] = sums[i % 2][i / 2 * 2];
    }
  }
}

// From one row's members, as the GEMV's epilogue has it.
SLUICE_DEVICE float shared_result(const SharedExpert& shared, const float4* members, const float* gate) {
  const float4 first = members[0];
  float sum = first.x + first.y + first.z + first.w;
  if (shared.warps == 4) {
    const float4 last = members[kTileRows];
    sum = sum + last.x + last.y + last.z + last.w;
  }
  return fmaf(shared.token_gates != nullptr ? sigmoid_share(sum, *gate) : sum, shared.scale, 0);
}

// Known is the slab type of the experts and of the shared one, or AnySlab if theirs differ.
template <bool kShares, class Known>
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
    multiply_routes<kShares, Known>(args, first_tile, tiles, memory);
  } else {
    find_weights(args.mixing, kShares ? args.shared.token_gates : nullptr, weights);
  }
  const int used = mix.assignments.used;
  const float scale = part.scale * epilogue.scale;
  const int token = threadIdx.x / (tiles * kTileRows);
  const int column = first_tile * kTileRows + threadIdx.x % (tiles * kTileRows);
  __syncthreads();

  if (token >= mix.assignments.tokens || column >= mix.width) return;
  const auto* results = reinterpret_cast<const float4*>(memory + args.sharing.sums_offset) +
                        threadIdx.x / kTileRows * (args.sharing.item_sums / 4) + threadIdx.x % kTileRows;
  float sum = 0;
#pragma unroll 4
  for (int rank = 0; rank < used; ++rank) {
    const float4 members = results[rank * kTileRows];
    sum += weights[token * used + rank] * fmaf(members.x + members.y + members.z + members.w, scale, 0);
  }
  float* out = mix.out + token * mix.width + column;
  if (mix.accumulate) {
    add_in_memory(out, sum);
  } else {
    *out = 0 + sum;
  }
  if constexpr (kShares) {
    const float* gate = weights + mix.assignments.count() + token;
    add_in_memory(out, shared_result(args.shared, results + used * kTileRows, gate));
  }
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
  const Sharing sharing = share_memory(gpu, down, assignments, {});
  return 2 * assignments.used <= kMostWarps && sharing.bytes <= gpu.shared_bytes &&
         assignments.tokens * sharing.tiles_per_block * kTileRows <= kFewestThreads;
}

bool can_mix_shared(const Gpu& gpu, const Matrix& down, const Assignments& assignments, const ProductArgs& product) {
  const Epilogue& epilogue = product.epilogue;
  if (product.matrix.part_count != 1 || product.matrix.offloaded >= 0 || epilogue.bias != nullptr ||
      epilogue.token_scales != nullptr)
    return false;
  const SharedExpert shared = shared_expert(gpu, product);
  // There is room for one codebook.
  return (shared.part.geometry.codebook_bytes == 0 || shared.part.format == down.parts.front().format) &&
         2 * assignments.used + shared.warps <= kMostWarps &&
         share_memory(gpu, down, assignments, shared).staged_offset != 0;
}

void mixing_gemv(const Queue& queue, const MixingArgs& args, const ProductArgs& shared_product) {
  const SharedExpert shared = shared_expert(queue.gpu, shared_product);
  const Sharing sharing = share_memory(queue.gpu, args.down.matrix, args.mix.assignments, shared);
  const Format format = args.down.matrix.parts.front().format;
  auto* kernel = mixing_kernel<true, AnySlab>;
  if (shared.warps == 0 || shared.part.format == format) {
    with_slab_type(format, [&]<class Slab>(std::type_identity<Slab>) {
      kernel = shared.warps > 0 ? mixing_kernel<true, Slab> : mixing_kernel<false, Slab>;
    });
  }
  launch(queue, kernel,
         {.blocks = dim3(ceil_div(args.down.matrix.parts.front().tile_count, sharing.tiles_per_block)),
          .threads = std::max(32 * (2 * args.mix.assignments.used + shared.warps), kFewestThreads) + 32,
          .shared_bytes = std::max(sharing.bytes, queue.gpu.exclusive_shared_bytes())},
         {sharing, args, shared});
}

}  // namespace sluice::cuda
