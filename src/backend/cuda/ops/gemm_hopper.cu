// The GEMM on Hopper. One block a multiprocessor works through a list of jobs, each up to 256 rows by one block of
// tokens. Four warpgroups multiply 64 rows each with wgmma, as wide as the job has tokens: 32, 64 or 128. Three more
// warps run ahead of them, across the ends of jobs: one lists the jobs, one streams the weights and one the
// activations. Every sum runs through its columns in order, so the shape of a job changes no bit.

#include <algorithm>
#include <span>

#include "backend/cuda/device/wgmma.cuh"
#include "backend/cuda/ops/gemm.h"
#include "backend/cuda/ops/gemm_epilogue.cuh"
#include "backend/cuda/weights/slab.cuh"
#include "base/arithmetic.h"

namespace sluice::cuda {
namespace {

constexpr int kWarpgroups = 4;
constexpr int kWarpgroupTiles = 4;
constexpr int kThreads = (kWarpgroups + 1) * 128;
constexpr int kJobStages = 4;
constexpr int kMostStages = 16;
// Jobs that run together cover this many blocks of tokens and many of rows, so that both stay in L2.
constexpr int kBand = 8;

// How many slabs of each tile a stage of weights holds: a span, unless there is no header and a span is large.
constexpr int stage_slabs(TileGeometry geometry) {
  if (geometry.header_bytes != 0 || geometry.slab_bytes <= 768) return kSpanSlabs;
  return geometry.slab_bytes <= 1536 ? 2 : 1;
}

constexpr int width_for(int tokens) { return tokens <= 32 ? 32 : tokens <= 64 ? 64 : 128; }

struct RingShape {
  int offset;  // in dynamic shared memory
  int stages;
  int stage_bytes;
};

struct HopperArgs {
  ProductArgs product;
  std::array<int, Matrix::kMaxParts> row_blocks;  // the jobs of each part, for one block of tokens
  int all_row_blocks;
  int warpgroups;  // of the largest job
  int tile_bytes;  // in a stage of weights
  RingShape weights;
  RingShape activations;
  bool reads_weights_once;
};

struct Job {
  TokenBlock tokens;
  int part;
  int first_tile;
  int tiles;  // 0 ends the list
};

struct Gates {
  Barrier filled;
  Barrier emptied;
};

struct Control {
  Gates jobs[kJobStages];
  Gates weights[kMostStages];
  Gates activations[kMostStages];
  alignas(Job) std::byte job_bytes[kJobStages][sizeof(Job)];
};

SLUICE_DEVICE Control& control() {
  __shared__ Control memory;
  return memory;
}

SLUICE_DEVICE void release(Gates& gates) {
  __syncwarp();
  if (lane_index() == 0) gates.emptied.arrive();
}

// A warp's place in a ring. It has fewer registers than Ring, since the multiplying warps can spare no more.
class Turn {
 public:
  SLUICE_DEVICE Turn(const RingShape& shape, Gates* gates)
      : shape_(shape), first_gates_(kept_uniform(shared_address(gates))) {
    extern __shared__ __align__(1024) std::byte memory[];  // the activations, the weights, a codebook
    first_stage_ = kept_uniform(shared_address(memory) + shape.offset);
  }

  SLUICE_DEVICE uint32_t stage() const { return first_stage_ + index_ * shape_.stage_bytes; }

  // Calls copy(barrier) once the stage's readers have left it.
  SLUICE_DEVICE void fill(auto copy) {
    gates().emptied.wait(parity_ ^ 1);
    copy(gates().filled);
    advance();
  }
  SLUICE_DEVICE void wait_until_filled() const { gates().filled.wait(parity_); }
  // Moves on from a stage, which is then to be released.
  SLUICE_DEVICE Gates& pass() {
    Gates& passed = gates();
    advance();
    return passed;
  }

 private:
  SLUICE_DEVICE Gates& gates() const { return *shared_pointer<Gates>(first_gates_ + index_ * sizeof(Gates)); }
  SLUICE_DEVICE void advance() {
    if (++index_ != shape_.stages) return;
    index_ = 0;
    parity_ ^= 1;
  }

  const RingShape& shape_;
  uint32_t first_gates_;
  uint32_t first_stage_;
  uint32_t index_ = 0;
  uint32_t parity_ = 0;
};

// A warp's place in the list of jobs.
class Jobs {
 public:
  // False at the end of the list.
  SLUICE_DEVICE bool wait() const {
    control().jobs[count_ % kJobStages].filled.wait(count_ / kJobStages % 2);
    return current().tiles != 0;
  }
  SLUICE_DEVICE const Job& current() const {
    return *reinterpret_cast<const Job*>(control().job_bytes[count_ % kJobStages]);
  }
  SLUICE_DEVICE void finish() { release(control().jobs[count_++ % kJobStages]); }

 private:
  uint32_t count_ = 0;
};

// A part's larger jobs come first, so that the smaller ones even out the end.
SLUICE_DEVICE Job find_job(const HopperArgs& args, unsigned index, unsigned token_blocks) {
  const unsigned band = args.product.blocks.experts != nullptr ? 1 : kBand;
  const unsigned band_start = index / (band * args.all_row_blocks) * band;
  const unsigned within = index - band_start * args.all_row_blocks;
  const unsigned band_blocks = min(band, token_blocks - band_start);
  unsigned row_block = within / band_blocks;
  int part = 0;
  while (row_block >= args.row_blocks[part]) row_block -= args.row_blocks[part++];
  const unsigned tiles = args.product.matrix.parts[part].tile_count;
  const unsigned units = ceil_div(tiles, unsigned{kWarpgroupTiles});
  const unsigned least = units / args.row_blocks[part];
  const unsigned larger = units % args.row_blocks[part];
  const unsigned first = (row_block * least + min(row_block, larger)) * kWarpgroupTiles;
  const unsigned count = min((least + (row_block < larger ? 1 : 0)) * kWarpgroupTiles, tiles - first);
  return {TokenBlock(args.product, band_start + within % band_blocks), part, static_cast<int>(first),
          static_cast<int>(count)};
}

// By one thread.
SLUICE_DEVICE void list_jobs(const HopperArgs& args) {
  const ProductArgs& product = args.product;
  int token_blocks = ceil_div(product.tokens, kGemmBlockRows);
  if (product.blocks.filled != nullptr) {
    if (!product.blocks.settled) wait_for_previous_kernel();
    token_blocks = __ldcg(product.blocks.filled);
  }
  uint32_t count = 0;
  const auto publish = [&](const Job& job) {
    Gates& gates = control().jobs[count % kJobStages];
    gates.emptied.wait(count / kJobStages % 2 ^ 1);
    store(control().job_bytes[count++ % kJobStages], job);
    gates.filled.arrive();
  };
#pragma unroll 1
  for (int index = blockIdx.x; index < token_blocks * args.all_row_blocks; index += gridDim.x) {
    const Job job = find_job(args, index, token_blocks);
    if (!job.tokens.empty()) publish(job);
  }
  publish({TokenBlock(product, 0, /*dense=*/true), 0, 0, 0});
}

// By one warp, with a lane for each tile.
SLUICE_DEVICE void stream_weights(const HopperArgs& args) {
  const Matrix& matrix = args.product.matrix;
  const int lane = lane_index();
  Turn turn(args.weights, control().weights);
  for (Jobs jobs; jobs.wait(); jobs.finish()) {
    const Job& job = jobs.current();
    const Part& part = matrix.parts[job.part];
    const std::byte* from = matrix.tile(part, job.first_tile + lane, job.tokens.expert);
    const int most = part.geometry.bytes(stage_slabs(part.geometry));
    const int tiles = job.tiles;
#pragma unroll 1
    for (int left = part.geometry.bytes(matrix.slabs); left > 0; left -= most, from += most) {
      turn.fill([&](Barrier& filled) {
        const int bytes = min(left, most);
        if (lane == 0) filled.arrive_expecting(tiles * bytes);
        __syncwarp();
        std::byte* to = shared_pointer(turn.stage() + lane * args.tile_bytes);
        if (lane < tiles) filled.copy_bulk(to, from, bytes, args.reads_weights_once);
      });
    }
  }
}

// By one warp. A stage's rows past the job's tokens keep whatever they held, which reaches only sums that are dropped.
SLUICE_DEVICE void stream_activations(const HopperArgs& args) {
  const Operand& in = args.product.in;
  Turn turn(args.activations, control().activations);
  wait_for_previous_kernel();
  for (Jobs jobs; jobs.wait(); jobs.finish()) {
    const Job& job = jobs.current();
    if (lane_index() != 0) continue;
    const std::byte* from = in.block(job.tokens.begin / kGemmBlockRows);
    const int bytes = (job.tokens.end - job.tokens.begin) * kSlabRowBytes;
#pragma unroll 1
    for (int slab = 0; slab < args.product.matrix.slabs; ++slab, from += kGemmBlockRows * kSlabRowBytes) {
      turn.fill([&](Barrier& filled) {
        filled.arrive_expecting(bytes);
        filled.copy_bulk(shared_pointer(turn.stage()), from, bytes, false);
      });
    }
  }
}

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
    if (static_cast<int>(kept_uniform(threadIdx.x / 128 * kWarpgroupTiles)) >= job.tiles) return keep_step(part);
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
                   [&]<class Slab>(std::type_identity<Slab>) { multiply<Slab>(sums); });
    write_sums({args_.product, job.part, job.first_tile + warp_index(), job.tokens}, sums);
  }

  // Each half of a slab is decoded while the tensor cores work on the half before. No product is pending from one turn
  // of the loop to the next, or the compiler would keep its registers from all other code.
  template <class Slab, int kGroups>
  SLUICE_DEVICE void multiply(Sums (&sums)[kGroups]) {
    constexpr uint32_t kSlabBytes = Slab::kGeometry.slab_bytes;
    const SlabPlace first = Slab::place(0, lane_index());
    const auto in_stage = [&](uint32_t offset) { return kept(threadIdx.x / 32 * args_.tile_bytes + offset); };
    const SlabPlace place{in_stage(first.codes), in_stage(first.high_bits), in_stage(first.scales),
                          in_stage(first.header)};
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

  template <int kGroups>
  SLUICE_DEVICE static void start(Sums (&sums)[kGroups], const Fragment (&a)[2], uint64_t b) {
    wgmma::begin();
    wgmma::multiply<half, 8 * kGroups, false>(sums, a[0], b);
    wgmma::multiply<half, 8 * kGroups, false>(sums, a[1], b + 2);
    wgmma::commit();
  }

  // For a job that has no rows for this warpgroup.
  SLUICE_DEVICE void keep_step(const Part& part) {
    const int within_stage = stage_slabs(part.geometry) - 1;
#pragma unroll 1
    for (int slab = 0; slab < args_.product.matrix.slabs; ++slab) {
      if ((slab & within_stage) == 0) {
        weights_.wait_until_filled();
        release(weights_.pass());
      }
      activations_.wait_until_filled();
      release(activations_.pass());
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
        gates.emptied.init(readers);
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
  const int activation_bytes = width_for(args.product.tokens) * kSlabRowBytes;
  int slabs = kSpanSlabs;
  for (const Part& part : std::span(matrix.parts.data(), matrix.part_count)) {
    args.tile_bytes = std::max(args.tile_bytes, part.geometry.bytes(stage_slabs(part.geometry)));
    slabs = std::min(slabs, stage_slabs(part.geometry));
  }
  const int weight_bytes = tiles * args.tile_bytes;
  const int weight_stages = std::clamp(ceil_div(bytes, weight_bytes + slabs * activation_bytes), 2, kMostStages);
  const int activation_stages = std::min((bytes - weight_stages * weight_bytes) / activation_bytes, kMostStages);
  args.activations = {0, activation_stages, activation_bytes};
  args.weights = {activation_stages * activation_bytes, weight_stages, weight_bytes};
}

}  // namespace

void hopper_gemm(const Queue& queue, const ProductArgs& product) {
  const int token_blocks = ceil_div(product.tokens, kGemmBlockRows);
  HopperArgs args{.product = product, .reads_weights_once = token_blocks == 1 || product.blocks.experts != nullptr};
  cut_into_jobs(args, token_blocks, queue.gpu.multiprocessors);
  // The rest is for Control. Taking it all keeps two blocks from landing on one multiprocessor.
  const int shared_bytes = queue.gpu.shared_bytes - 1024;
  static_assert(sizeof(Control) <= 1024);
  plan_rings(args, shared_bytes - product.matrix.codebook_bytes());
  launch(queue, hopper_kernel,
         {.blocks = dim3(std::min(args.all_row_blocks * token_blocks, queue.gpu.multiprocessors)),
          .threads = kThreads,
          .shared_bytes = shared_bytes},
         args);
}

}  // namespace sluice::cuda
