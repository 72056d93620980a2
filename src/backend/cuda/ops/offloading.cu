#include <cuda/atomic>

#include "backend/cuda/ops/gemv.cuh"
#include "backend/cuda/ops/offloading.h"
#include "base/arithmetic.h"

namespace sluice::cuda {
namespace {

constexpr int kThreads = 512;
constexpr int kJoinThreads = 128;
// Each is a search by one warp, and the step waits for it.
constexpr int kMostMoves = 8;
constexpr int kNowhere = INT32_MIN;
constexpr float kNever = 1e6F;  // seconds

// Takes in the last step's time on the bus.
SLUICE_DEVICE WorkCosts costs_of(const Split& split) {
  const float cpu = __ldcv(split.exchange.cpu_seconds + split.subject);
  if (split.clock == nullptr) return {kNever, cpu};
  const BusClock clock = *split.clock;
  const float known = (clock.seconds > 0 ? clock.seconds : cpu) * kHope;
  const bool timed = clock.amount > 0 && clock.end > clock.start;
  return {timed ? updated_cost(known, 1e-9F * static_cast<float>(clock.end - clock.start) / clock.amount) : known, cpu};
}

SLUICE_DEVICE void wind_clock(const Split& split, const WorkCosts& costs, float amount) {
  if (split.clock != nullptr) *split.clock = {0, 0, amount, costs.bus};
}

// By one thread, once it has seen all that goes with the question.
SLUICE_DEVICE void ask(HostQuestion& question, int subject, int tokens, float share, int wanted) {
  question.subject = subject;
  question.tokens = tokens;
  question.share = share;
  question.wanted = wanted;
  ::cuda::atomic_ref<uint32_t, ::cuda::thread_scope_system>(question.pending).store(1, ::cuda::memory_order_release);
}

// An expert in this step.
struct Entry {
  int tokens;
  int place;  // as in a Transfer, or kNowhere
  int home;
  float demand;
};

struct Step {
  const PlaceArgs& args;
  Entry* entries;
  int16_t* missing;  // from the most in demand

  // By one warp: the resident expert that is least in demand of those that can leave, or -1.
  SLUICE_DEVICE int victim() const {
    uint32_t least = UINT32_MAX;
    unsigned expert = UINT32_MAX;
    for (int other = lane_index(); other < args.cache.experts; other += 32) {
      const Entry entry = entries[other];
      if (entry.place < 0 || entry.home < 0 || entry.tokens > 0 || ordered(entry.demand) >= least) continue;
      least = ordered(entry.demand);
      expert = other;
    }
    return static_cast<int>(
        __reduce_min_sync(kAllLanes, least == __reduce_min_sync(kAllLanes, least) ? expert : UINT32_MAX));
  }

  // By one warp. Returns the slot.
  SLUICE_DEVICE int replace(int leaving, int arriving) const {
    const int slot = entries[leaving].place;
    __syncwarp();
    if (lane_index() == 0) {
      entries[leaving].place = kNowhere;
      args.cache.slots[leaving] = -1;
      args.cache.slots[arriving] = slot;
      atomicAdd(reinterpret_cast<unsigned long long*>(&args.tally->moves), 1);
    }
    __syncwarp();
    return slot;
  }

  // By one warp. Returns how many of the missing experts cross the bus in this step, and sets one that is `wanted`.
  SLUICE_DEVICE int decide(const WorkCosts& costs, int count, int& wanted) const {
    int leaving = args.adapts && count > 0 ? victim() : -1;
    const bool must_move = leaving >= 0 && is_worth_a_move(entries[missing[0]].demand, entries[leaving].demand);
    if (!args.split.reads_host) {
      if (must_move) args.transfers->list[0] = {0, replace(leaving, wanted = missing[0])};
      args.transfers->count = must_move ? 1 : 0;
      return 0;
    }
    int crossing = count;
    if (args.split.exchange.question != nullptr)
      crossing =
          max(experts_for_bus(costs, count, [&](int i) { return entries[missing[i]].tokens; }), must_move ? 1 : 0);
    int moved = 0;
    while (moved < min(crossing, kMostMoves) && leaving >= 0 &&
           entries[missing[moved]].demand > entries[leaving].demand) {
      const int slot = replace(leaving, missing[moved]);
      entries[missing[moved]].place = slot;
      __syncwarp();
      if (++moved < crossing) leaving = victim();
    }
    for (int i = lane_index(); i < crossing; i += 32) {
      Entry& entry = entries[missing[i]];
      if (i >= moved) entry.place = ~(i - moved);
      args.transfers->list[i] = {entry.home, entry.place};
    }
    args.transfers->count = crossing;
    return crossing;
  }
};

__global__ void __launch_bounds__(kThreads) place_kernel(const __grid_constant__ PlaceArgs args) {
  extern __shared__ Entry entries[];  // then the missing experts in no order, and in order
  __shared__ int missing_count, crossing, wanted, visits, misses, by_cpu;
  const ExpertCache& cache = args.cache;
  const Assignments& routes = args.routes;
  auto* unordered = reinterpret_cast<int16_t*>(entries + cache.experts);
  const Step step{args, entries, unordered + cache.experts};
  const bool learns = args.tally != nullptr;
  const auto for_experts = [&](auto visit) {
    for (int expert = threadIdx.x; expert < cache.experts; expert += kThreads) visit(expert, entries[expert]);
  };
  const auto is_real = [&](int visit) { return args.rows.count == 0 || args.rows[visit / routes.used].count > 0; };

  let_next_kernel_start();
  // Only this kernel writes the cache, in earlier steps.
  for_experts([&](int expert, Entry& entry) {
    const int slot = __ldcg(cache.slots + expert);
    entry = {routes.routes == nullptr ? 1 : 0, slot < 0 ? kNowhere : slot, cache.homes[expert],
             learns ? kDemandMemory * __ldcg(cache.demand + expert) : 0};
  });
  const WorkCosts costs =
      args.split.exchange.question != nullptr && warp_index() == 0 ? costs_of(args.split) : WorkCosts{};
  if (threadIdx.x == 0) missing_count = visits = misses = by_cpu = 0;
  __syncthreads();
  wait_for_previous_kernel();

  for (int visit = threadIdx.x; visit < routes.count(); visit += kThreads) {
    if (is_real(visit)) atomicAdd(&entries[routes.expert(visit)].tokens, 1);
  }
  __syncthreads();
  for_experts([&](int expert, Entry& entry) {
    if (learns) cache.demand[expert] = entry.demand += static_cast<float>(entry.tokens);
    if (entry.tokens == 0) return;
    atomicAdd(&visits, entry.tokens);
    if (entry.place != kNowhere) return;
    atomicAdd(&misses, entry.tokens);
    unordered[atomicAdd(&missing_count, 1)] = static_cast<int16_t>(expert);
  });
  __syncthreads();
  for (int i = threadIdx.x; i < missing_count; i += kThreads) {
    const int own = unordered[i];
    int rank = 0;
    for (int j = 0; j < missing_count; ++j) {
      const float lead = entries[unordered[j]].demand - entries[own].demand;
      rank += lead > 0 || (lead == 0 && unordered[j] < own) ? 1 : 0;
    }
    step.missing[rank] = static_cast<int16_t>(own);
  }
  __syncthreads();
  if (warp_index() == 0) {
    int handed = -1;
    crossing = step.decide(costs, missing_count, handed);
    wanted = handed;
    if (lane_index() == 0) wind_clock(args.split, costs, static_cast<float>(crossing));
  }
  __syncthreads();

  if (crossing < missing_count) {
    for (int visit = threadIdx.x; visit < routes.count(); visit += kThreads) {
      const bool for_cpu = is_real(visit) && entries[routes.expert(visit)].place == kNowhere;
      args.split.exchange.experts[visit] = for_cpu ? routes.expert(visit) : -1;
      if (for_cpu) atomicAdd(&by_cpu, 1);
    }
    __syncthreads();
    if (threadIdx.x == kThreads - 1) ask(*args.split.exchange.question, args.split.subject, routes.tokens, 0, wanted);
  }
  for_experts([&](int expert, const Entry& entry) {
    for (int index = 0; index < args.part_count; ++index) {
      const PlaceArgs::Part& part = args.parts[index];
      part.table[expert] = entry.place == kNowhere ? nullptr
                           : entry.place < 0       ? part.transit + ~entry.place * part.expert_bytes
                                                   : part.slots + entry.place * part.expert_bytes;
    }
  });
  if (!learns || threadIdx.x != 0) return;
  const auto add = [](uint64_t& total, int count) { atomicAdd(reinterpret_cast<unsigned long long*>(&total), count); };
  add(args.tally->visits, visits);
  add(args.tally->hits, visits - misses);
  add(args.tally->by_cpu, by_cpu);
}

__global__ void share_kernel(const __grid_constant__ ShareArgs args) {
  let_next_kernel_start();
  const WorkCosts costs = costs_of(args.split);
  const float share = args.split.clock != nullptr ? share_for_bus(costs, args.tokens) : 0;
  wind_clock(args.split, costs, share);
  wait_for_previous_kernel();
  *args.share = share;
  if (share < 1) ask(*args.split.exchange.question, args.split.subject, args.tokens, share, -1);
}

// A warp a tile and eight tokens, or as many as a block of the operand has.
__global__ void join_kernel(const __grid_constant__ JoinArgs args) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const ProductArgs& product = args.product;
  const int tiles = product.matrix.tile_count();
  const int tile_in_matrix = blockIdx.x * (kJoinThreads / 32) + warp_index();
  if (tile_in_matrix >= tiles) return;
  int part = 0;
  int tile = tile_in_matrix;
  for (; tile >= product.matrix.parts[part].tile_count; ++part) tile -= product.matrix.parts[part].tile_count;
  TokenBlock tokens(product, 0, true);
  tokens.begin = 8 * blockIdx.y;
  tokens.end = min(tokens.begin + 8, product.tokens);

  const bool here = tile < tiles_in_share(product.matrix.parts[part].tile_count, *args.share);
  Sums sums[1];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int64_t token = tokens.begin + lane_index() % 4 * 2 + i % 2;
    const int64_t at = (token * tiles + tile_in_matrix) * kTileRows + lane_index() / 4 + i / 2 * 8;
    sums[0][i] = token < tokens.end ? __ldcv((here ? args.of_device : args.of_cpu) + at) : 0;
  }
  const Destination destination{product, part, tile, tokens};
  unscale_tokens(destination, sums);
  deliver(destination, sums);
}

__global__ void count_kernel(const __grid_constant__ CountArgs args) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  for (int index = threadIdx.x; index < args.assignments.count(); index += kThreads) {
    if (args.rows[index / args.assignments.used].count > 0) atomicAdd(args.counts + args.assignments.expert(index), 1);
  }
}

}  // namespace

void place_experts(const Queue& queue, const PlaceArgs& args) {
  const int bytes = args.cache.experts * static_cast<int>(sizeof(Entry) + 2 * sizeof(int16_t));
  launch(queue, place_kernel, {.blocks = dim3(1), .threads = kThreads, .shared_bytes = bytes}, args);
}

void share_matrix(const Queue& queue, const ShareArgs& args) {
  launch(queue, share_kernel, {.blocks = dim3(1), .threads = 1}, args);
}

void join_shares(const Queue& queue, const JoinArgs& args) {
  const dim3 blocks(ceil_div(args.product.matrix.tile_count(), kJoinThreads / 32), ceil_div(args.product.tokens, 8));
  launch(queue, join_kernel, {.blocks = blocks, .threads = kJoinThreads}, args);
}

void count_assignments(const Queue& queue, const CountArgs& args) {
  launch(queue, count_kernel, {.blocks = dim3(1), .threads = kThreads}, args);
}

}  // namespace sluice::cuda
