// The ops that choose the blocks of sparse attention.

#include "backend/cuda/lower_sparse.h"

#include <algorithm>

#include "base/error.h"

namespace sluice::cuda {

Stage lower(Lowering& lowering, const StoreBlockKeys& op) {
  require(op.indexer.size % 8 == 0 && op.indexer.size <= kMaxSparseHeadSize,
          "an indexer's heads of {} are not a multiple of 8 up to {}; use --device cpu", op.indexer.size,
          kMaxSparseHeadSize);
  const BlockKeyArgs fixed{.indexer = op.indexer,
                           .keys = lowering.cache[{op.indexer.slot}],
                           .in = lowering.floats(op.in),
                           .query_norm = {lowering.weights.floats(op.query_norm.weight), op.query_norm.epsilon},
                           .key_norm = {lowering.weights.floats(op.key_norm.weight), op.key_norm.epsilon},
                           .frequencies = lowering.weights.floats(op.rope.frequencies),
                           .pairs = static_cast<int>(op.rope.frequencies.size()),
                           .adjacent = op.rope.pairing == Rope::Pairing::Adjacent,
                           .magnitude = op.rope.magnitude,
                           .axes = lowering.weights.floats(axis_numbers(op.rope))};
  OperandResult result(lowering.activations, op.out);
  const auto launch = [=, media = &lowering.media, pool = lowering.plan.slots[op.indexer.slot].pool,
                       queries = result.operand()](const Batch& batch) {
    BlockKeyArgs args = fixed;
    args.sequences = batch.of(ValueInfo::Rows::Tokens, pool);
    args.queries = queries.operand(batch);
    if (args.axes != nullptr) args.turns = media->turns();
    args.rows = batch.shape.rows;
    store_block_keys(batch.queue, args);
  };
  return result.deliver({{"RoPE and store", "RoPE and store"}, launch});
}

Stage lower(Lowering& lowering, const SelectBlocks& op) {
  constexpr int64_t kMostScores = 16 << 20;
  const DeviceValue queries = lowering.activations[op.queries];
  require(queries.is_operand, "the queries that choose blocks must come from their indexer, and have no other reader");
  const int pitch = round_up(ceil_div(lowering.limits.positions, op.indexer.block), 4);
  const auto rows =
      static_cast<int>(std::clamp<int64_t>(kMostScores / pitch, 1, lowering.activations.capacity(queries.extent)));
  const SelectArgs fixed{
      .indexer = op.indexer,
      .keys = lowering.cache[{op.indexer.slot}],
      .wanted = lowering.plan[op.out].width,
      .out = lowering.floats(op.out),
      .scores = reinterpret_cast<float*>(lowering.activations.scratch(Scratch::Result, int64_t{rows} * pitch * 4)),
      .score_rows = rows,
      .score_pitch = pitch};
  return {{"scores mma, radix select", "scores mma, radix select"},
          [=, pool = lowering.plan.slots[op.indexer.slot].pool](const Batch& batch) {
            SelectArgs args = fixed;
            args.sequences = batch.of(ValueInfo::Rows::Tokens, pool);
            args.positions = batch.positions;
            args.rows = batch.shape.rows;
            args.queries = queries.operand(batch);
            select_blocks(batch.queue, args);
          }};
}

BlockChoice block_choice(Lowering& lowering, const Attention& op) {
  require(op.heads.size % 32 == 0 && op.heads.size <= kMaxSparseHeadSize,
          "sparse attention's heads of {} are not a multiple of 32 up to {}; use --device cpu", op.heads.size,
          kMaxSparseHeadSize);
  BlockChoice choice{lowering.floats(op.blocks->numbers), lowering.plan[op.blocks->numbers].width, op.blocks->block};
  const int64_t bytes = choice.partial_bytes(op.heads, bucket_for(lowering.limits.generated_rows));
  choice.partials = reinterpret_cast<float*>(lowering.activations.scratch(Scratch::GateAndUp, bytes));
  return choice;
}

}  // namespace sluice::cuda
