// Attention to chosen blocks. Tokens choose differently, so a block of threads takes one token, with the heads that
// share a KV head as the rows of its products. It gathers keys and values into shared memory a tile at a time. Its
// warps share out a tile's keys to score them, and then the values' columns.

#include <algorithm>

#include "backend/cuda/ops/attention.cuh"
#include "backend/cuda/ops/sparse.h"
#include "base/arithmetic.h"

namespace sluice::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = 32 * kWarps;
constexpr int kTeamHeads = 16;
constexpr int kTileKeys = 8 * kWarps;
constexpr int kListedKeys = 512;                        // whose places are looked up together
constexpr int kRowBytes = 2 * kMaxSparseHeadSize + 16;  // the padding spreads a column over the banks
constexpr int kOwnColumns = kMaxSparseHeadSize / kWarps;
constexpr int kMostSegments = 36;
// A segment's sums for a head, and then its largest score and the sum of its weights.
constexpr int kPartialFloats = kMaxSparseHeadSize + 2;

struct Args {
  AttentionArgs attention;
  BlockChoice choice;
  int teams = 0;         // for each KV head
  int segment_keys = 0;  // of a generated token; 0: a prompt's token is taken whole
};

// The keys that a token sees, numbered from 0: those of its chosen blocks, and then the last ones.
struct SeenKeys {
  int complete;
  int chosen;
  int count;

  SLUICE_DEVICE SeenKeys(const BlockChoice& choice, int position)
      : complete(round_down(position + 1, choice.block)),
        chosen(min(complete, choice.count * choice.block)),
        count(chosen + position + 1 - complete) {}
};

int segment_keys(const BlockChoice& choice) {
  return round_up(ceil_div(choice.most_keys(), kMostSegments), 2 * kTileKeys);
}

SLUICE_DEVICE float* partial_of(const Args& args, int64_t row, int head, int segment) {
  return args.choice.partials +
         ((row * args.attention.heads.queries + head) * kMostSegments + segment) * kPartialFloats;
}

// Starts to fill a tile. `places` has each key's page and its position in that, or -1 for a row of zeros.
template <class Types>
SLUICE_DEVICE void gather(const HeadCache& cache, int kv_head, const int* places, std::byte* tile) {
  const int key = threadIdx.x / 4;
  const int place = max(places[key], 0);
  const bool present = places[key] >= 0;
  const PageRows page{cache.data + place / kPageTokens * cache.outer_stride + kv_head * cache.head_stride, cache.size};
  std::byte* row = tile + key * kRowBytes;
  const auto for_each_octet = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < kMaxSparseHeadSize / 32; ++i) {
      if (32 * i < cache.size) visit(i, 32 * i + threadIdx.x % 4 * 8);
    }
  };
  if (!cache.quantized) {
    const std::byte* from = page.elements(place, 0) + threadIdx.x % 4 * 16;
    for_each_octet([&](int i, int column) { copy_async(row + 2 * column, from + 64 * i, present); });
  } else {
    QuantizedOctet octets[kMaxSparseHeadSize / 32];
    for_each_octet([&](int i, int column) {
      if (present) octets[i] = QuantizedOctet::read(page, Types::nibbles(cache), place, column);
    });
    for_each_octet([&](int i, int column) {
      store(row + 2 * column, octets[i].template widen<typename Types::Element>(Types::nibbles(cache)));
    });
  }
}

// The grid is tokens or segments, by teams of heads, by sequences.
template <class Types>
__global__ void __launch_bounds__(kThreads, 3) sparse_attention_kernel(const __grid_constant__ Args args) {
  using Element = typename Types::Element;
  __shared__ __align__(16) std::byte keys[kTileKeys * kRowBytes];
  __shared__ __align__(16) std::byte values[kTileKeys * kRowBytes];
  __shared__ __align__(16) std::byte staged_queries[kTeamHeads * kRowBytes];
  __shared__ float4 tile_scores[kWarps][32];
  __shared__ int places[kListedKeys];
  let_next_kernel_start();
  const AttentionArgs& attention = args.attention;
  const BlockChoice& choice = args.choice;
  const int size = attention.heads.size;
  const bool is_split = args.segment_keys > 0;
  const NewTokens tokens = attention.sequences[blockIdx.z];
  const PageId* table = attention.sequences.table(blockIdx.z);
  const int token = is_split ? 0 : blockIdx.x;
  const int64_t row = tokens.first_row + token;
  const SeenKeys seen(choice, tokens.past + token);
  const int begin = is_split ? blockIdx.x * args.segment_keys : 0;
  const int end = is_split ? min(begin + args.segment_keys, seen.count) : seen.count;
  const int ratio = attention.heads.queries / attention.heads.kv;
  const int kv_head = blockIdx.y / args.teams;
  const int first_head = kv_head * ratio + blockIdx.y % args.teams * kTeamHeads;
  const int heads = min(kTeamHeads, (kv_head + 1) * ratio - first_head);
  const int warp = warp_index();
  const int lane = lane_index();
  wait_for_previous_kernel();
  if (token >= tokens.count || begin >= end || (!is_split && tokens.past + token < choice.most_keys())) return;

  const int own_head = threadIdx.x / 8;
#pragma unroll 1
  for (int column = threadIdx.x % 8 * 8; column < size; column += 64) {
    copy_async(staged_queries + own_head * kRowBytes + 2 * column,
               attention.queries.at(row, (first_head + min(own_head, heads - 1)) * size + column));
  }
  commit_copies();
  const float gain = attention.scale * kLog2E;
  RunningSoftmax softmax;
  SumTile<kOwnColumns> sums{};  // each 16 columns follow those of the other warps

  for (int listed = begin; listed < end; listed += kListedKeys) {
    const int count = min(kListedKeys, end - listed);
#pragma unroll 1
    for (int at = threadIdx.x; at < round_up(count, kTileKeys); at += kThreads) {
      const int key = listed + at;
      const int position =
          key >= min(seen.chosen, end)
              ? seen.complete + key - seen.chosen
              : static_cast<int>(choice.numbers[row * choice.count + key / choice.block]) * choice.block +
                    key % choice.block;
      places[at] = at < count ? table[position / kPageTokens] * kPageTokens + position % kPageTokens : -1;
    }
    __syncthreads();
    const auto fetch = [&](const HeadCache& cache, int first, std::byte* tile) {
      if (first < count) gather<Types>(cache, kv_head, places + first, tile);
      commit_copies();
    };
    fetch(attention.cache.keys, 0, keys);
    fetch(attention.cache.values, 0, values);
    wait_for_copies<2>();
    __syncthreads();
    Fragment queries[kMaxSparseHeadSize / 16];
#pragma unroll
    for (int i = 0; i < kMaxSparseHeadSize / 16; ++i)
      queries[i] = load_matrices(staged_queries + lane % 16 * kRowBytes + 32 * i + lane / 16 * 16);

    for (int first = 0; first < count; first += kTileKeys) {
      wait_for_copies<1>();
      __syncthreads();
      Sums own[2] = {};
#pragma unroll
      for (int piece = 0; piece < kMaxSparseHeadSize / 32; ++piece) {
        if (32 * piece >= size) break;
        const Fragment b = load_matrices(keys + (8 * warp + lane % 8) * kRowBytes + 64 * piece + lane / 8 * 16);
        mma<Element>(own[0], queries[2 * piece], b.pairs[0], b.pairs[1]);
        mma<Element>(own[1], queries[2 * piece + 1], b.pairs[2], b.pairs[3]);
      }
      tile_scores[warp][lane] = {own[0][0] + own[1][0], own[0][1] + own[1][1], own[0][2] + own[1][2],
                                 own[0][3] + own[1][3]};
      __syncthreads();
      fetch(attention.cache.keys, first + kTileKeys, keys);

      SumTile<kTileKeys> scores;
#pragma unroll
      for (int group = 0; group < kWarps; ++group) {
        const float4 four = tile_scores[group][lane];
        scores.groups[group][0] = four.x;
        scores.groups[group][1] = four.y;
        scores.groups[group][2] = four.z;
        scores.groups[group][3] = four.w;
      }
      scores.mask([&](int /*own_row*/, int column) { return first + scores.first_column() + column < count; });
      softmax.weigh(scores, gain);
      sums.scale_rows(softmax.factors);
      Fragment weights[kTileKeys / 16];
      scores.template round_to<Element>(weights);
      wait_for_copies<1>();
      __syncthreads();
#pragma unroll
      for (int piece = 0; piece < kOwnColumns / 16; ++piece) {
        const int column = (piece * kWarps + warp) * 16;
        if (column >= size) break;
#pragma unroll
        for (int half_tile = 0; half_tile < kTileKeys / 16; ++half_tile) {
          const Fragment b =
              load_matrices_transposed(values + (16 * half_tile + lane % 16) * kRowBytes + 2 * column + lane / 16 * 16);
          mma<Element>(sums.groups[2 * piece], weights[half_tile], b.pairs[0], b.pairs[1]);
          mma<Element>(sums.groups[2 * piece + 1], weights[half_tile], b.pairs[2], b.pairs[3]);
        }
      }
      __syncthreads();
      fetch(attention.cache.values, first + kTileKeys, values);
    }
  }

#pragma unroll
  for (int own_row = 0; own_row < 2; ++own_row) {
    const float total = softmax.total(own_row);
    const int head = first_head + sums.row(own_row);
    if (sums.row(own_row) >= heads) continue;
    const int first_column = 16 * warp + sums.first_column();
    const auto for_each_pair = [&](auto visit) {
      sums.for_each_pair(own_row, [&](float x, float next, int own_column) {
        const int offset = own_column / 16 * 16 * kWarps + own_column % 16;
        if (first_column + offset < size) visit(offset, x, next);
      });
    };
    if (is_split) {
      float* partial = partial_of(args, row, head, blockIdx.x);
      if (first_column == 0) store(partial + kMaxSparseHeadSize, float2{softmax.maxima[own_row].largest, total});
      for_each_pair([&](int offset, float x, float next) { store(partial + first_column + offset, float2{x, next}); });
      continue;
    }
    const float share = __frcp_rn(total);
    for_each_pair([&](int offset, float x, float next) {
      store(attention.out.at(row, head * size + first_column + offset),
            pack_as(attention.out_element, x * share, next * share));
    });
  }
}

// A block takes one head of one token, and a thread two columns.
__global__ void __launch_bounds__(kMaxSparseHeadSize / 2) sparse_merge_kernel(const __grid_constant__ Args args) {
  __shared__ __align__(16) float shares[64];
  let_next_kernel_start();
  const AttentionArgs& attention = args.attention;
  const NewTokens tokens = attention.sequences[blockIdx.y];
  // A padding row has none and gets zeros, so that nothing after it meets a NaN.
  const int segments = tokens.count > 0 ? ceil_div(SeenKeys(args.choice, tokens.past).count, args.segment_keys) : 0;
  const int column = 2 * threadIdx.x;
  const float* partials = partial_of(args, blockIdx.y, blockIdx.x, 0);
  std::byte* out = attention.out.at(blockIdx.y, blockIdx.x * attention.heads.size + column);
  wait_for_previous_kernel();

  const auto read = [&](int segment, int at, float2 otherwise) {
    return segment < segments ? __ldcg(reinterpret_cast<const float2*>(partials + segment * kPartialFloats + at))
                              : otherwise;
  };
  const float2 low = read(lane_index(), kMaxSparseHeadSize, {-INFINITY, 0});
  const float2 high = read(lane_index() + 32, kMaxSparseHeadSize, {-INFINITY, 0});
  float2 sums[kMostSegments];
#pragma unroll
  for (int segment = 0; segment < kMostSegments; ++segment) sums[segment] = read(segment, column, {});
  const RunningMax maximum{across_lanes(fmaxf(low.x, high.x), Max{})};
  const float low_weight = maximum.weight(low.x, attention.scale * kLog2E);
  const float high_weight = maximum.weight(high.x, attention.scale * kLog2E);
  const float total = across_lanes(fmaf(low_weight, low.y, high_weight * high.y), Plus{});
  if (threadIdx.x < 32) {
    shares[threadIdx.x] = segments > 0 ? __fdividef(low_weight, total) : 0;
    shares[threadIdx.x + 32] = segments > 0 ? __fdividef(high_weight, total) : 0;
  }
  __syncthreads();
  float2 sum{};
#pragma unroll
  for (int segment = 0; segment < kMostSegments; ++segment)
    sum = {fmaf(sums[segment].x, shares[segment], sum.x), fmaf(sums[segment].y, shares[segment], sum.y)};
  if (column < attention.heads.size) store(out, pack_as(attention.out_element, sum.x, sum.y));
}

Args launch_teams(const Queue& queue, const AttentionArgs& attention, const BlockChoice& choice, int keys, int across) {
  const Heads& heads = attention.heads;
  const Args args{attention, choice, ceil_div(heads.queries / heads.kv, kTeamHeads), keys};
  with_cache_types(attention, [&]<class Types>(Types) {
    launch(queue, sparse_attention_kernel<Types>,
           {.blocks = dim3(across, heads.kv * args.teams, attention.sequences.count), .threads = kThreads}, args);
  });
  return args;
}

}  // namespace

int64_t BlockChoice::partial_bytes(const Heads& heads, int tokens) const {
  return int64_t{tokens} * heads.queries * kMostSegments * kPartialFloats * 4;
}

// Early tokens see every key, and the dense kernel reads those once for many of them.
void sparse_prompt_attention(const Queue& queue, const AttentionArgs& args, const BlockChoice& choice) {
  AttentionArgs dense = args;
  dense.sequences.capacity = std::min(args.sequences.capacity, choice.most_keys());
  dense.sequences.tokens = std::min(args.sequences.tokens, choice.most_keys());
  prompt_attention(queue, dense);
  if (args.sequences.capacity > choice.most_keys()) launch_teams(queue, args, choice, 0, args.sequences.tokens);
}

void sparse_decode_attention(const Queue& queue, const AttentionArgs& attention, const BlockChoice& choice) {
  const int keys = segment_keys(choice);
  const Args args = launch_teams(queue, attention, choice, keys, ceil_div(choice.most_keys(), keys));
  launch(queue, sparse_merge_kernel,
         {.blocks = dim3(attention.heads.queries, attention.sequences.count), .threads = kMaxSparseHeadSize / 2}, args);
}

}  // namespace sluice::cuda
