#pragma once

// The GEMV: the product for decoding, which is bound by memory.
// One block a multiprocessor streams its share of the tiles through a ring in shared memory. A warp of its own fills
// the ring with weights, and starts while the previous kernel still runs; another adds the activations once that kernel
// is done. Sixteen warps multiply, in teams of `splits` to a tile (split-K): slab s goes to member s % splits, and the
// members' sums are added in order.
// Whatever follows the wait for the previous kernel delays the whole step, so the multiplying warps do not wait for it:
// they get as far as the ring, which holds them until their data is there.

#include "backend/cuda/ops/gemv_feed.cuh"
#include "backend/cuda/ops/held_row.cuh"
#include "backend/cuda/weights/slab.cuh"
#include "base/arithmetic.h"

namespace sluice::cuda {

static_assert(kGemvMostStages <= Ring::kMaxStages && kHeldRowThreads == kGemvWarps * 32);

// For a few tokens, registers are left for the attention kernels, so that the next product can start beside them.
constexpr int register_limit(int groups) { return groups == 1 ? 64 : 96; }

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
template <int kGroups, class Known, bool kDense, bool kHasSum = false>
__global__ void __maxnreg__(register_limit(kGroups)) gemv_kernel(const __grid_constant__ GemvArgs args) {
  extern __shared__ __align__(128) std::byte memory[];  // the exchange, the ring, a normalised row, a codebook
  __shared__ Ring::Gates gates[Ring::kMaxStages];
  __shared__ Brake brake;
  __shared__ Pair pair;
  const ProductArgs& product = args.product;
  // A later kernel may count on the experts being settled.
  const bool awaits_experts = !kDense && product.blocks.experts != nullptr && !product.blocks.settled;
  if (!awaits_experts) let_next_kernel_start();
  const bool normalizes = kGroups == 1 && args.source.rows != nullptr;
  const int warp = warp_index();
  HeldRow<kHasSum> row(args.source);
  if (normalizes && warp < kGemvWarps) row.load_weights();
  const Share<kDense, (kGroups > 1)> share(args);
  const Part& part = product.matrix.parts[share.part()];
  const Staging& staging = args.staging[share.part()];
  const auto make_ring = [&] { return Ring(gates, memory + kGemvExchangeBytes, staging.stages, staging.stage_bytes); };
  if (threadIdx.x == kGemvThreads - 1) brake.apply();
  make_ring().init(!args.bulk_copy ? 2 * 32 : normalizes ? 1 : 2, kGemvWarps);
  if (kGroups > 1 && args.pairs) pair.meet();
  if (warp >= kGemvWarps) {
    Feeder feeder(args, share, make_ring(), brake);
    if (!args.bulk_copy) return feeder.stream_by_lanes(warp - kGemvWarps);
    if (warp == kGemvWarps) return feeder.stream_weights_in_bulk();
    if (!normalizes) feeder.stream_activations_in_bulk(pair);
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
    row_scale = row.write(token, blockIdx.x == 0, product.matrix.slabs * kSlabColumns,
                          [&](int column) { return normalized + 2 * column; });
    if (threadIdx.x == 0) brake.release();
  }
  Ring ring = make_ring();
  if (normalizes) sync_first<kHeldRowThreads>();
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

// These have files of their own, since instances are slow to compile.
GemvKernel gemv_for_experts(const Matrix& matrix);
GemvKernel gemv_with_sum(const Matrix& matrix);

}  // namespace sluice::cuda
