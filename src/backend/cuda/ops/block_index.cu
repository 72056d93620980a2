// StoreBlockKeys and SelectBlocks.

#include <algorithm>
#include <array>

#include "backend/cuda/device/octet.cuh"
#include "backend/cuda/device/scan.cuh"
#include "backend/cuda/ops/earlier_rows.cuh"
#include "backend/cuda/ops/sparse.h"
#include "base/arithmetic.h"

namespace sluice::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = 32 * kWarps;

// What RoPE turns a token by: its row's entries in BlockKeyArgs::turns if it has any, or else `position`.
struct Turning {
  int position;
  int64_t row;  // negative if it is not in the step

  SLUICE_DEVICE int of_pair(const BlockKeyArgs& args, int pair) const {
    if (args.turns == nullptr || row < 0) return position;
    return args.turns[static_cast<int>(args.axes[pair]) * args.rows + row];
  }
};

// By a warp, whose lanes have eight columns each: normalises and rotates a head. `room` is shared memory for one.
SLUICE_DEVICE uint4 finished_head(const BlockKeyArgs& args, Octet x, const Octet& weights, float epsilon,
                                  Turning turning, float* room) {
  const int column = 8 * lane_index();
  const float factor = rsqrtf(across_lanes(x.sum_of_squares(), Plus{}) / args.indexer.size + epsilon);
  __syncwarp();
#pragma unroll
  for (int i = 0; i < 8; ++i) room[column + i] = x[i] * factor * weights[i];
  __syncwarp();
  for (int pair = lane_index(); pair < args.pairs; pair += 32) {
    const int position = turning.of_pair(args, pair);
    float sine, cosine;
    sincosf(static_cast<float>(position) * args.frequencies[pair], &sine, &cosine);
    float& first = room[args.adjacent ? 2 * pair : pair];
    float& second = room[args.adjacent ? 2 * pair + 1 : args.pairs + pair];
    const float turned = (first * cosine - second * sine) * args.magnitude;
    second = (first * sine + second * cosine) * args.magnitude;
    first = turned;
  }
  __syncwarp();
  return load_octet(room + column).packed<half>();
}

// A block takes a token, and a warp a head of it. The key is the last.
__global__ void __launch_bounds__(kThreads) block_keys_kernel(const __grid_constant__ BlockKeyArgs args) {
  __shared__ __align__(16) float rooms[kWarps][kMaxSparseHeadSize];
  let_next_kernel_start();
  const auto [heads, size, block, slot] = args.indexer;
  const int sequence = blockIdx.y;
  const int token = blockIdx.x;
  const NewTokens tokens = args.sequences[sequence];
  const int column = 8 * lane_index();
  const Octet query_weights = load_octet(args.query_norm.weight, column, size);
  const Octet key_weights = load_octet(args.key_norm.weight, column, size);
  if (lane_index() < args.pairs) prefetch_to_l2(args.frequencies + lane_index());
  wait_for_previous_kernel();
  if (token >= tokens.count) return;

  const int position = tokens.past + token;
  const int turned_at = position + (args.sequences.rope_shifts != nullptr ? args.sequences.rope_shifts[sequence] : 0);
  const int64_t row = tokens.first_row + token;
  const int64_t width = (heads + 1) * size;
  float* room = rooms[warp_index()];
  int head = warp_index();
  for (; head < heads; head += blockDim.x / 32) {
    const Octet x = load_octet(args.in + row * width + head * size, column, size);
    const uint4 query = finished_head(args, x, query_weights, args.query_norm.epsilon, {turned_at, row}, room);
    if (column < size) store(args.queries.at(row, head * size + column), query);
  }
  if (head != heads) return;

  const auto in_cache = [&](int at) {
    return args.keys.page(args.sequences.table(sequence), sequence, 0, at).elements(at, column);
  };
  const auto own_key = [&](int back) -> uint4 {
    if (column >= size) return {};
    if (!is_in_step(args.sequences, sequence, token, back)) return load<uint4>(in_cache(position - back));
    return load_octet(args.in + (row - back) * width + heads * size + column).packed<half>();
  };
  uint4 key = own_key(0);
  if ((position + 1) % block == 0) {
    Octet mean{};
#pragma unroll 4
    for (int back = 0; back < block; ++back) {
      const uint4 bits = own_key(back);
      const Octet x = load_octet(reinterpret_cast<const half*>(&bits));
#pragma unroll
      for (int i = 0; i < 8; ++i) mean[i] = fmaf(x[i], 1.0F / block, mean[i]);
    }
    const Turning first{turned_at - block + 1, token >= block - 1 ? row - block + 1 : -1};
    key = finished_head(args, mean, key_weights, args.key_norm.epsilon, first, room);
  }
  if (column < size) store(in_cache(position), key);
}

constexpr int kScoredTokens = 32;  // by one block

// The rows of a step whose scores there is room for.
struct Turn {
  SelectArgs select;
  int first_row = 0;
  int rows = 0;
};

// A warp holds the keys of 16 blocks, and meets a token at a time, whose heads are the product's eight columns. Lanes
// load eight neighbouring elements of keys and queries alike, which only reorders the terms of a sum.
__global__ void __launch_bounds__(kThreads) score_blocks_kernel(const __grid_constant__ Turn turn) {
  constexpr int kPieces = kMaxSparseHeadSize / 32;
  let_next_kernel_start();
  const SelectArgs& args = turn.select;
  const int heads = args.indexer.heads;
  const int size = args.indexer.size;
  const int block = args.indexer.block;
  const int sequence = blockIdx.z;
  const NewTokens tokens = args.sequences[sequence];
  const int offset = turn.first_row - static_cast<int>(tokens.first_row);
  const int first = max(offset, 0) + blockIdx.y * kScoredTokens;
  const int end = min(first + kScoredTokens, min(tokens.count, offset + turn.rows));
  const int begin = max(first, (args.wanted + 1) * block - 1 - tokens.past);  // earlier tokens have no choice to make
  const int complete = begin < end ? (tokens.past + end) / block : 0;
  const int group = lane_index() / 4;
  const int column = lane_index() % 4 * 8;
  const auto key_of = [&](int number) {
    const int position = (min(number, complete - 1) + 1) * block - 1;
    return args.keys.page(args.sequences.table(sequence), sequence, 0, position).elements(position, column);
  };
  const int first_number = (blockIdx.x * kWarps + warp_index()) * 16;
  // Earlier steps wrote nearly all keys, so they can be on their way during the previous kernel.
  for (int at = 8 * column; at < 2 * size && first_number < complete; at += 256) {
    prefetch_to_l2(key_of(first_number + group) - 2 * column + at);
    prefetch_to_l2(key_of(first_number + group + 8) - 2 * column + at);
  }
  wait_for_previous_kernel();

  for (int number = first_number; number < complete; number += gridDim.x * kWarps * 16) {
    const std::byte* top = key_of(number + group);
    const std::byte* bottom = key_of(number + group + 8);
    Fragment keys[2 * kPieces];
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      const bool present = 32 * piece + column < size;
      const uint4 a = present ? load<uint4>(top + 64 * piece) : uint4{};
      const uint4 b = present ? load<uint4>(bottom + 64 * piece) : uint4{};
      keys[2 * piece] = {a.x, b.x, a.y, b.y};
      keys[2 * piece + 1] = {a.z, b.z, a.w, b.w};
    }
    for (int token = begin; token < end; ++token) {
      float scores[2] = {};
      for (int head = group; head - group < heads; head += 8) {
        uint4 queries[kPieces];
#pragma unroll
        for (int piece = 0; piece < kPieces; ++piece) {
          const bool present = head < heads && 32 * piece + column < size;
          queries[piece] =
              present ? load<uint4>(args.queries.at(tokens.first_row + token, head * size + 32 * piece + column))
                      : uint4{};
        }
        Sums sums{};
#pragma unroll
        for (int piece = 0; piece < kPieces; ++piece) {
          if (32 * piece >= size) break;
          mma(sums, keys[2 * piece], queries[piece].x, queries[piece].y);
          mma(sums, keys[2 * piece + 1], queries[piece].z, queries[piece].w);
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) scores[i / 2] += sums[i] > 0 ? sums[i] : 0;
      }
      float* row = args.scores + int64_t{token - offset} * args.score_pitch;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const float score = across_lanes(scores[i], Plus{}, 1, 4);
        if (column == 0 && number + group + 8 * i < complete) row[number + group + 8 * i] = score;
      }
    }
  }
}

constexpr int kChoosers = 1024;  // threads

// A block takes a row. Its scores are not negative, so their bits sort as they do, and
// the least score to keep is found 11 bits at a time (a radix select).
__global__ void __launch_bounds__(kChoosers) choose_blocks_kernel(const __grid_constant__ Turn turn) {
  constexpr int kDigitBits = 11;
  constexpr int kBins = 1 << kDigitBits;
  constexpr int kOwnBins = kBins / kChoosers;
  __shared__ int counts[kBins];
  __shared__ uint32_t cut;  // its digits so far
  __shared__ int ties;      // how many to keep of those that have these digits
  let_next_kernel_start();
  const SelectArgs& args = turn.select;
  const int64_t row = turn.first_row + blockIdx.x;
  const int complete = (args.positions[row] + 1) / args.indexer.block;
  float* out = args.out + row * args.wanted;
  wait_for_previous_kernel();
  if (complete <= args.wanted) {
    for (int number = threadIdx.x; number < args.wanted; number += kChoosers) out[number] = static_cast<float>(number);
    return;
  }

  const float* scores = args.scores + int64_t{blockIdx.x} * args.score_pitch;
  // Calls visit(number, bits) for the four scores from `first`, then those from first + stride, and so on below `end`.
  const auto for_each_score = [&](int first, int stride, int end, auto visit) {
    constexpr int kQuads = 4;  // in flight
#pragma unroll 1
    for (; first < end; first += kQuads * stride) {
      std::array<uint32_t, 4> bits[kQuads];
#pragma unroll
      for (int quad = 0; quad < kQuads; ++quad) {
        if (first + quad * stride < end)
          bits[quad] = bits_as<std::array<uint32_t, 4>>(load<uint4>(scores + first + quad * stride));
      }
#pragma unroll
      for (int i = 0; i < 4 * kQuads; ++i) {
        if (const int number = first + i / 4 * stride + i % 4; number < end) visit(number, bits[i / 4][i % 4]);
      }
    }
  };

  uint32_t least = 0;
  int wanted = args.wanted;
#pragma unroll 1
  for (int known = 31; known > 0;) {  // the bits from here up
    const int shift = max(known - kDigitBits, 0);
    for (int bin = threadIdx.x; bin < kBins; bin += kChoosers) counts[bin] = 0;
    __syncthreads();
    for_each_score(4 * threadIdx.x, 4 * kChoosers, complete, [&](int /*number*/, uint32_t bits) {
      if (bits >> known == least >> known) atomicAdd(&counts[(bits - least) >> shift], 1);
    });
    __syncthreads();
    const int top = kBins - 1 - kOwnBins * threadIdx.x;
    int own = 0;
#pragma unroll
    for (int i = 0; i < kOwnBins; ++i) own += counts[top - i];
    int above = sum_before(own);
#pragma unroll
    for (int i = 0; i < kOwnBins; ++i) {
      if (above < wanted && above + counts[top - i] >= wanted) {
        cut = least | (top - i) << shift;
        ties = wanted - above;
      }
      above += counts[top - i];
    }
    __syncthreads();
    least = cut;
    wanted = ties;
    known = shift;
  }

  // A thread lists a stretch of the blocks.
  const int stretch = round_up(ceil_div(complete, kChoosers), 4);
  const int begin = threadIdx.x * stretch;
  const int end = min(complete, begin + stretch);
  uint32_t higher = 0;
  uint32_t equal = 0;
  for_each_score(begin, 4, end, [&](int /*number*/, uint32_t bits) {
    higher += bits > least ? 1 : 0;
    equal += bits == least ? 1 : 0;
  });
  const uint64_t before = sum_before(uint64_t{equal} << 32 | higher);
  const int ties_before = min(static_cast<int>(before >> 32), wanted);
  int to = static_cast<int>(static_cast<uint32_t>(before)) + ties_before;
  wanted -= ties_before;
  for_each_score(begin, 4, end, [&](int number, uint32_t bits) {
    const bool is_kept = bits > least || (bits == least && wanted > 0);
    wanted -= bits == least ? 1 : 0;
    if (is_kept) out[to++] = static_cast<float>(number);
  });
}

}  // namespace

void store_block_keys(const Queue& queue, const BlockKeyArgs& args) {
  launch(queue, block_keys_kernel,
         {.blocks = dim3(args.sequences.tokens, args.sequences.count),
          .threads = 32 * std::min(args.indexer.heads + 1, kWarps)},
         args);
}

void select_blocks(const Queue& queue, const SelectArgs& args) {
  for (int first = 0; first < args.rows; first += args.score_rows) {
    const Turn turn{args, first, std::min(args.score_rows, args.rows - first)};
    const int token_groups = ceil_div(std::min(turn.rows, args.sequences.tokens), kScoredTokens);
    const int across = std::clamp(4 * queue.gpu.multiprocessors / (token_groups * args.sequences.count), 1,
                                  std::min(ceil_div(args.score_pitch, kWarps * 16), queue.gpu.multiprocessors));
    launch(queue, score_blocks_kernel,
           {.blocks = dim3(across, token_groups, args.sequences.count), .threads = kThreads}, turn);
    launch(queue, choose_blocks_kernel, {.blocks = dim3(turn.rows), .threads = kChoosers}, turn);
  }
}

}  // namespace sluice::cuda
