// Flash attention for prefill. A block takes 16 query rows a warp, where the rows run through the query heads of one KV
// head and then through the tokens, so that any head ratio fills the tile and shares its keys. Four more warps copy
// keys and values into a ring. On Hopper, one tile's softmax runs while the tensor cores mix the values of the tile
// before. Values that are the start of the keys' rows, as in MLA, are mixed from the keys' tile.

#include "backend/cuda/device/ring.cuh"
#include "backend/cuda/ops/attention_copy.cuh"
#include "backend/cuda/ops/attention_tiles.cuh"
#include "base/arithmetic.h"

namespace sluice::cuda {
namespace {

struct PromptArgs {
  AttentionArgs attention;
  int tiles;  // of all sequences and KV heads
};

// The query rows of one tile, and the keys that any of them sees.
struct QueryTile : KeyRange {
  int group;
  NewTokens span;
  int first;
  int lookahead;  // how many keys after its own a row may see

  // The tiles with the most keys go first, so that the launch ends evenly.
  SLUICE_DEVICE QueryTile(const AttentionArgs& args, unsigned index, unsigned tiles, int rows)
      : group(args.heads.queries / args.heads.kv) {
    const unsigned lanes = args.sequences.count * args.heads.kv;
    sequence = index % lanes / args.heads.kv;
    kv_head = index % args.heads.kv;
    span = args.sequences[sequence];
    first = (tiles - 1 - index) / lanes * rows;
    const bool sees_run =
        args.bidirectional || (args.bidirectional_runs != nullptr && args.bidirectional_runs[sequence] != 0);
    lookahead = sees_run ? span.count : 0;
    begin = first_visible(position(0), args.window);
    end = last_key(rows - 1) + 1;
  }

  SLUICE_DEVICE bool has(int row) const { return first + row < span.count * group; }
  SLUICE_DEVICE int position(int row) const { return span.past + min((first + row) / group, span.count - 1); }
  // The last that a row sees.
  SLUICE_DEVICE int last_key(int row) const {
    return span.past + min((first + row) / group + lookahead, span.count - 1);
  }
  SLUICE_DEVICE int head(int row) const { return kv_head * group + (first + row) % group; }
  SLUICE_DEVICE std::byte* element(const Operand& operand, int row, int head_size, int column) const {
    return operand.at(span.first_row + (first + row) / group, head(row) * head_size + column);
  }
};

template <class T>
SLUICE_DEVICE void copy_keys_and_values(const AttentionArgs& args, const QueryTile& tile, Ring& ring) {
  const PageId* table = args.sequences.table(tile.sequence);
  // A tile is announced once the next is on its way.
  Barrier* previous = nullptr;
  const auto announce = [&] {
    publish_shared_writes();
    __syncwarp();
    if (lane_index() == 0) previous->arrive();
  };
  for (int key = round_down(tile.begin, T::kKeys); key < tile.end; key += T::kKeys) {
#pragma unroll 1
    for (int values = 0; values < (values_are_in_keys<T>(args) ? 1 : 2); ++values) {
      ring.fill([&](std::byte* stage, Barrier& filled) {
        copy_tile<T>(stage, values != 0 ? args.cache.values : args.cache.keys, table, tile, key);
        commit_copies();
        wait_for_copies<1>();
        if (previous != nullptr) announce();
        previous = &filled;
      });
    }
  }
  wait_for_copies<0>();
  announce();
}

// Calls visit(row, chunk) for this lane's share of some chunks of the warp's query rows.
template <class T>
SLUICE_DEVICE void for_each_query_chunk(int warp, int first_chunk, int chunks, auto visit) {
  for (int chunk = first_chunk; chunk < first_chunk + chunks; chunk += T::kChunksAtOnce) {
#pragma unroll 4
    for (int row = lane_index() / T::kChunksAtOnce; row < 16; row += 32 / T::kChunksAtOnce)
      visit(16 * warp + row, chunk + lane_index() % T::kChunksAtOnce);
  }
}

// Which keys a warp's rows see.
template <class T>
class Mask {
 public:
  using Scores = typename T::Scores;

  SLUICE_DEVICE Mask(const AttentionArgs& args, const QueryTile& tile, int warp)
      : shared_begin_(first_visible(tile.position(16 * warp + 15), args.window)),
        shared_end_(tile.last_key(16 * warp) + 1) {
    for (int row = 0; row < 2; ++row) {
      const int own = 16 * warp + Scores::row(row);
      last_keys_[row] = tile.last_key(own) - Scores::first_column();
      seen_[row] = tile.last_key(own) + 1 - first_visible(tile.position(own), args.window);
    }
  }

  // For the scores of the keys from `key` on. A key after a row's last has a negative age, which is large as unsigned.
  SLUICE_DEVICE void apply(Scores& scores, int key) const {
    if (key >= shared_begin_ && key + T::kKeys <= shared_end_) return;
    scores.mask(
        [&](int row, int column) { return static_cast<unsigned>(last_keys_[row] - key - column) < seen_[row]; });
  }

 private:
  // Every row of the warp sees the keys between these.
  int shared_begin_;
  int shared_end_;
  int last_keys_[2];  // less the lane's first column
  unsigned seen_[2];  // how many keys
};

template <class T>
SLUICE_DEVICE void attend(const AttentionArgs& args, const QueryTile& tile, std::byte* queries, Ring& ring,
                          int any_warp) {
  const int warp = T::kSplitsHead ? any_warp % T::kRowWarps : any_warp;
  const int first_chunk = T::kSplitsHead ? any_warp / T::kRowWarps * T::kOwnChunks : 0;
  const int own_values = tile_offset<T::kKeys>(0, first_chunk);
  const int size = args.heads.size;
  for_each_query_chunk<T>(warp, 0, first_chunk == 0 ? T::kChunks : 0, [&](int row, int chunk) {
    copy_async(queries + tile_offset<T::kRows>(row, chunk), tile.element(args.queries, row, size, chunk * 8),
               tile.has(row) && chunk * 8 < size);
  });
  commit_copies();
  const ScoreRule rule(args);
  const Mask<T> mask(args, tile, warp);
  RunningSoftmax softmax;
  typename T::Outputs outputs = {};
  typename T::Scores scores = {};
  typename T::Weights weights;
  const auto weigh = [&](int key) {
    if (rule.caps()) scores.map([&](float score) { return rule.cap(score); });
    mask.apply(scores, key);
    softmax.weigh(scores, rule.gain);
  };
  wait_for_copies<0>();
  publish_shared_writes();
  T::share_queries(any_warp);

  int key = round_down(tile.begin, T::kKeys);
  const bool in_keys = values_are_in_keys<T>(args);
  Ring::Lease keys = ring.acquire();
  T::score(scores, queries, keys.data(), warp);
  T::template finish<0>(scores);
  if (!in_keys) keys.release();
  weigh(key);
  scores.template round_to<typename T::Element>(weights);
  for (key += T::kKeys; key < tile.end; key += T::kKeys) {
    const Ring::Lease earlier_values = in_keys ? keys : ring.acquire();
    keys = ring.acquire();
    T::take_turn(any_warp);
    T::score(scores, queries, keys.data(), warp);
    T::mix(outputs, weights, earlier_values.data() + own_values);
    T::end_turn(any_warp);
    T::template finish<1>(scores);
    if (!in_keys) keys.release();
    weigh(key);
    T::template finish<0>(outputs);
    earlier_values.release();
    outputs.scale_rows(softmax.factors);
    scores.template round_to<typename T::Element>(weights);
  }
  const Ring::Lease values = in_keys ? keys : ring.acquire();
  T::mix(outputs, weights, values.data() + own_values);
  T::template finish<0>(outputs);
  values.release();

  // Through the warp's own part of the query tile, so that device memory gets 16-byte stores.
  if constexpr (T::kSplitsHead) {
    sync_first<T::kWarps * 32>();
  } else {
    __syncwarp();
  }
  std::byte* own_part = queries + tile_offset<T::kRows>(0, first_chunk);
#pragma unroll
  for (int own_row = 0; own_row < 2; ++own_row) {
    const int row = 16 * warp + outputs.row(own_row);
    const float sink = sink_weight(args, tile.head(row), softmax.maxima[own_row], rule.gain);
    const float share = 1 / (softmax.total(own_row) + sink);
    outputs.for_each_pair(own_row, [&](float sum, float next, int column) {
      store(own_part + tile_offset<T::kRows>(row, column / 8) + 2 * outputs.first_column(),
            pack_as(args.out_element, sum * share, next * share));
    });
  }
  __syncwarp();
  for_each_query_chunk<T>(warp, first_chunk, T::kOwnChunks, [&](int row, int chunk) {
    if (!tile.has(row) || chunk * 8 >= args.value_size) return;
    store(tile.element(args.out, row, args.value_size, chunk * 8),
          load<uint4>(queries + tile_offset<T::kRows>(row, chunk)));
  });
  if constexpr (T::kSplitsHead) sync_first<T::kWarps * 32>();
  __syncwarp();
}

// The blocks take the tiles in turn, forwards and then backwards, so that each gets about as many keys.
SLUICE_DEVICE unsigned tile_of_turn(unsigned turn) {
  return turn * gridDim.x + (turn % 2 == 0 ? blockIdx.x : gridDim.x - 1 - blockIdx.x);
}

template <class T>
__global__ void __launch_bounds__(T::kWarps * 32 + kCopiers, 1)
    prompt_kernel(const __grid_constant__ PromptArgs prompt) {
  if constexpr (T::kCompiled) {
    extern __shared__ __align__(1024) std::byte memory[];  // the queries, then the ring
    __shared__ Ring::Gates gates[T::kStages];
    static_assert(T::kStages <= T::kWarps + kCopiers / 32);
    let_next_kernel_start();
    const AttentionArgs& args = prompt.attention;
    QueryTile tile(args, blockIdx.x, prompt.tiles, T::kRows);
    const auto next = [&](unsigned turn) {
      if (tile_of_turn(turn) >= prompt.tiles) return false;
      tile = QueryTile(args, tile_of_turn(turn), prompt.tiles, T::kRows);
      return true;
    };
    Ring ring(gates, memory + T::kQueryBytes, T::kStages, T::kStageBytes);
    ring.init(kCopiers / 32, T::kWarps);
    wait_for_previous_kernel();
    unsigned turn = 0;
    if (const int warp = warp_index(); warp >= T::kWarps) {
      T::become_copier();
#pragma unroll 1
      do {
        if (tile.has(0)) copy_keys_and_values<T>(args, tile, ring);
      } while (next(++turn));
    } else {
      T::become_multiplier();
      if (warp >= 4) T::end_turn(warp);
#pragma unroll 1
      do {
        if (tile.has(0)) attend<T>(args, tile, memory, ring, warp);
      } while (next(++turn));
    }
  }
}

template <class T>
void launch_tiles(const Queue& queue, const AttentionArgs& args) {
  const int tiles = ceil_div(args.sequences.tokens * (args.heads.queries / args.heads.kv), T::kRows) *
                    args.sequences.count * args.heads.kv;
  // A block that stays copies a tile's first keys during the tile before. Several sequences may differ so much in
  // length that the card shares their tiles out better.
  const int blocks = args.sequences.count == 1 ? std::min(tiles, queue.gpu.multiprocessors) : tiles;
  launch(queue, prompt_kernel<T>,
         {.blocks = dim3(blocks),
          .threads = T::kWarps * 32 + kCopiers,
          .shared_bytes = T::kQueryBytes + T::kStages * T::kStageBytes},
         PromptArgs{args, tiles});
}

template <class Types, int kWidth>
void launch_width(const Queue& queue, const AttentionArgs& args) {
  if (queue.gpu.wgmma) return launch_tiles<HopperTiles<Types, kWidth>>(queue, args);
  launch_tiles<PortableTiles<Types, kWidth>>(queue, args);
}

template <class Types>
void launch_types(const Queue& queue, const AttentionArgs& args) {
  if (splits_head(args)) return launch_width<Types, kMaxKeySize>(queue, args);
  if (args.heads.size <= 64) return launch_width<Types, 64>(queue, args);
  if (args.heads.size <= 128) return launch_width<Types, 128>(queue, args);
  launch_width<Types, kMaxWholeHeadSize>(queue, args);
}

}  // namespace

void prompt_attention(const Queue& queue, const AttentionArgs& args) {
  with_cache_types(args, [&]<class Types>(Types) { launch_types<Types>(queue, args); });
}

}  // namespace sluice::cuda
