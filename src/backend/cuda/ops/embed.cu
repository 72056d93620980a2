#include "backend/cuda/ops/elementwise.cuh"
#include "backend/cuda/ops/embed.h"
#include "backend/cuda/weights/slab.cuh"
#include "base/arithmetic.h"

namespace sluice::cuda {
namespace {

constexpr int kThreads = 256;

template <class Source>
struct Gather {
  Source source;
  GatherArgs args;
};

SLUICE_DEVICE void deliver(const GatherArgs& args, int column, float value) {
  if (column >= args.width) return;
  float* out = args.out + int64_t{blockIdx.x} * args.width + column;
  if (args.accumulate) return add_in_memory(out, value * args.scale);
  *out = value * args.scale;
}

// Four threads take a slab, as the four lanes that hold the row would.
__global__ void gather_tiled_kernel(const __grid_constant__ Gather<Matrix> gather) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const GatherArgs& args = gather.args;
  const Part& part = gather.source.parts[0];
  const int row = args.indices[blockIdx.x];
  const int lane = row % 8 * 4 + threadIdx.x % 4;
  const bool bottom = row % kTileRows >= 8;
  with_slab_type(part.format, [&]<class Slab>(std::type_identity<Slab>) {
    for (int slab = threadIdx.x / 4; slab < gather.source.slabs; slab += kThreads / 4) {
      const Slab weights = Slab::read(gather.source.tile(part, row / kTileRows), Slab::place(slab, lane));
#pragma unroll
      for (int pair = 0; pair < kSteps * 4; pair += 2) {
        const float2 values = bottom ? weights.exact(pair / 4, pair % 4 + 1) : weights.exact(pair / 4, pair % 4);
        const int column = slab * kSlabColumns + pair_column(lane, pair / 4, pair % 4);
        deliver(args, column, values.x * part.scale);
        deliver(args, column + 1, values.y * part.scale);
      }
    }
  });
}

__global__ void gather_kernel(const __grid_constant__ Gather<View> gather) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const GatherArgs& args = gather.args;
  const int column = blockIdx.y * kThreads + threadIdx.x;
  if (column < args.width) deliver(args, column, element(gather.source, args.indices[blockIdx.x], column));
}

}  // namespace

void gather_rows(const Queue& queue, const Matrix& source, const GatherArgs& args) {
  launch(queue, gather_tiled_kernel, {.blocks = dim3(args.count), .threads = kThreads}, {source, args});
}

void gather_rows(const Queue& queue, const View& source, const GatherArgs& args) {
  launch(queue, gather_kernel, {.blocks = dim3(args.count, ceil_div(args.width, kThreads)), .threads = kThreads},
         {source, args});
}

}  // namespace sluice::cuda
