// The GEMM, the product for prefill, in F16. On Hopper a block is two warpgroups, and one decodes its weights while the
// tensor cores work for the other.

#include "backend/cuda/device/wgmma.cuh"
#include "backend/cuda/ops/gemm.cuh"

namespace sluice::cuda {
namespace {

using namespace gemm_parts;

constexpr int kStageBytes = kGemmBlockRows * kSlabRowBytes;

// Multiplies with wgmma, from a ring that one thread fills with bulk copies.
class HopperPipeline {
 public:
  static constexpr bool kCompiled = wgmma::kCompiled;
  static constexpr int kStages = 6;
  static constexpr int kBytes = kStages * kStageBytes;

  SLUICE_DEVICE HopperPipeline(std::byte* memory, const std::byte* activations, int slabs)
      : memory_(memory), activations_(activations), slabs_(slabs) {
    __shared__ Barrier barriers[2 * kStages];
    filled_ = barriers;
    emptied_ = barriers + kStages;
    if (threadIdx.x < kStages) {
      filled_[threadIdx.x].init(1);
      emptied_[threadIdx.x].init(kWarps);
      publish_shared_writes();
    }
    __syncthreads();
    wait_for_previous_kernel();
    for (int slab = 0; slab < kAhead; ++slab) fill(slab);
  }

  template <int kTiles>
  SLUICE_DEVICE void multiply(unsigned slab, Fragment (&a)[kTiles][kSteps], Sums (&sums)[kTiles][kGroups],
                              auto read_next) {
    read_next();
    const unsigned stage = slab % kStages;
    const uint64_t b = wgmma::describe(memory_ + stage * kStageBytes);
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      wgmma::pin(a[tile]);
      wgmma::pin(sums[tile]);
    }
    filled_[stage].wait(slab / kStages % 2);
    wgmma::begin();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        wgmma::multiply<half, kGemmBlockRows, false>(sums[tile], a[tile][step], b + 2 * step);
      }
    }
    wgmma::commit();
    fill(slab + kAhead);
    wgmma::wait();
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) wgmma::pin(sums[tile]);
    if (lane_index() == 0) emptied_[stage].arrive();
  }

 private:
  // Short of the whole ring, so that the filling thread does not wait for the other warpgroup.
  static constexpr int kAhead = kStages - 2;

  SLUICE_DEVICE void fill(unsigned slab) {
    if (threadIdx.x == 0 && slab < slabs_) {
      const unsigned stage = slab % kStages;
      emptied_[stage].wait(slab / kStages % 2 ^ 1);
      filled_[stage].arrive_expecting(kStageBytes);
      filled_[stage].copy_bulk(memory_ + stage * kStageBytes, activations_ + slab * kStageBytes, kStageBytes, false);
    }
    __syncwarp();
  }

  std::byte* memory_;
  const std::byte* activations_;
  int slabs_;
  Barrier* filled_;
  Barrier* emptied_;
};

// Multiplies with mma.
class PortablePipeline : public StagedSlabs<4, kStageBytes> {
 public:
  static constexpr bool kCompiled = true;
  using StagedSlabs::StagedSlabs;

  template <int kTiles>
  SLUICE_DEVICE void multiply(unsigned slab, Fragment (&a)[kTiles][kSteps], Sums (&sums)[kTiles][kGroups],
                              auto read_next) {
    const std::byte* stage = take(slab);
    const int lane = lane_index();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      // Half of the fragments are spent by now, which leaves registers for F16 weights.
      if (step == kSteps / 2) read_next();
      const std::byte* row = stage + swizzled(lane % 8 + lane / 16 * 8, 2 * step + lane / 8 % 2);
#pragma unroll
      for (int group = 0; group < kGroups; group += 2) {
        const Fragment b = load_matrices(row + group * 8 * kSlabRowBytes);
#pragma unroll
        for (int tile = 0; tile < kTiles; ++tile) {
          mma(sums[tile][group], a[tile][step], b.pairs[0], b.pairs[1]);
          mma(sums[tile][group + 1], a[tile][step], b.pairs[2], b.pairs[3]);
        }
      }
    }
  }
};

template <class Slab, int kTiles>
SLUICE_DEVICE void multiply_tiles(auto& pipeline, const std::byte* const (&tiles)[kTiles], int slabs,
                                  Sums (&sums)[kTiles][kGroups]) {
  const int lane = kept(lane_index());
  Slab weights[kTiles];
  read_slab(weights, tiles, 0, slabs, lane);
#pragma unroll 1
  for (int slab = 0; slab < slabs; ++slab) {
    Fragment a[kTiles][kSteps];
#pragma unroll
    for (int i = 0; i < kTiles * kSteps; ++i) a[i / kSteps][i % kSteps] = weights[i / kSteps].fragment(i % kSteps);
    pipeline.multiply(slab, a, sums, [&] { read_slab(weights, tiles, slab + 1, slabs, lane); });
  }
}

template <class Pipeline, int kTiles>
__global__ void __launch_bounds__(kThreads, 1) gemm_kernel(const __grid_constant__ ProductArgs args) {
  if constexpr (Pipeline::kCompiled) {
    extern __shared__ __align__(1024) std::byte memory[];
    let_next_kernel_start();
    const Share<kTiles> share(args);
    const TokenBlock tokens(args, share.token_block);
    if (tokens.empty()) return;
    const Part& part = args.matrix.parts[share.part];
    const std::byte* tiles[kTiles];
    share.find_tiles(args.matrix, tokens.expert, tiles);

    stage_codebook<kThreads>(part);
    Pipeline pipeline(memory, args.in.block(share.token_block), args.matrix.slabs);
    Sums sums[kTiles][kGroups] = {};
    with_slab_type(part.format, [&]<class Slab>(std::type_identity<Slab>) {
      multiply_tiles<Slab, kTiles>(pipeline, tiles, args.matrix.slabs, sums);
    });
    share.write(args, tokens, sums);
  }
}

template <class Pipeline>
void launch_pipeline(const Queue& queue, const ProductArgs& args) {
  // Blocks of half the size are less efficient, but may waste less of the last wave.
  const auto waves = [&](int tiles) { return ceil_div(block_count(args, tiles), queue.gpu.multiprocessors); };
  const int tiles = waves(1) * 62 < waves(2) * 100 ? 1 : 2;
  launch(queue, tiles == 1 ? gemm_kernel<Pipeline, 1> : gemm_kernel<Pipeline, 2>,
         {.blocks = dim3(block_count(args, tiles)),
          .threads = kThreads,
          .shared_bytes = Pipeline::kBytes + args.matrix.codebook_bytes(),
          .needs_l1 = true},
         args);
}

}  // namespace

void gemm(const Queue& queue, const ProductArgs& args) {
  if (queue.gpu.wgmma) return launch_pipeline<HopperPipeline>(queue, args);
  launch_pipeline<PortablePipeline>(queue, args);
}

}  // namespace sluice::cuda
