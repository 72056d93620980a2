#pragma once

// The GEMM on mma, for any arithmetic. A block multiplies 256 rows by 128 tokens, or 128 rows by 32, slab by slab. The
// activations, which all warps need, pass through shared memory in pieces of 32 tokens. Each warp reads its own tiles
// straight into registers, a slab ahead.
//
// An arithmetic has
//   kPieceBytes                           of one slab of a piece
//   kTakesHalves, kTakesQuantized         which formats it has code for
//   Weights<Slab>                         one slab of a tile, which decode(slab) fills
//   multiply(weights, piece, sums, first) adds each tile's products with a piece to four groups of its sums

#include "backend/cuda/ops/gemm.h"
#include "backend/cuda/ops/gemm_epilogue.cuh"
#include "backend/cuda/weights/slab.cuh"
#include "base/arithmetic.h"

namespace sluice::cuda::gemm_parts {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * 32;
constexpr int kPieceGroups = kPieceRows / 8;

template <int kTileCount, int kPieceCount, int kBlockCount>
struct Shape {
  static constexpr int kTiles = kTileCount;  // of a warp
  static constexpr int kPieces = kPieceCount;
  static constexpr int kBlocksAtOnce = kBlockCount;  // on a multiprocessor
  static constexpr int kTokens = kPieces * kPieceRows;

  static int blocks(const ProductArgs& args) {
    int row_blocks = 0;
    for (int index = 0; index < args.matrix.part_count; ++index)
      row_blocks += ceil_div(args.matrix.parts[index].tile_count, kWarps * kTiles);
    return row_blocks * ceil_div(args.tokens, kTokens);
  }
};
using Large = Shape<2, kGemmBlockRows / kPieceRows, 1>;
using Small = Shape<1, 1, 2>;

struct PortableArgs {
  ProductArgs product;
  std::byte* pieces;  // the activations: [block of the operand][slab][piece]
  int stages;         // 2 or 4

  // Of the piece that starts at that row of the operand.
  constexpr std::byte* piece(int row, int slab, int piece_bytes) const {
    const int64_t in_slabs = int64_t{row >> product.in.block_shift} * product.matrix.slabs + slab;
    return pieces +
           (in_slabs * product.in.block_rows() + (row & (product.in.block_rows() - 1))) / kPieceRows * piece_bytes;
  }
};

// Up to `count` of the operand's rows from `first` on, which lie in one of its blocks.
SLUICE_DEVICE TokenBlock tokens_from(const ProductArgs& args, int first, int count) {
  TokenBlock tokens(args, first >> args.in.block_shift);
  tokens.begin = first;
  tokens.end = min(max(tokens.end, first), first + count);
  return tokens;
}

// A warp's tiles and tokens.
template <class Shape>
struct Share {
  int part = 0;
  int first_tile;
  int first_token;

  // Blocks that run together cover a few blocks of tokens and many of rows, so that both stay in L2.
  SLUICE_DEVICE explicit Share(const ProductArgs& args) {
    constexpr int kBand = 1024 / Shape::kTokens;
    const int token_blocks = ceil_div(args.tokens, Shape::kTokens);
    const int band_size = kBand * (gridDim.x / token_blocks);
    const int band = blockIdx.x / band_size;
    const int within = blockIdx.x % band_size;
    const int band_blocks = min(kBand, token_blocks - band * kBand);
    first_token = (band * kBand + within % band_blocks) * Shape::kTokens;
    first_tile = within / band_blocks * kWarps * Shape::kTiles;
    while (first_tile >= args.matrix.parts[part].tile_count) {
      first_tile -= round_up(args.matrix.parts[part++].tile_count, kWarps * Shape::kTiles);
    }
    first_tile += warp_index() * Shape::kTiles;
  }
};

// Past the last slab it reads that one again.
template <class Slab, int kTiles>
SLUICE_DEVICE void read_slab(Slab (&weights)[kTiles], const std::byte* const (&tiles)[kTiles], int slab, int slabs,
                             int lane) {
  constexpr TileGeometry kGeometry = Slab::kGeometry;
  constexpr int kPrefetchSlabs = 6;
#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile) {
    weights[tile] = Slab::read(tiles[tile], Slab::place(min(slab, slabs - 1), lane));
    if (slab + kPrefetchSlabs < slabs && lane * 128 < kGeometry.slab_bytes) {
      prefetch_to_l2(tiles[tile] + kGeometry.bytes(slab + kPrefetchSlabs) + lane * 128);
    }
  }
}

// The slabs of the pieces that have tokens, in a ring that all threads fill.
template <int kPieceBytes, int kPieces>
class StagedSlabs {
 public:
  static constexpr int kStageBytes = kPieces * kPieceBytes;

  SLUICE_DEVICE StagedSlabs(const PortableArgs& args, std::byte* memory, const TokenBlock& tokens)
      : args_(args),
        memory_(memory),
        next_(args.piece(tokens.begin, 0, kPieceBytes) + threadIdx.x * 16),
        bytes_(ceil_div(tokens.end - tokens.begin, kPieceRows) * kPieceBytes - threadIdx.x * 16) {
    wait_for_previous_kernel();
#pragma unroll 1
    for (int slab = 0; slab < args.stages - 1; ++slab) fill(slab);
  }

  // By the whole block, for each slab in turn.
  SLUICE_DEVICE const std::byte* take(int slab) {
    if (args_.stages == 2) wait_for_copies<0>();
    wait_for_copies<2>();
    __syncthreads();
    fill(slab + args_.stages - 1);
    return stage(slab);
  }

 private:
  SLUICE_DEVICE std::byte* stage(int slab) const { return memory_ + (slab & (args_.stages - 1)) * kStageBytes; }

  SLUICE_DEVICE void fill(int slab) {
    const int bytes = slab < args_.product.matrix.slabs ? bytes_ : 0;
#pragma unroll
    for (int at = 0; at < kStageBytes; at += kThreads * 16) {
      if (at < bytes) copy_async(stage(slab) + threadIdx.x * 16 + at, next_ + at);
    }
    commit_copies();
    next_ += kPieceBytes / kPieceRows << args_.product.in.block_shift;
  }

  const PortableArgs& args_;
  std::byte* memory_;
  const std::byte* next_;  // this thread's first bytes of the slab to fill
  int bytes_;              // of a slab, from there on
};

template <class Arithmetic, class Slab, int kTiles, int kGroups>
SLUICE_DEVICE void multiply_tiles(auto& staged, const std::byte* const (&tiles)[kTiles], int slabs, int tokens,
                                  Sums (&sums)[kTiles][kGroups]) {
  const int lane = kept(lane_index());
  Slab packed[kTiles];
  read_slab(packed, tiles, 0, slabs, lane);
#pragma unroll 1
  for (int slab = 0; slab < slabs; ++slab) {
    typename Arithmetic::template Weights<Slab> weights[kTiles];
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) weights[tile].decode(packed[tile]);
    read_slab(packed, tiles, slab + 1, slabs, lane);
    const std::byte* stage = staged.take(slab);
#pragma unroll
    for (int piece = 0; piece < kGroups / kPieceGroups; ++piece) {
      if (piece > 0 && piece * kPieceRows >= tokens) break;
      Arithmetic::multiply(weights, stage + piece * Arithmetic::kPieceBytes, sums, piece * kPieceGroups);
    }
  }
}

template <class Arithmetic, class Shape>
__global__ void __launch_bounds__(kThreads, Shape::kBlocksAtOnce)
    gemm_kernel(const __grid_constant__ PortableArgs portable) {
  extern __shared__ __align__(1024) std::byte memory[];
  let_next_kernel_start();
  const ProductArgs& args = portable.product;
  const Share<Shape> share(args);
  const TokenBlock tokens = tokens_from(args, share.first_token, Shape::kTokens);
  if (tokens.empty()) return;
  const Part& part = args.matrix.parts[share.part];
  const std::byte* tiles[Shape::kTiles];
#pragma unroll
  for (int tile = 0; tile < Shape::kTiles; ++tile)
    tiles[tile] = args.matrix.tile(part, min(share.first_tile + tile, part.tile_count - 1), tokens.expert);

  StagedSlabs<Arithmetic::kPieceBytes, Shape::kPieces> staged(portable, memory, tokens);
  if constexpr (Arithmetic::kTakesQuantized) stage_codebook<kThreads>(part);
  Sums sums[Shape::kTiles][Shape::kTokens / 8] = {};
  with_slab_type(part.format, [&]<class Slab>(std::type_identity<Slab>) {
    if constexpr (std::is_same_v<Slab, HalfSlab> ? Arithmetic::kTakesHalves : Arithmetic::kTakesQuantized)
      multiply_tiles<Arithmetic, Slab>(staged, tiles, args.matrix.slabs, tokens.end - tokens.begin, sums);
  });
#pragma unroll
  for (int tile = 0; tile < Shape::kTiles; ++tile)
    write_sums({args, share.part, share.first_tile + tile, tokens}, sums[tile]);
}

template <class Arithmetic, class Shape>
void launch_shape(const Queue& queue, const PortableArgs& args) {
  launch(queue, gemm_kernel<Arithmetic, Shape>,
         {.blocks = dim3(Shape::blocks(args.product)),
          .threads = kThreads,
          .shared_bytes = args.stages * Shape::kPieces * Arithmetic::kPieceBytes + args.product.matrix.codebook_bytes(),
          .needs_l1 = true},
         args);
}

// A large block does the work of eight small ones in the time of five or six, but few of them leave the card idle.
template <class Arithmetic>
void launch_portable(const Queue& queue, const PortableArgs& args) {
  const auto turns = [&](int blocks) { return ceil_div(blocks, queue.gpu.multiprocessors); };
  const ProductArgs& product = args.product;
  if (product.in.block_rows() == kPieceRows || 2 * turns(Small::blocks(product)) < 11 * turns(Large::blocks(product)))
    return launch_shape<Arithmetic, Small>(queue, args);
  launch_shape<Arithmetic, Large>(queue, args);
}

// Four lanes rewrite one slab of a token, which Piece::write(token, pairs) takes as the pairs of each step in mma's
// order.
constexpr int kRewriteSlabs = 4;

template <class Piece>
__global__ void __launch_bounds__(4 * kPieceRows * kRewriteSlabs)
    rewrite_kernel(const __grid_constant__ PortableArgs args) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const int first = blockIdx.x * kPieceRows;
  const int slab = blockIdx.y * kRewriteSlabs + threadIdx.x / (4 * kPieceRows);
  if (slab >= args.product.matrix.slabs || tokens_from(args.product, first, kPieceRows).empty()) return;
  const int token = threadIdx.x / 4 % kPieceRows;
  float2 pairs[kSteps][2];
#pragma unroll
  for (int i = 0; i < 2 * kSteps; ++i) {
    const int column = slab * kSlabColumns + pair_column(lane_index(), i / 2, i % 2 * 2);
    pairs[i / 2][i % 2] = unpack<half>(load<uint32_t>(args.product.in.at(first + token, column)));
  }
  reinterpret_cast<Piece*>(args.piece(first, slab, sizeof(Piece)))->write(token, pairs);
}

template <class Piece>
int64_t rewritten_bytes(int64_t rows, int columns) {
  return round_up(rows, int64_t{kGemmBlockRows}) / kPieceRows * ceil_div(columns, kSlabColumns) * sizeof(Piece);
}

template <class Piece>
void rewrite(const Queue& queue, const PortableArgs& args) {
  const dim3 blocks(ceil_div(args.product.tokens, kPieceRows), ceil_div(args.product.matrix.slabs, kRewriteSlabs));
  launch(queue, rewrite_kernel<Piece>, {.blocks = blocks, .threads = 4 * kPieceRows * kRewriteSlabs}, args);
}

}  // namespace sluice::cuda::gemm_parts
