#pragma once

// The GEMV: the product for decoding, which is bound by memory.
// One block a multiprocessor streams its share of the tiles through a ring in shared memory. A warp of its own fills
// the ring with weights, and starts while the previous kernel still runs; another adds the activations once that kernel
// is done. Sixteen warps multiply, in teams of `splits` to a tile (split-K): slab s goes to member s % splits, and the
// members' sums are added in order.
// Whatever follows the wait for the previous kernel delays the whole step, so the multiplying warps do not wait for it:
// they get as far as the ring, which holds them until their data is there.

#include "backend/cuda/device/ring.cuh"
#include "backend/cuda/ops/epilogue.cuh"
#include "backend/cuda/ops/gemv_plan.h"
#include "backend/cuda/ops/held_row.cuh"
#include "backend/cuda/ops/route.cuh"
#include "backend/cuda/weights/slab.cuh"
#include "base/arithmetic.h"

namespace sluice::cuda {

constexpr int kWeightWarp = kGemvWarps;
static_assert(kGemvMostStages <= Ring::kMaxStages && HeldRow::kThreads == kGemvWarps * 32);

// For a few tokens, registers are left for the attention kernels, so that the next product can start beside them.
constexpr int register_limit(int groups) { return groups == 1 ? 64 : 96; }

// The tiles that a block's teams multiply at once, and by which tokens.
struct Pass {
  TokenBlock tokens;
  int token_block;
  int first_tile;
  int tiles;
};

// A block's tiles, which are all of one part. A batch fills more or fewer of its experts' blocks of tokens, so those
// are laid end to end and shared out evenly here, where their number is known.
template <bool kDense>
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
#pragma unroll 1
    do {
      const int tiles = args_.tiles_per_pass - (full_passes-- > 0 ? 0 : 1);
      visit(Pass{tokens, token_block, tile, min(tiles, end - tile)});
      tile += tiles;
    } while (tile < end);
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

// Streams the weights, or else the activations, by one warp.
template <bool kDense>
SLUICE_DEVICE void fill_ring(const GemvArgs& args, const Share<kDense>& share, Ring ring, Brake& brake, bool weights) {
  const Matrix& matrix = args.product.matrix;
  const Part& part = matrix.parts[share.part()];
  const Staging staging = args.staging[share.part()];
  const TileGeometry geometry = weights ? part.geometry : TileGeometry{.slab_bytes = args.product.in.slab_bytes()};
  const int offset = weights ? 0 : staging.activations_offset;
  const int stride = geometry.bytes(matrix.slabs);
  const int lane = lane_index();
  bool is_braked = kDense && args.source.rows != nullptr;
  const bool routes = !kDense && args.routing.logits != nullptr;
  int expert = routes ? find_expert(args) : 0;
  share.for_each_pass([&](const Pass& pass) {
    if (!routes) expert = pass.tokens.expert;
    const int pieces = weights ? pass.tiles : 1;
    const std::byte* from = !weights                                 ? args.product.in.block(pass.token_block)
                            : kDense && part.expert_tiles == nullptr ? part.tiles + int64_t{stride} * pass.first_tile
                                                                     : matrix.tile(part, pass.first_tile, expert);
    if (!weights) wait_for_previous_kernel();
#pragma unroll 1
    for (int left = stride; left > 0;) {
      const int bytes = min(left, geometry.bytes(staging.slabs));
      ring.fill([&](std::byte* stage, Barrier& filled) {
        if (args.bulk_copy) {
          if (lane == 0) filled.arrive_expecting(pieces * bytes);
          __syncwarp();
          if (lane < pieces)
            filled.copy_bulk(stage + offset + lane * staging.tile_bytes, from + lane * stride, bytes, weights);
          return;
        }
#pragma unroll 1
        for (int piece = 0; piece < pieces; ++piece) {
          std::byte* to = stage + offset + piece * staging.tile_bytes;
          const std::byte* source = from + piece * stride;
#pragma unroll 4
          for (int at = lane * 16; at < bytes; at += 512) copy_async(to + at, source + at);
        }
        filled.arrive_after_copies();
      });
      if (is_braked) is_braked = brake.pause(pieces * bytes / Brake::kBytesPerClock);
      from += bytes;
      left -= bytes;
    }
  });
  if (routes && lane == 0) hand_on(args, expert);
  if (!weights) wait_for_previous_kernel();  // in a block with nothing to do as well
  // A warp must not exit with copies pending.
  commit_copies();
  wait_for_copies<0>();
}

// One of the warps that multiply. All that stays the same from pass to pass is worked out once, before its data is
// there.
template <int kGroups, class Known>
class Member {
 public:
  // `normalized` is the shared address of all the activations, or 0 if each stage has its own.
  SLUICE_DEVICE Member(const GemvArgs& args, const Part& part, const Staging& staging, int warp, uint32_t normalized)
      : args_(args),
        part_(part),
        team_(warp >> args.split_shift),
        index_(warp & (members() - 1)),
        resident_(normalized != 0),
        // A team has at least a span's slabs, so each of a member's slabs is the same distance from the last.
        weight_stride_(kept_uniform(part.geometry.bytes(members()))),
        activation_stride_(kept_uniform(args.product.in.slab_bytes() << args.split_shift)),
        turns_(kept_uniform((args.product.matrix.slabs - index_ + members() - 1) >> args.split_shift)),
        turns_per_stage_(kept_uniform(staging.slabs >> args.split_shift)),
        stages_(kept_uniform(staging.stages_per_pass)) {
    const int lane = lane_index();
    const Operand& in = args.product.in;
    const uint32_t own_row = index_ * in.slab_bytes() + swizzled(lane % 8 & (in.block_rows() - 1), lane / 8);
    row_ = kept(own_row + (resident_ ? normalized : staging.activations_offset));
    SlabPlace own{};
    with_slab_of<Known>(part, [&]<class Slab>(std::type_identity<Slab>) { own = Slab::place(index_, lane); });
    const auto in_stage = [&](uint32_t offset) { return kept(team_ * staging.tile_bytes + offset); };
    place_ = {in_stage(own.codes), in_stage(own.high_bits), in_stage(own.scales), in_stage(own.header)};
  }

  // Calls finish(tile, group, sums) for the sums that fall to this warp, once its team has added them up.
  SLUICE_DEVICE void run_pass(const Pass& pass, Ring& ring, float4* exchange, auto finish) const {
    const bool has_tile = team_ < pass.tiles;
    Sums sums[kGroups] = {};
    with_slab_of<Known>(part_, [&]<class Slab>(std::type_identity<Slab>) { multiply<Slab>(ring, has_tile, sums); });
    if (!has_tile) return;

    // The members take turns to finish a group, and teams start with different ones, which spreads that work over the
    // schedulers. A team has at least four.
    const int first = (index_ - team_) & (members() - 1);
    const auto is_own = [&](int group) { return (group & (members() - 1)) == first; };
    Sums totals[ceil_div(kGroups, 4)][1] = {};
#pragma unroll
    for (int group = 0; group < kGroups; ++group)
      add_members(exchange, sums[group], is_own(group), totals[group / 4][0]);
#pragma unroll
    for (int four = 0; four < ceil_div(kGroups, 4); ++four) {
      const int group = 4 * four + first % 4;
      if (is_own(group) && group < kGroups) finish(pass.first_tile + team_, group, totals[four]);
    }
  }

 private:
  SLUICE_DEVICE int members() const { return 1 << args_.split_shift; }

  // Adds this warp's slabs to its sums. A warp without a tile only keeps step with the ring.
  template <class Slab>
  SLUICE_DEVICE void multiply(Ring& ring, bool has_tile, Sums (&sums)[kGroups]) const {
    uint32_t row = row_;
    int turns_left = has_tile ? turns_ : 0;
#pragma unroll 1
    for (int stages_left = stages_; stages_left > 0; --stages_left) {
      const Ring::Lease stage = ring.acquire();
      if (!resident_) row = stage.address + row_;
      uint32_t tile = stage.address;
#pragma unroll 1
      for (int turn = min(turns_left, turns_per_stage_); turn > 0;
           --turn, tile += weight_stride_, row += activation_stride_)
        multiply_slab(Slab::read(shared_pointer(tile), place_), row, sums);
      turns_left -= turns_per_stage_;
      stage.release();
    }
  }

  SLUICE_DEVICE static void multiply_slab(const auto& weights, uint32_t row, Sums (&sums)[kGroups]) {
#pragma unroll
    for (int step = 0; step < kSteps; step += 2) {
      const Fragment a[2] = {weights.fragment(step), weights.fragment(step + 1)};
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        // The swizzle puts a row's second half where bit 6 of the address differs.
        const Fragment b = load_matrices(shared_pointer(row ^ step * 32) + group * 8 * kSlabRowBytes);
        mma(sums[group], a[0], b.pairs[0], b.pairs[1]);
        mma(sums[group], a[1], b.pairs[2], b.pairs[3]);
      }
    }
  }

  // By the whole team. The member that `adds` gets the total.
  SLUICE_DEVICE void add_members(float4* exchange, const Sums& sums, bool adds, Sums& total) const {
    constexpr int kFirstBarrier = 8;
    const auto sync_team = [&] {
      asm volatile("bar.sync %0, %1;" ::"r"(kFirstBarrier + team_), "r"(32 << args_.split_shift) : "memory");
    };
    sync_team();
    exchange[threadIdx.x] = {sums[0], sums[1], sums[2], sums[3]};
    sync_team();
    if (!adds) return;
    const float4* shares = exchange + threadIdx.x - 32 * index_;
    float4 sum = shares[0];
    const auto add = [&](int first, int end) {
#pragma unroll
      for (int member = first; member < end; ++member) {
        const float4 share = shares[32 * member];
        sum = {sum.x + share.x, sum.y + share.y, sum.z + share.z, sum.w + share.w};
      }
    };
    add(1, 4);
    if (members() == 8) add(4, 8);
    total[0] = sum.x;
    total[1] = sum.y;
    total[2] = sum.z;
    total[3] = sum.w;
  }

  const GemvArgs& args_;
  const Part& part_;
  int team_;
  int index_;
  bool resident_;
  uint32_t weight_stride_;
  uint32_t activation_stride_;
  int turns_;
  int turns_per_stage_;
  int stages_;
  uint32_t row_;
  SlabPlace place_;
};

// Writes one group of tokens.
SLUICE_DEVICE void deliver(const Destination& to, Sums (&sums)[1]) {
  const Epilogue& epilogue = to.args.epilogue;
  if (epilogue.token_gates != nullptr) {
#pragma unroll
    for (int own = 0; own < 2; ++own) {
      const float gate = epilogue.token_gates[min(to.tokens.begin + lane_index() % 4 * 2 + own, to.tokens.end - 1)];
      sums[0][own] = sigmoid_share(sums[0][own], gate);
      sums[0][own + 2] = sigmoid_share(sums[0][own + 2], gate);
    }
  }
  if (epilogue.out == nullptr && epilogue.places[to.part_index].out == nullptr) return GatedWriter(to).write(sums);
  LinearWriter(to).write(sums);
}

// Known is the slab type of every part, or AnySlab. With kDense there are no experts, and the tiles follow one another.
template <int kGroups, class Known, bool kDense>
__global__ void __maxnreg__(register_limit(kGroups)) gemv_kernel(const __grid_constant__ GemvArgs args) {
  extern __shared__ __align__(128) std::byte memory[];  // the exchange, the ring, a normalised row, a codebook
  __shared__ Ring::Gates gates[Ring::kMaxStages];
  __shared__ Brake brake;
  const ProductArgs& product = args.product;
  // A later kernel may count on the experts being settled.
  const bool awaits_experts = !kDense && product.blocks.experts != nullptr && !product.blocks.settled;
  if (!awaits_experts) let_next_kernel_start();
  const bool normalizes = kGroups == 1 && args.source.rows != nullptr;
  const int warp = warp_index();
  HeldRow row(args.source);
  if (normalizes && warp < kGemvWarps) row.load_weights();
  const Share<kDense> share(args);
  const Part& part = product.matrix.parts[share.part()];
  const Staging& staging = args.staging[share.part()];
  const auto make_ring = [&] { return Ring(gates, memory + kGemvExchangeBytes, staging.stages, staging.stage_bytes); };
  if (threadIdx.x == kGemvThreads - 1) brake.apply();
  make_ring().init((normalizes ? 1 : 2) * (args.bulk_copy ? 1 : 32), kGemvWarps);
  if (warp >= kGemvWarps) {
    if (warp == kWeightWarp || !normalizes) fill_ring(args, share, make_ring(), brake, warp == kWeightWarp);
    return;
  }

  stage_codebook<kGemvWarps * 32, Known>(part);
  const int token = kDense || !normalizes ? 0 : product.blocks.token_of_block(blockIdx.y);
  if (normalizes) {
    wait_for_previous_kernel();
    row.load(token);
  }
  std::byte* normalized = memory + kGemvExchangeBytes + staging.stages * staging.stage_bytes;
  const Member<kGroups, Known> member(args, part, staging, warp, normalizes ? shared_address(normalized) : 0);
  float row_scale = 1;
  if (normalizes) {
    row_scale = row.write(product.matrix.slabs * kSlabColumns, [&](int column) { return normalized + 2 * column; });
    if (threadIdx.x == 0) brake.release();
  }
  Ring ring = make_ring();
  if (normalizes) sync_first<HeldRow::kThreads>();
  if (awaits_experts && args.routing.logits == nullptr) {
    wait_for_previous_kernel();
    let_next_kernel_start();
  }

  share.for_each_pass([&](const Pass& pass) {
    member.run_pass(pass, ring, reinterpret_cast<float4*>(memory), [&](int tile, int group, Sums(&sums)[1]) {
      Destination destination{product, share.part(), tile, pass.tokens};
      destination.tokens.begin += 8 * group;
      if (normalizes) {
#pragma unroll
        for (float& sum : sums[0]) sum *= row_scale;
      } else {
        unscale_tokens(destination, sums);
      }
      deliver(destination, sums);
    });
  });
}

using GemvKernel = void (*)(GemvArgs);

// A step waits for each instruction on the way to the first slab, and an instance with the code for one format alone
// saves about a microsecond. Returns pick(the slab type of all the parts), or null if they differ.
GemvKernel instance_for_format(const Matrix& matrix, auto pick) {
  GemvKernel kernel = nullptr;
  if (has_one_format(matrix)) with_slab_type(matrix.parts[0].format, [&](auto slab) { kernel = pick(slab); });
  return kernel;
}

// It has a file of its own, since instances are slow to compile.
GemvKernel gemv_for_experts(const Matrix& matrix);

}  // namespace sluice::cuda
