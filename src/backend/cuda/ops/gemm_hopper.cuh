#pragma once

// What feeds the warps that multiply in Hopper's GEMM: the list of jobs, and the rings of weights and of activations.

#include <array>

#include "backend/cuda/device/pair.cuh"
#include "backend/cuda/ops/epilogue.cuh"
#include "base/arithmetic.h"

namespace sluice::cuda::hopper_parts {

constexpr int kWarpgroups = 4;
constexpr int kWarpgroupTiles = 4;
constexpr int kThreads = (kWarpgroups + 1) * 128;
constexpr int kJobStages = 4;
constexpr int kMostStages = Ring::kMaxStages;
// Jobs that run together cover this many blocks of tokens and many of rows, so that both stay in L2.
constexpr int kBand = 16;

// How many slabs of each tile a stage of weights holds: a span, unless there is no header and a span is large.
constexpr int stage_slabs(TileGeometry geometry) {
  if (geometry.header_bytes != 0 || geometry.slab_bytes <= 768) return kSpanSlabs;
  return geometry.slab_bytes <= 1536 ? 2 : 1;
}

constexpr int width_for(int tokens) { return tokens <= 32 ? 32 : tokens <= 64 ? 64 : 128; }

// A stage of activations holds one slab, or for the narrowest jobs as many as a stage of weights does.
constexpr int activation_slabs(int tokens, TileGeometry geometry) {
  return width_for(tokens) == 32 ? stage_slabs(geometry) : 1;
}
constexpr int kNarrowSlabBytes = 32 * kSlabRowBytes;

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
  bool pairs;  // each two blocks have the same rows in every job, and share their reads of the weights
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
  Pair pair;
  alignas(Job) std::byte job_bytes[kJobStages][sizeof(Job)];
};

SLUICE_DEVICE Control& control() {
  __shared__ Control memory;
  return memory;
}

// By the whole warp.
SLUICE_DEVICE void release(Gates& gates) { gates.emptied.arrive(); }

// A warp's place in a ring. It has fewer registers than Ring, since the multiplying warps can spare no more.
class Turn {
 public:
  SLUICE_DEVICE Turn(const RingShape& shape, Gates* gates)
      : shape_(shape), first_gates_(kept_uniform(shared_address(gates))) {
    extern __shared__ __align__(1024) std::byte memory[];  // the activations, the weights, a codebook
    first_stage_ = kept_uniform(shared_address(memory) + shape.offset);
  }

  SLUICE_DEVICE uint32_t stage() const { return first_stage_ + index_ * shape_.stage_bytes; }

  SLUICE_DEVICE int index() const { return index_; }
  SLUICE_DEVICE int parity() const { return parity_; }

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
  SLUICE_DEVICE void finish() {
    __syncwarp();
    release(control().jobs[count_++ % kJobStages]);
  }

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
        if (lane == 0 && args.pairs) control().pair.agree(turn.index(), turn.parity());
        __syncwarp();
        std::byte* to = shared_pointer(turn.stage() + lane * args.tile_bytes);
        if (lane >= tiles) return;
        if (!args.pairs) return filled.copy_bulk(to, from, bytes, args.reads_weights_once);
        if (lane % 2 == Pair::rank()) Pair::copy(filled, to, from, bytes);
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
    const int most = activation_slabs(job.tokens.end - job.tokens.begin, args.product.matrix.parts[job.part].geometry);
#pragma unroll 1
    for (int left = args.product.matrix.slabs; left > 0; left -= most) {
      turn.fill([&](Barrier& filled) {
        const int slabs = min(left, most);
        filled.arrive_expecting(slabs * bytes);
#pragma unroll 1
        for (int slab = 0; slab < slabs; ++slab, from += kGemmBlockRows * kSlabRowBytes)
          filled.copy_bulk(shared_pointer(turn.stage() + slab * kNarrowSlabBytes), from, bytes, false);
      });
    }
  }
}

}  // namespace sluice::cuda::hopper_parts
