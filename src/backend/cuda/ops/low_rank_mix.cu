// The two products of a hyper-connection for generated tokens. One matrix has few rows and the other few columns, which
// would leave the GEMV's blocks idle. So here the first is split along its columns, and the second kernel adds up those
// parts, applies the SiLU, and mixes the streams in its epilogue. A block has all of its weights in shared memory
// before the previous kernel ends, and takes up to eight tokens. A step waits for each instruction after that, so the
// work is spread over many threads, and their addresses are worked out beforehand.

#include <algorithm>

#include "backend/cuda/ops/elementwise.cuh"
#include "backend/cuda/ops/streams.h"
#include "backend/cuda/weights/slab.cuh"
#include "base/arithmetic.h"

namespace sluice::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = 32 * kWarps;
constexpr int kTokens = 8;
constexpr int kMostSplits = 6;
constexpr int kStaticBytes = 6400;  // of shared memory, in either kernel

struct Args {
  LowRankMixArgs mix;
  int rows = 0;  // of activations in shared memory: a power of two up to kTokens
  int split_slabs = 0;
  int splits = 0;
  int pitch = 0;  // of the partial sums: [token][split][pitch]
};

SLUICE_DEVICE void copy_by(int threads, int thread, std::byte* to, const std::byte* from, int bytes) {
#pragma unroll 4
  for (int at = thread * 16; at < bytes; at += threads * 16) copy_async(to + at, from + at);
}

SLUICE_DEVICE void await_copies() {
  commit_copies();
  wait_for_copies<0>();
  __syncthreads();
}

// Keeps the compiler from working the address out later, where it is used.
template <class T>
SLUICE_DEVICE T* settled(T* address) {
  asm volatile("" : "+l"(address));
  return address;
}

// Calls add(slab, its sums) for the slabs first, first + stride and so on, below `end`.
SLUICE_DEVICE void multiply(const Part& part, const std::byte* tile, const std::byte* activations, int rows, int first,
                            int stride, int end, auto add) {
  const int lane = lane_index();
  with_slab_type(part.format, [&]<class Slab>(std::type_identity<Slab>) {
#pragma unroll 1
    for (int slab = first; slab < end; slab += stride) {
      const Slab weights = Slab::read(tile, Slab::place(slab, lane));
      Sums sums{};
#pragma unroll
      for (int step = 0; step < kSteps; step += 2) {
        const Fragment b = load_matrices(activations + slab * rows * kSlabRowBytes +
                                         swizzled(lane % 8 & (rows - 1), 2 * step + lane / 8));
        mma(sums, weights.fragment(step), b.pairs[0], b.pairs[1]);
        mma(sums, weights.fragment(step + 1), b.pairs[2], b.pairs[3]);
      }
      add(slab, sums);
    }
  });
}

// Where a tile's sum for a row and a token is, among the four of each lane.
SLUICE_DEVICE int sum_index(int row, int token) { return (row % 8 * 4 + token / 2) * 4 + row / 8 * 2 + token % 2; }

// The grid is tiles by splits by groups of tokens.
__global__ void __launch_bounds__(kThreads) low_rank_down_kernel(const __grid_constant__ Args args) {
  extern __shared__ __align__(128) std::byte memory[];  // activations, weights, a codebook
  __shared__ __align__(16) float of_warp[kWarps][kTileRows * kTokens];
  let_next_kernel_start();
  const LowRankMixArgs& mix = args.mix;
  const int first_tiles = mix.down.parts[0].tile_count;
  const bool is_first = static_cast<int>(blockIdx.x) < first_tiles;
  const Part& part = mix.down.parts[is_first ? 0 : 1];
  const int first_slab = blockIdx.y * args.split_slabs;
  const int slabs = min(args.split_slabs, mix.down.slabs - first_slab);
  const int first_token = blockIdx.z * kTokens;
  const int tokens = min(kTokens, mix.shape.tokens - first_token);
  std::byte* weights = memory + args.split_slabs * args.rows * kSlabRowBytes;
  const std::byte* tile = mix.down.tile(part, blockIdx.x - (is_first ? 0 : first_tiles));
  copy_by(kThreads, threadIdx.x, weights, tile + part.geometry.bytes(first_slab), part.geometry.bytes(slabs));
  stage_codebook<kThreads>(part);

  // These rows of a slab lie together in the operand, and have the same swizzle here.
  const int chunks = 8 * args.rows;
  const int own_slab = threadIdx.x / chunks;
  const int slab_stride = kThreads / chunks;
  const std::byte* from =
      settled(mix.in.at(first_token, (first_slab + own_slab) * kSlabColumns) + threadIdx.x % chunks * 16);
  const int row = threadIdx.x % kTileRows;
  const int token = threadIdx.x / kTileRows;
  float* partial = settled(mix.partials + (int64_t{first_token + token} * args.splits + blockIdx.y) * args.pitch +
                           blockIdx.x * kTileRows + row);
  const float scale = part.scale * mix.in_scale;
  const int warp = warp_index();
  wait_for_previous_kernel();

  std::byte* to = memory + threadIdx.x * 16;
#pragma unroll 1
  for (int slab = own_slab; slab < slabs;
       slab += slab_stride, to += kThreads * 16, from += slab_stride * mix.in.slab_bytes())
    copy_async(to, from);
  await_copies();
  float4 sums{};
  multiply(part, weights, memory, args.rows, warp, kWarps, slabs, [&](int /*slab*/, const Sums& more) {
    sums = {sums.x + more[0], sums.y + more[1], sums.z + more[2], sums.w + more[3]};
  });
  store(&of_warp[warp][4 * lane_index()], sums);
  __syncthreads();
  if (token >= tokens) return;
  float total = 0;
#pragma unroll
  for (const auto& share : of_warp) total += share[sum_index(row, token)];
  *partial = total * scale;
}

// Two neighbouring products of some tokens, each summed over the splits.
template <int kCount>
struct Totals {
  float2 of_token[kCount] = {};

  SLUICE_DEVICE Totals(const Args& args, const float* partials, int tokens) {
#pragma unroll
    for (int token = 0; token < kCount; ++token) {
#pragma unroll
      for (int split = 0; split < kMostSplits; ++split) {
        const bool present = token < tokens && split < args.splits;
        const float2 share =
            present ? __ldcg(reinterpret_cast<const float2*>(partials + (token * args.splits + split) * args.pitch))
                    : float2{};
        of_token[token] = {of_token[token].x + share.x, of_token[token].y + share.y};
      }
    }
  }
};

// By a warp: writes SiLU(down * in) of some tokens into a slab of activations, each with the power of two that suits
// it. A lane beyond the rank has no tokens to read.
template <int kCount>
SLUICE_DEVICE void stage_low_rank(const Args& args, const float* partials, int tokens_to_read, int first_token,
                                  std::byte* slab, float* scales) {
  const Totals<kCount> totals(args, partials, tokens_to_read);
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const int token = first_token + i;
    if (token >= args.rows) break;
    const float x = sigmoid_share(totals.of_token[i].x, totals.of_token[i].x);
    const float y = sigmoid_share(totals.of_token[i].y, totals.of_token[i].y);
    const int shift =
        shift_for_f16(__uint_as_float(__reduce_max_sync(kAllLanes, __float_as_uint(fmaxf(fabsf(x), fabsf(y))))));
    store(slab + swizzled(token, lane_index() / 4) + lane_index() % 4 * 4,
          pack<half>(x * power_of_two(shift), y * power_of_two(shift)));
    scales[token] = power_of_two(-shift);
  }
}

// A warp has 16 columns of one stream, and a block those of all streams for as many columns as its warps allow.
__global__ void __launch_bounds__(kThreads) low_rank_up_kernel(const __grid_constant__ Args args) {
  extern __shared__ __align__(128) std::byte memory[];  // activations, weights, a codebook
  __shared__ __align__(16) float of_warp[kWarps][kTileRows * kTokens];
  __shared__ __align__(16) half inputs[kWarps][kTokens][kTileRows];
  __shared__ __align__(8) float scales[kWarps][kTokens];  // by slab
  let_next_kernel_start();
  const LowRankMixArgs& mix = args.mix;
  const Part& part = mix.up.parts[0];
  const int streams = mix.shape.streams;
  const int width = mix.shape.width;
  const int warp = warp_index();
  const int lane = lane_index();
  const int block_columns = kWarps / streams * kTileRows;
  const int own_column = warp / streams * kTileRows;  // within the block's
  const bool has_tile = own_column < block_columns && blockIdx.x * block_columns + own_column < width;
  const int first_row = warp % streams * width + blockIdx.x * block_columns + own_column;
  const int first_token = blockIdx.y * kTokens;
  const int tokens = min(kTokens, mix.shape.tokens - first_token);
  const int tile_bytes = part.geometry.bytes(mix.up.slabs);
  std::byte* weights = memory + mix.up.slabs * args.rows * kSlabRowBytes + warp * tile_bytes;
  if (has_tile) copy_by(32, lane, weights, mix.up.tile(part, first_row / kTileRows), tile_bytes);
  stage_codebook<kThreads>(part);

  const int rank = mix.down.parts[mix.down.part_count - 1].tile_count * kTileRows;
  const int token_floats = args.splits * args.pitch;
  const float* partials = mix.partials + int64_t{first_token} * token_floats;
  const float* own_partials = settled(partials + args.pitch - rank + 2 * threadIdx.x);
  const int tokens_to_read = 2 * static_cast<int>(threadIdx.x) < rank ? tokens : 0;
  const std::byte* own_input = settled(mix.in.at(first_token + lane / 2, first_row + lane % 2 * 8));
  const int out_column = threadIdx.x % block_columns;
  const int token_stride = kept(kThreads / block_columns);
  const int out_token = kept(blockIdx.x * block_columns + out_column < width ? threadIdx.x / block_columns : kTokens);
  float* out = settled(mix.out + int64_t{first_token} * width + blockIdx.x * block_columns + out_column);
  const float out_scale = __uint_as_float(kept(__float_as_uint(mix.in_scale / streams)));
  wait_for_previous_kernel();

  if (has_tile && lane / 2 < tokens) copy_async(&inputs[warp][lane / 2][lane % 2 * 8], own_input);
  if (warp < mix.up.slabs) {
    std::byte* slab = memory + warp * args.rows * kSlabRowBytes;
    if (tokens == 1) stage_low_rank<1>(args, own_partials, tokens_to_read, 0, slab, scales[warp]);
#pragma unroll 1
    for (int token = 0; token < tokens && tokens > 1; token += 4)
      stage_low_rank<4>(args, own_partials + token * token_floats, tokens_to_read - token, token, slab, scales[warp]);
  }
  // The last warp is the one most likely to be free.
  if (warp == kWarps - 1 && blockIdx.x == 0 && mix.writes != nullptr && lane / 4 < tokens) {
    const int stream = lane % 4 * 2;
    const float2 total = Totals<1>(args, partials + lane / 4 * token_floats + stream, 1).of_token[0];
    float* writes = mix.writes + (first_token + lane / 4) * streams + stream;
    if (stream < streams) writes[0] = total.x;
    if (stream + 1 < streams) writes[1] = total.y;
  }
  await_copies();
  float4 sums{};
  multiply(part, weights, memory, args.rows, 0, 1, has_tile ? mix.up.slabs : 0, [&](int slab, const Sums& more) {
    const float2 scale = load<float2>(&scales[slab][lane % 4 * 2]);
    sums = {fmaf(more[0], scale.x, sums.x), fmaf(more[1], scale.y, sums.y), fmaf(more[2], scale.x, sums.z),
            fmaf(more[3], scale.y, sums.w)};
  });
  store(&of_warp[warp][4 * lane], sums);
  __syncthreads();

  const int row = out_column % kTileRows;
#pragma unroll 1
  for (int token = out_token; token < tokens; token += token_stride) {
    float total = 0;
#pragma unroll 1
    for (int from = out_column / kTileRows * streams, end = from + streams; from < end; ++from)
      total += sigmoid_share(__half2float(inputs[from][token][row]), of_warp[from][sum_index(row, token)] * part.scale);
    out[token * width] = total * out_scale;
  }
}

int split_slabs(const Matrix& down) { return round_up(ceil_div(down.slabs, kMostSplits), kSpanSlabs); }

int down_shared_bytes(const Matrix& down, int rows) {
  int weights = 0;
  for (int index = 0; index < down.part_count; ++index)
    weights = std::max(weights, down.parts[index].geometry.bytes(split_slabs(down)));
  return split_slabs(down) * rows * kSlabRowBytes + weights + down.codebook_bytes();
}

int up_shared_bytes(const Matrix& up, int rows) {
  return up.slabs * rows * kSlabRowBytes + kWarps * up.parts[0].geometry.bytes(up.slabs) + up.codebook_bytes();
}

}  // namespace

bool LowRankMixArgs::is_supported(const Gpu& gpu) const {
  return shape.streams <= kWarps && shape.width % kTileRows == 0 && up.slabs <= kWarps &&
         std::max(down_shared_bytes(down, kTokens), up_shared_bytes(up, kTokens)) + kStaticBytes <= gpu.shared_bytes;
}

int64_t LowRankMixArgs::partial_bytes(int tokens) const {
  return int64_t{tokens} * kMostSplits * down.tile_count() * kTileRows * 4;
}

void low_rank_mix(const Queue& queue, const LowRankMixArgs& mix) {
  const auto [streams, width, tokens] = mix.shape;
  const Args args{.mix = mix,
                  .rows = std::min(mix.in.block_rows(), kTokens),
                  .split_slabs = split_slabs(mix.down),
                  .splits = ceil_div(mix.down.slabs, split_slabs(mix.down)),
                  .pitch = mix.down.tile_count() * kTileRows};
  const int groups = ceil_div(tokens, kTokens);
  launch(queue, low_rank_down_kernel,
         {.blocks = dim3(mix.down.tile_count(), args.splits, groups),
          .threads = kThreads,
          .shared_bytes = down_shared_bytes(mix.down, args.rows)},
         args);
  launch(queue, low_rank_up_kernel,
         {.blocks = dim3(ceil_div(width, kWarps / streams * kTileRows), groups),
          .threads = kThreads,
          .shared_bytes = up_shared_bytes(mix.up, args.rows)},
         args);
}

}  // namespace sluice::cuda
