// The GEMM on Hopper. One block a multiprocessor works through a list of jobs, each up to 256 rows by one block of
// tokens. Four warpgroups multiply 64 rows each with wgmma, as wide as the job has tokens: 32, 64 or 128. Three more
// warps run ahead of them, across the ends of jobs: one lists the jobs, one streams the weights and one the
// activations. Every sum runs through its columns in order, so the shape of a job changes no bit.

#include <algorithm>
#include <span>

#include "backend/cuda/device/wgmma.cuh"
#include "backend/cuda/ops/gemm.h"
#include "backend/cuda/ops/gemm_epilogue.cuh"
#include "backend/cuda/ops/gemm_hopper.cuh"
#include "backend/cuda/weights/slab.cuh"
#include "base/arithmetic.h"

namespace sluice::cuda {
namespace {

using namespace hopper_parts;

// One warp, with a tile of each job.
class Multiplier {
 public:
  SLUICE_DEVICE explicit Multiplier(const HopperArgs& args) : args_(args) {}

  SLUICE_DEVICE void run(const Job& job) {
    const Part& part = args_.product.matrix.parts[job.part];
    if (part.geometry.codebook_bytes != 0 && job.part != codebook_part_) {
      sync_warpgroups(args_.warpgroups);
      if (threadIdx.x < 128) stage_codebook<128>(part);
      sync_warpgroups(args_.warpgroups);
      codebook_part_ = job.part;
    }
    if (static_cast<int>(kept_uniform(threadIdx.x / 128 * kWarpgroupTiles)) >= job.tiles) return keep_step(job, part);
    const int width = kept_uniform(width_for(job.tokens.end - job.tokens.begin));
    if (width == 32) return run<32>(job, part);
    if (width == 64) return run<64>(job, part);
    run<128>(job, part);
  }

 private:
  template <int kTokens>
  SLUICE_DEVICE void run(const Job& job, const Part& part) {
    Sums sums[kTokens / 8] = {};
    with_slab_type(static_cast<Format>(kept_uniform(static_cast<uint32_t>(part.format))),
                   [&]<class Slab>(std::type_identity<Slab>) {
                     if constexpr (kTokens == 32) {
                       multiply_narrow<Slab>(sums);
                     } else {
                       multiply<Slab>(sums);
                     }
                   });
    write_sums({args_.product, job.part, job.first_tile + warp_index(), job.tokens}, sums);
  }

  // Of this lane's share of the first slab in a stage.
  template <class Slab>
  SLUICE_DEVICE SlabPlace own_place() const {
    const SlabPlace first = Slab::place(0, lane_index());
    const auto in_stage = [&](uint32_t offset) { return kept(threadIdx.x / 32 * args_.tile_bytes + offset); };
    return {in_stage(first.codes), in_stage(first.high_bits), in_stage(first.scales), in_stage(first.header)};
  }

  // With 32 tokens the instructions are the limit, so this loop has few besides those that decode.
  template <class Slab>
  SLUICE_DEVICE void multiply_narrow(Sums (&sums)[4]) {
    constexpr int kStageSlabs = stage_slabs(Slab::kGeometry);
    const SlabPlace place = own_place<Slab>();
#pragma unroll 1
    for (int left = args_.product.matrix.slabs; left > 0; left -= kStageSlabs) {
      weights_.wait_until_filled();
      activations_.wait_until_filled();
      const uint32_t stage = weights_.stage();
      const uint32_t end = stage + min(left, kStageSlabs) * Slab::kGeometry.slab_bytes;
      uint64_t b = wgmma::describe(shared_pointer(activations_.stage()));
      uint32_t at = stage;
#pragma unroll 1
      do {
        const Slab slab =
            Slab::read(shared_pointer(at), {place.codes, place.high_bits, place.scales, place.header + stage - at});
        Fragment a[kSteps];
#pragma unroll
        for (int step = 0; step < kSteps; ++step) a[step] = slab.fragment(step);
        wgmma::pin(a);
        wgmma::pin(sums);
        start(sums, a, b);
        wgmma::wait();
        wgmma::pin(sums);
        b += kNarrowSlabBytes / 16;
        at += Slab::kGeometry.slab_bytes;
      } while (at != end);
      release(weights_.pass());
      release(activations_.pass());
    }
  }

  // Each half of a slab is decoded while the tensor cores work on the half before. No product is pending from one turn
  // of the loop to the next, or the compiler would keep its registers from all other code.
  template <class Slab, int kGroups>
  SLUICE_DEVICE void multiply(Sums (&sums)[kGroups]) {
    constexpr uint32_t kSlabBytes = Slab::kGeometry.slab_bytes;
    const SlabPlace place = own_place<Slab>();
    uint32_t skipped = 0;  // bytes of each tile's stage
    const auto read = [&] {
      return Slab::read(shared_pointer(weights_.stage() + skipped),
                        {place.codes, place.high_bits, place.scales, place.header - skipped});
    };
    weights_.wait_until_filled();
    Slab slab = read();
    const auto decode = [&](Fragment(&a)[2], int step) {
      // F16 weights must be loaded right into the product's registers, and so not ahead.
      if constexpr (std::is_same_v<Slab, HalfSlab>) slab = read();
      a[0] = slab.fragment(step);
      a[1] = slab.fragment(step + 1);
      wgmma::pin(a);
    };
    Fragment left[2], right[2];
    decode(left, 0);
    activations_.wait_until_filled();
#pragma unroll 1
    for (int to_read = args_.product.matrix.slabs - 1; to_read >= 0; --to_read) {
      const uint64_t b = wgmma::describe(shared_pointer(activations_.stage()));
      Gates& held = activations_.pass();
      wgmma::pin(sums);
      start(sums, left, b);
      decode(right, 2);
      start(sums, right, b + 4);
      if (to_read > 0) skipped += kSlabBytes;
      if (skipped == stage_slabs(Slab::kGeometry) * kSlabBytes) {
        skipped = 0;
        release(weights_.pass());
        weights_.wait_until_filled();
      }
      slab = read();
      wgmma::wait<1>();
      decode(left, 0);
      // As a branch, this also keeps the compiler from moving the next wait before the decoding.
      if (to_read > 0) activations_.wait_until_filled();
      wgmma::wait();
      wgmma::pin(sums);
      release(held);
    }
    release(weights_.pass());
  }

  template <int kGroups, int kCount>
  SLUICE_DEVICE static void start(Sums (&sums)[kGroups], const Fragment (&a)[kCount], uint64_t b) {
    wgmma::begin();
#pragma unroll
    for (int step = 0; step < kCount; ++step) wgmma::multiply<half, 8 * kGroups, false>(sums, a[step], b + 2 * step);
    wgmma::commit();
  }

  // For a job that has no rows for this warpgroup.
  SLUICE_DEVICE void keep_step(const Job& job, const Part& part) {
    const int within_stage = stage_slabs(part.geometry) - 1;
    const int within_activations = kept_uniform(activation_slabs(job.tokens.end - job.tokens.begin, part.geometry) - 1);
#pragma unroll 1
    for (int slab = 0; slab < args_.product.matrix.slabs; ++slab) {
      if ((slab & within_stage) == 0) {
        weights_.wait_until_filled();
        release(weights_.pass());
      }
      if ((slab & within_activations) == 0) {
        activations_.wait_until_filled();
        release(activations_.pass());
      }
    }
  }

  SLUICE_DEVICE static void sync_warpgroups(int count) {
    asm volatile("bar.sync 2, %0;" ::"r"(128 * count) : "memory");
  }

  const HopperArgs& args_;
  Turn weights_{args_.weights, control().weights};
  Turn activations_{args_.activations, control().activations};
  int codebook_part_ = -1;
};

__global__ void __launch_bounds__(kThreads, 1) hopper_kernel(const __grid_constant__ HopperArgs args) {
  if constexpr (wgmma::kCompiled) {
    let_next_kernel_start();
    const int warp = warp_index();
    const int multipliers = args.warpgroups * kWarpgroupTiles;
    if (lane_index() == 0) {
      const auto open = [](Gates& gates, int readers) {
        gates.filled.init(1);
        gates.emptied.init(32 * readers);
      };
      if (warp < kMostStages) {
        open(control().weights[warp], multipliers);
        open(control().activations[warp], multipliers);
      } else {
        static_assert(kMostStages + kJobStages == kThreads / 32);
        open(control().jobs[warp - kMostStages], multipliers + 2);
      }
      publish_shared_writes();
    }
    __syncthreads();
    if (args.pairs) control().pair.meet();

    // Five warpgroups start with 96 registers a thread.
    if (const int helper = warp - kWarpgroups * kWarpgroupTiles; helper >= 0) {
      wgmma::shrink_registers<32>();
      if (helper == 0 && lane_index() == 0) list_jobs(args);
      if (helper == 1) stream_weights(args);
      if (helper == 2) stream_activations(args);
    } else {
      wgmma::grow_registers<112>();
      Multiplier multiplier(args);
      if (warp >= multipliers) return;
      for (Jobs jobs; jobs.wait(); jobs.finish()) multiplier.run(jobs.current());
    }
  }
}

// Cuts the parts into the fewest jobs, and then into as many more as the last wave has room for. The number of experts'
// blocks is only a bound, so they are cut further only if even that leaves multiprocessors idle.
void cut_into_jobs(HopperArgs& args, int token_blocks, int multiprocessors) {
  const Matrix& matrix = args.product.matrix;
  const auto units = [&](int part) { return ceil_div(matrix.parts[part].tile_count, kWarpgroupTiles); };
  int fewest = 0;
  int all_units = 0;
  for (int part = 0; part < matrix.part_count; ++part) {
    fewest += ceil_div(units(part), kWarpgroups);
    all_units += units(part);
  }
  const int waves = ceil_div(fewest * token_blocks, multiprocessors);
  const bool is_exact = args.product.blocks.experts == nullptr;
  const int spare = is_exact || waves == 1 ? waves * multiprocessors / token_blocks - fewest : 0;
  for (int part = 0; part < matrix.part_count; ++part) {
    const int blocks = std::min(ceil_div(units(part), kWarpgroups) + spare * units(part) / all_units, units(part));
    args.row_blocks[part] = blocks;
    args.all_row_blocks += blocks;
    args.warpgroups = std::max(args.warpgroups, ceil_div(units(part), blocks));
  }
}

// Both rings reach about equally far ahead.
void plan_rings(HopperArgs& args, int bytes) {
  const Matrix& matrix = args.product.matrix;
  const int tiles = args.warpgroups * kWarpgroupTiles;
  static_assert(kSpanSlabs * kNarrowSlabBytes == kGemmBlockRows * kSlabRowBytes);
  const int activation_bytes = (width_for(args.product.tokens) == 64 ? 64 : kGemmBlockRows) * kSlabRowBytes;
  int slabs = kSpanSlabs;
  for (const Part& part : std::span(matrix.parts.data(), matrix.part_count)) {
    args.tile_bytes = std::max(args.tile_bytes, part.geometry.bytes(stage_slabs(part.geometry)));
    slabs = std::min(slabs, stage_slabs(part.geometry));
  }
  const int weight_bytes = tiles * args.tile_bytes;
  // A warp waits for the next stage of activations before it gives one up, so with a single one it would wait forever.
  const int most = std::min((bytes - 2 * activation_bytes) / weight_bytes, kMostStages);
  const int weight_stages = std::min(std::max(ceil_div(bytes, weight_bytes + slabs * activation_bytes), 2), most);
  const int activation_stages = std::min((bytes - weight_stages * weight_bytes) / activation_bytes, kMostStages);
  args.activations = {0, activation_stages, activation_bytes};
  args.weights = {activation_stages * activation_bytes, weight_stages, weight_bytes};
}

}  // namespace

void hopper_gemm(const Queue& queue, const ProductArgs& product) {
  const int token_blocks = ceil_div(product.tokens, kGemmBlockRows);
  HopperArgs args{.product = product, .reads_weights_once = token_blocks == 1 || product.blocks.experts != nullptr};
  // Neighbouring jobs of a band differ in their tokens alone.
  args.pairs = product.blocks.experts == nullptr && token_blocks % 2 == 0 && queue.gpu.multiprocessors % 2 == 0;
  cut_into_jobs(args, token_blocks, queue.gpu.multiprocessors);
  // The rest is for Control. Taking it all keeps two blocks from landing on one multiprocessor.
  const int shared_bytes = queue.gpu.shared_bytes - 1024;
  static_assert(sizeof(Control) <= 1024);
  plan_rings(args, shared_bytes - product.matrix.codebook_bytes());
  launch(queue, hopper_kernel,
         {.blocks = dim3(std::min(args.all_row_blocks * token_blocks, queue.gpu.multiprocessors)),
          .threads = kThreads,
          .shared_bytes = shared_bytes,
          .pairs = args.pairs},
         args);
}

}  // namespace sluice::cuda
