#pragma once

// The product by head, for decoding. The matrices are small, so a warp takes a whole tile, straight from memory.

#include "backend/cuda/device/octet.cuh"
#include "backend/cuda/ops/elementwise.cuh"
#include "backend/cuda/ops/head_linear.h"
#include "backend/cuda/weights/slab.cuh"
#include "base/arithmetic.h"

namespace sluice::cuda {

constexpr int kHeadGemvWarps = 8;  // and tokens of a block
constexpr int kHeadGemvThreads = kHeadGemvWarps * 32;

struct HeadGemvArgs {
  HeadLines lines;
  Part part;
  int slabs;
  int tiles_per_block;

  static HeadGemvArgs of(const Matrix& matrix, const HeadLines& lines) {
    constexpr int kMostStagedBytes = 36 * 1024;  // so that a block finds room beside a GEMV's
    const Part& part = matrix.parts.front();
    const int tiles = std::clamp(kMostStagedBytes / part.geometry.bytes(matrix.slabs), 1, kHeadGemvWarps / 2);
    return {lines, part, matrix.slabs, tiles};
  }

  constexpr int operand_bytes() const { return slabs * kHeadGemvWarps * kSlabRowBytes; }

  LaunchShape shape() const {
    const int tile_bytes = round_up(tiles_per_block * part.geometry.bytes(slabs), 128);
    return {
        .blocks = dim3(ceil_div(part.tile_count, tiles_per_block), lines.heads, ceil_div(lines.tokens, kHeadGemvWarps)),
        .threads = kHeadGemvThreads,
        .shared_bytes = operand_bytes() + tile_bytes + part.geometry.codebook_bytes};
  }
};

// A block's share: some tiles of one head, for eight tokens. Tokens are counted from the block's first.
// Known is the slab type, or AnySlab.
template <class Known>
class HeadGemv {
 public:
  // By the whole block. It copies the tiles during the previous kernel. `memory` has the operand, them and a codebook.
  SLUICE_DEVICE HeadGemv(const HeadGemvArgs& args, std::byte* memory)
      : args_(args),
        operand_(memory),
        warp_(warp_index()),
        tile_(blockIdx.x * args.tiles_per_block + warp_),
        has_tile_(warp_ < args.tiles_per_block && tile_ < args.part.tile_count) {
    const Part& part = args.part;
    const int tile_bytes = part.geometry.bytes(args.slabs);
    staged_ = memory + args.operand_bytes() + warp_ * tile_bytes;
    const std::byte* from = part.tiles + (int64_t{head()} * part.tile_count + tile_) * tile_bytes;
    for (int at = lane_index() * 16; at < tile_bytes && has_tile_; at += 512) copy_async(staged_ + at, from + at);
    commit_copies();
    stage_codebook<kHeadGemvThreads, Known>(part);
    scale_ = part.scale * (args.lines.head_scales != nullptr ? args.lines.head_scales[head()] : 1);
  }

  SLUICE_DEVICE static int head() { return blockIdx.y; }
  SLUICE_DEVICE static int first_token() { return blockIdx.z * kHeadGemvWarps; }
  SLUICE_DEVICE int tokens() const { return min(args_.lines.tokens - first_token(), kHeadGemvWarps); }
  // The token whose columns beyond the matrix's this warp passes on, or -1. Those that stage no row come first.
  SLUICE_DEVICE int passing_token() const {
    const int token = kHeadGemvWarps - 1 - warp_;
    return token < tokens() && blockIdx.x == 0 ? token : -1;
  }

  // Each warp makes its token's row of the operand, from read(column), which gives zeros beyond the matrix's columns.
  SLUICE_DEVICE void stage_rows(auto read) const {
    constexpr int kTurn = 8 * 32;
    if (warp_ >= tokens()) return;
    const int pitch = args_.slabs * kSlabColumns;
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
      store(operand_ + tile_offset<kHeadGemvWarps>(threadIdx.x / 32, column / 8), x.packed<half>());
    }
    if (lane_index() == 0) row_scales()[warp_] = power_of_two(-shift) * scale_;
  }

  // The same from the op's input.
  SLUICE_DEVICE void stage_inputs() const {
    const HeadLines& lines = args_.lines;
    const int first = head() * lines.head_size();
    stage_rows([&](int column) {
      return read_inputs(lines.in, first_token() + warp_, first + column, first + lines.columns);
    });
  }

  // By the whole block. Calls write(token, row, value) for its results.
  SLUICE_DEVICE void multiply(auto write) const {
    wait_for_copies<0>();
    __syncthreads();
    if (!has_tile_) return;
    Sums sums = {};
    with_slab_of<Known>(args_.part, [&]<class Slab>(std::type_identity<Slab>) { add_slabs<Slab>(sums); });
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = tile_ * kTileRows + lane_index() / 4 + i / 2 * 8;
      const int token = lane_index() % 4 * 2 + i % 2;
      if (row < args_.lines.rows && token < tokens()) write(token, row, sums[i] * row_scales()[token]);
    }
  }

 private:
  SLUICE_DEVICE static float* row_scales() {
    __shared__ float memory[kHeadGemvWarps];
    return memory;
  }

  // Eight of a token's inputs, with zeros from `end` on.
  SLUICE_DEVICE static Octet read_inputs(const View& in, int token, int column, int end) {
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

  template <class Slab>
  SLUICE_DEVICE void add_slabs(Sums& sums) const {
    const int lane = lane_index();
    uint32_t row = shared_address(operand_) + swizzled(lane % 8, lane / 8);
    Slab next = Slab::read(staged_, Slab::place(0, lane));
#pragma unroll 1
    for (int slab = 0; slab < args_.slabs; ++slab, row += kHeadGemvWarps * kSlabRowBytes) {
      const Slab weights = next;
      next = Slab::read(staged_, Slab::place(min(slab + 1, args_.slabs - 1), lane));
#pragma unroll
      for (int step = 0; step < kSteps; step += 2) {
        const Fragment b = load_matrices(shared_pointer(row ^ step * 32));
        mma(sums, weights.fragment(step), b.pairs[0], b.pairs[1]);
        mma(sums, weights.fragment(step + 1), b.pairs[2], b.pairs[3]);
      }
    }
  }

  const HeadGemvArgs& args_;
  std::byte* operand_;
  int warp_;
  int tile_;
  bool has_tile_;
  std::byte* staged_;
  float scale_;
};

}  // namespace sluice::cuda
