// The product by head, for decoding. The matrices are small, so a warp takes a whole tile, straight from memory.

#include "backend/cuda/device/octet.cuh"
#include "backend/cuda/ops/elementwise.cuh"
#include "backend/cuda/ops/head_linear.h"
#include "backend/cuda/weights/slab.cuh"
#include "base/arithmetic.h"

namespace sluice::cuda {
namespace {

constexpr int kWarps = 8;  // and tokens of a block
constexpr int kThreads = kWarps * 32;
constexpr int kSlabBytes = kWarps * kSlabRowBytes;

struct HeadGemvArgs {
  HeadLines lines;
  Part part;
  int slabs;
  int tiles_per_block;
};

// Eight of a token's inputs, with zeros from `end` on.
SLUICE_DEVICE Octet read_inputs(const View& in, int token, int column, int end) {
  Octet x{};
  if (column + 8 > end || (column | in.width) % 8 != 0) {
#pragma unroll
    for (int i = 0; i < 8; ++i) x[i] = column + i < end ? element(in, token, column + i) : 0;
    return x;
  }
  if (in.floats != nullptr) return load_octet(in.floats + int64_t{token} * in.width + column);
  x = load_octet(reinterpret_cast<const half*>(in.operand.at(token, column)));
  const float scale = in.scale * (in.token_scales != nullptr ? in.token_scales[token] : 1);
#pragma unroll
  for (int i = 0; i < 8; ++i) x[i] *= scale;
  return x;
}

// By one warp: makes a head's columns its own row of the operand, and returns what undoes that row's scale.
SLUICE_DEVICE float stage_row(const HeadGemvArgs& args, int token, int first, std::byte* operand) {
  constexpr int kTurn = 8 * 32;
  const int end = first + args.lines.columns;
  const int pitch = args.slabs * kSlabColumns;
  const auto read = [&](int column) { return read_inputs(args.lines.in, token, first + column, end); };
  const int own = 8 * lane_index();
  const Octet held[2] = {own < pitch ? read(own) : Octet{}, own + kTurn < pitch ? read(own + kTurn) : Octet{}};
  float largest = fmaxf(held[0].largest_magnitude(), held[1].largest_magnitude());
#pragma unroll 1
  for (int column = own + 2 * kTurn; column < pitch; column += kTurn)
    largest = fmaxf(largest, read(column).largest_magnitude());
  const int shift = shift_for_f16(__uint_as_float(__reduce_max_sync(kAllLanes, __float_as_uint(largest))));
#pragma unroll 1
  for (int column = own; column < pitch; column += kTurn) {
    Octet x = column == own ? held[0] : column == own + kTurn ? held[1] : read(column);
#pragma unroll
    for (int i = 0; i < 8; ++i) x[i] *= power_of_two(shift);
    store(operand + tile_offset<kWarps>(threadIdx.x / 32, column / 8), x.packed<half>());
  }
  return power_of_two(-shift);
}

template <class Slab>
SLUICE_DEVICE void multiply(const std::byte* tile, int slabs, const std::byte* operand, Sums& sums) {
  const int lane = lane_index();
  uint32_t row = shared_address(operand) + swizzled(lane % 8, lane / 8);
  Slab next = Slab::read(tile, Slab::place(0, lane));
#pragma unroll 1
  for (int slab = 0; slab < slabs; ++slab, row += kSlabBytes) {
    const Slab weights = next;
    next = Slab::read(tile, Slab::place(min(slab + 1, slabs - 1), lane));
#pragma unroll
    for (int step = 0; step < kSteps; step += 2) {
      const Fragment b = load_matrices(shared_pointer(row ^ step * 32));
      mma(sums, weights.fragment(step), b.pairs[0], b.pairs[1]);
      mma(sums, weights.fragment(step + 1), b.pairs[2], b.pairs[3]);
    }
  }
}

// A block takes some tiles of one head, for eight tokens. It copies them to shared memory during the previous kernel.
__global__ void __launch_bounds__(kThreads) head_gemv_kernel(const __grid_constant__ HeadGemvArgs args) {
  extern __shared__ __align__(128) std::byte memory[];  // the operand, the tiles, a codebook
  __shared__ float row_scales[kWarps];
  let_next_kernel_start();
  const HeadLines& lines = args.lines;
  const Part& part = args.part;
  const int warp = warp_index();
  const int head = blockIdx.y;
  const int tile = blockIdx.x * args.tiles_per_block + warp;
  const bool has_tile = warp < args.tiles_per_block && tile < part.tile_count;
  const int tile_bytes = part.geometry.bytes(args.slabs);
  std::byte* staged = memory + args.slabs * kSlabBytes + warp * tile_bytes;
  const std::byte* from = part.tiles + (int64_t{head} * part.tile_count + tile) * tile_bytes;
  for (int at = lane_index() * 16; at < tile_bytes && has_tile; at += 512) copy_async(staged + at, from + at);
  commit_copies();
  stage_codebook<kThreads>(part);

  const int size = lines.in.width / lines.heads;
  const int rest = size - lines.columns;
  const int first_token = blockIdx.z * kWarps;
  const int64_t out_width = int64_t{lines.heads} * (lines.rows + rest);
  float* out = lines.out + first_token * out_width + head * (lines.rows + rest);
  const float scale = part.scale * (lines.head_scales != nullptr ? lines.head_scales[head] : 1);
  const int tokens = min(lines.tokens - first_token, kWarps);
  wait_for_previous_kernel();

  if (warp < tokens) row_scales[warp] = stage_row(args, first_token + warp, head * size, memory) * scale;
  // The warps that stage no row come first to the columns that pass through.
  if (const int token = kWarps - 1 - warp; token < tokens && blockIdx.x == 0) {
#pragma unroll 2
    for (int at = lane_index(); at < rest; at += 32)
      out[token * out_width + lines.rows + at] =
          element(lines.in, first_token + token, head * size + lines.columns + at);
  }
  wait_for_copies<0>();
  __syncthreads();
  if (!has_tile) return;

  Sums sums = {};
  with_slab_type(part.format,
                 [&]<class Slab>(std::type_identity<Slab>) { multiply<Slab>(staged, args.slabs, memory, sums); });
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int row = tile * kTileRows + lane_index() / 4 + i / 2 * 8;
    const int token = lane_index() % 4 * 2 + i % 2;
    if (row < lines.rows && token < tokens) out[token * out_width + row] = sums[i] * row_scales[token];
  }
}

}  // namespace

void head_gemv(const Queue& queue, const Matrix& matrix, const HeadLines& lines) {
  constexpr int kMostStagedBytes = 36 * 1024;  // so that a block finds room beside a GEMV's
  const Part& part = matrix.parts.front();
  const int tile_bytes = part.geometry.bytes(matrix.slabs);
  const int tiles = std::clamp(kMostStagedBytes / tile_bytes, 1, kWarps / 2);
  launch(queue, head_gemv_kernel,
         {.blocks = dim3(ceil_div(part.tile_count, tiles), lines.heads, ceil_div(lines.tokens, kWarps)),
          .threads = kThreads,
          .shared_bytes = matrix.slabs * kSlabBytes + round_up(tiles * tile_bytes, 128) + part.geometry.codebook_bytes},
         {lines, part, matrix.slabs, tiles});
}

}  // namespace sluice::cuda
