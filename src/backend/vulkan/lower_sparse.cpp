// Sparse attention: the blocks' keys, the choice among them, and attention to those chosen.

#include <algorithm>

#include "backend/vulkan/lowering.h"
#include "base/error.h"

namespace sluice::vulkan {
namespace {

constexpr int kTileKeys = 64;  // one a thread
constexpr int kMostHeadSize = 8 * kTileKeys;

struct BlockKeyArguments {
  PageTables tables;
  Address source, queries, rows, keys, turns, query_norm, key_norm;
  int heads, block, pairs, adjacent;
  float magnitude, query_epsilon, key_epsilon;
};

struct SelectArguments {
  PageTables tables;
  Address queries, rows, keys, scores, target;
  int first_row, score_pitch, heads, block, wanted;
};

struct SparseArguments {
  PageTables tables;
  Address queries, numbers, target, partials, rows, keys, values;
  int heads, kv_heads, block, count, segments, segment_keys;
  float scale;
};

void check_head_size(int size) {
  require(size % 8 == 0 && size <= kMostHeadSize, "sparse attention's heads must be a multiple of 8 up to {}, not {}",
          kMostHeadSize, size);
}

int largest_divisor(int number, int most) {
  while (number % most != 0) --most;
  return most;
}

}  // namespace

Stage lower(Lowering& lowering, const StoreBlockKeys& op) {
  const Indexer& indexer = op.indexer;
  check_head_size(indexer.size);
  const BlockKeyArguments fixed{.tables = lowering.tables(indexer.slot),
                                .source = lowering[op.in].address,
                                .queries = lowering[op.out].address,
                                .keys = lowering.cache.address(indexer.slot),
                                .turns = lowering.weights.put(turns_of(op.rope)),
                                .query_norm = lowering.weights.put(op.query_norm.weight),
                                .key_norm = lowering.weights.put(op.key_norm.weight),
                                .heads = indexer.heads,
                                .block = indexer.block,
                                .pairs = static_cast<int>(op.rope.frequencies.size()),
                                .adjacent = op.rope.pairing == Rope::Pairing::Adjacent,
                                .magnitude = op.rope.magnitude,
                                .query_epsilon = op.query_norm.epsilon,
                                .key_epsilon = op.key_norm.epsilon};
  const Pipeline* pipeline = lowering.pipeline({"block_keys", {32, lowering.cache.segment_bytes(), indexer.size}});
  return {{"rope and store", "rope and store"}, [=](const Batch& batch) {
            BlockKeyArguments arguments = fixed;
            arguments.rows = batch.token_rows;
            batch.recorder.dispatch(pipeline, arguments, {fixed.heads + 1, batch.shape.tokens},
                                    {{fixed.source}, {fixed.queries, fixed.keys}});
          }};
}

Stage lower(Lowering& lowering, const SelectBlocks& op) {
  constexpr int64_t kMostScores = 16 << 20;
  const Indexer& indexer = op.indexer;
  const SelectArguments fixed{.tables = lowering.tables(indexer.slot),
                              .queries = lowering[op.queries].address,
                              .keys = lowering.cache.address(indexer.slot),
                              .target = lowering[op.out].address,
                              .score_pitch = ceil_div(lowering.limits.positions, indexer.block),
                              .heads = indexer.heads,
                              .block = indexer.block,
                              .wanted = lowering[op.out].width};
  // A step with more rows than there is room to score takes several turns.
  const auto turn_rows =
      static_cast<int>(std::clamp<int64_t>(kMostScores / fixed.score_pitch, 1, lowering.most_rows(Extent::Tokens)));
  lowering.reserve(Scratch::Results, int64_t{4} * turn_rows * fixed.score_pitch);
  const int threads = lowering.tuning.row_threads();
  const int segment_bytes = lowering.cache.segment_bytes();
  const Pipeline* score =
      lowering.pipeline({"score_blocks", {threads, segment_bytes, indexer.size, largest_divisor(indexer.heads, 8)}});
  const Pipeline* choose = lowering.pipeline({"choose_blocks", {threads, segment_bytes}});
  const int64_t work_of_block = int64_t{4} * indexer.heads * indexer.size;
  return {{"scores, radix select", "scores, radix select"}, [=](const Batch& batch) {
            SelectArguments arguments = fixed;
            arguments.rows = batch.token_rows;
            arguments.scores = batch.scratch[Scratch::Results];
            int blocks = batch.role == Role::Prompt ? 1 : fixed.score_pitch;
            for (const Run& run : batch.prompt_runs)
              blocks = std::max(blocks, (run.position + static_cast<int>(run.tokens.size())) / fixed.block);
            for (; arguments.first_row < batch.shape.tokens; arguments.first_row += turn_rows) {
              const int rows = std::min(turn_rows, batch.shape.tokens - arguments.first_row);
              batch.recorder.dispatch(score, arguments, {std::min(ceil_div(blocks, threads), 64), rows},
                                      {{fixed.queries, fixed.keys}, {arguments.scores}}, work_of_block * blocks * rows);
              batch.recorder.dispatch(choose, arguments, {1, rows}, {{arguments.scores}, {fixed.target}});
            }
          }};
}

Stage lower_sparse(Lowering& lowering, const Attention& op) {
  constexpr int kMostSegments = 36;
  check_head_size(op.heads.size);
  const SparseArguments fixed{.tables = lowering.tables(op.keys.slot),
                              .queries = lowering[op.queries].address,
                              .numbers = lowering[op.blocks->numbers].address,
                              .target = lowering[op.out].address,
                              .keys = lowering.cache.address(op.keys.slot),
                              .values = lowering.cache.address(op.values.slot),
                              .heads = op.heads.queries,
                              .kv_heads = op.heads.kv,
                              .block = op.blocks->block,
                              .count = lowering[op.blocks->numbers].width,
                              .scale = op.scale};
  const int most_keys = (fixed.count + 1) * fixed.block - 1;
  const int segment_keys =
      lowering.tuning.splits_keys ? round_up(ceil_div(most_keys, kMostSegments), kTileKeys) : most_keys;
  const int segments = ceil_div(most_keys, segment_keys);
  lowering.reserve(Scratch::Results,
                   4 * lowering.most_decode_rows(Extent::Tokens) * fixed.heads * segments * (op.heads.size + 2));
  const int lines = largest_divisor(fixed.heads / fixed.kv_heads, 6);
  const auto pipeline = [&](const char* shader) {
    return lowering.pipeline(
        {shader,
         {kTileKeys, lowering.cache.segment_bytes(), static_cast<int>(lowering.cache_format(op.keys)),
          static_cast<int>(lowering.cache_format(op.values)), op.heads.size, lines}});
  };
  const Pipeline* attend = pipeline("attention_sparse");
  const Pipeline* merge = pipeline("attention_sparse_merge");
  const int64_t work_of_row = int64_t{8} * fixed.heads * op.heads.size * most_keys;
  return {{"sparse attention", segments > 1 ? "sparse attention + merge" : "sparse attention"},
          [=](const Batch& batch) {
            SparseArguments arguments = fixed;
            arguments.rows = batch.token_rows;
            arguments.partials = batch.scratch[Scratch::Results];
            arguments.segment_keys = batch.role == Role::Prompt ? most_keys : segment_keys;
            arguments.segments = ceil_div(most_keys, arguments.segment_keys);
            const bool merges = arguments.segments > 1;
            batch.recorder.dispatch(
                attend, arguments, {fixed.heads / lines, batch.shape.tokens, arguments.segments},
                {{fixed.queries, fixed.numbers, fixed.keys}, {merges ? arguments.partials : fixed.target}},
                work_of_row * batch.shape.tokens);
            if (merges)
              batch.recorder.dispatch(merge, arguments, {fixed.heads, batch.shape.tokens},
                                      {{arguments.partials}, {fixed.target}});
          }};
}

}  // namespace sluice::vulkan
