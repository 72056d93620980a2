#include <algorithm>

#include "backend/cuda/fusion.h"
#include "backend/cuda/lower_sparse.h"
#include "backend/cuda/ops/convert.h"
#include "backend/cuda/ops/latent.h"
#include "backend/cuda/ops/rope_and_store.h"
#include "base/error.h"

namespace sluice::cuda {
namespace {

struct LayerCache {
  KvCache cache;
  int pool = 0;
  std::string formats;
};

LayerCache layer_cache(const Lowering& lowering, const Heads& heads, const CacheView& keys, const CacheView& values) {
  const CacheSlot& key_slot = lowering.plan.slots.at(keys.slot);
  const CacheSlot& value_slot = lowering.plan.slots.at(values.slot);
  require(heads.size % 8 == 0 && heads.size <= kMaxKeySize && values.width % 8 == 0 && values.width <= kMaxValueSize,
          "keys of {} and values of {} are not multiples of 8 up to {} and {}; use --device cpu", heads.size,
          values.width, kMaxKeySize, kMaxValueSize);
  require(keys.offset == 0 && values.offset == 0 && key_slot.width == heads.size && value_slot.width == heads.size &&
              key_slot.pool == value_slot.pool,
          "keys and values must each start a cache row of the head size");

  const std::string formats = fmt::format("{}/{}", traits(key_slot.format).name, traits(value_slot.format).name);
  const auto widens_to_f16 = [](Format format) {
    return format == Format::F16 || format == Format::Q8_0 || format == Format::Q4_0;
  };
  const bool bf16 = key_slot.format == Format::BF16 && value_slot.format == Format::BF16;
  require(bf16 || (widens_to_f16(key_slot.format) && widens_to_f16(value_slot.format)),
          "a {} cache is not supported; -ctk and -ctv may be f16, q8_0 and q4_0 in any pair, or bf16 for both",
          formats);
  return {{lowering.cache[keys], lowering.cache[values], bf16 ? ElementType::BF16 : ElementType::F16},
          key_slot.pool,
          formats};
}

// Layers take turns, so those of one shape share it.
DecodeWorkspace decode_workspace(Lowering& lowering, const Heads& heads, ValueInfo::Rows extent) {
  const int rows = extent == ValueInfo::Rows::Outputs ? lowering.activations.capacity(extent)
                                                      : bucket_for(lowering.limits.generated_rows);
  const auto [entry, is_new] = lowering.decode_workspaces.try_emplace({heads.queries, heads.kv, heads.size, rows});
  if (is_new) {
    entry->second = {lowering.workspace.take(DecodeWorkspace::ticket_bytes(heads, rows)),
                     lowering.workspace.take(DecodeWorkspace::partial_bytes(heads, rows))};
  }
  return entry->second;
}

HeadSource head_source(Lowering& lowering, Value value, int64_t first_column, const std::optional<Norm>& norm) {
  const float* rows = lowering.floats(value);
  return {.rows = rows != nullptr ? rows + first_column : nullptr,
          .pitch = lowering.plan[value].width,
          .norm = norm ? lowering.weights.floats(norm->weight) : nullptr,
          .epsilon = norm ? norm->epsilon : 0,
          .norm_size = norm ? static_cast<int>(norm->weight.size()) : 0};
}

// `fixed` has the heads, their sources and the first column that turns.
Stage rope_stage(Lowering& lowering, RopeArgs fixed, const Rope& rope, const LayerCache& layer, Value out) {
  fixed.float_sources = true;
  fixed.cache = layer.cache;
  fixed.rotation.pairs = static_cast<int>(rope.frequencies.size());
  fixed.rotation.adjacent = rope.pairing == Rope::Pairing::Adjacent;
  fixed.rotation.frequencies = lowering.weights.floats(rope.frequencies);
  fixed.rotation.magnitude = rope.magnitude;
  fixed.rotation.axes = lowering.weights.floats(axis_numbers(rope));
  require(rope.axes.empty() || lowering.plan[out].rows == ValueInfo::Rows::Tokens,
          "RoPE with axes takes all of a step's tokens");
  fixed.query_gain = rope.query_gain;
  fixed.query_period = rope.query_period;
  OperandResult result(lowering.activations, out, layer.cache.element);

  const bool fused = lowering.options.enabled(Feature::Fusion) || fixed.transforms();
  const std::string name =
      fmt::format("{} RoPE{}", fused ? "fused" : "plain", fixed.stored > 0 ? " and store " + layer.formats : "");
  const StatefulArgs<RopeArgs> args_of = [=, media = &lowering.media, pool = layer.pool,
                                          queries = result.operand()](const Batch& batch) {
    RopeArgs args = fixed;
    args.sequences = batch.of(queries.extent, pool);
    args.queries = queries.operand(batch);
    if (queries.extent == ValueInfo::Rows::Tokens) args.rotation.turns = media->turns();
    args.rotation.rows = batch.shape.rows;
    return args;
  };
  const auto launch = [=](const Batch& batch) {
    (fused ? rope_and_store : rope_and_store_unfused)(batch.queue, args_of(batch));
  };
  const bool may_be_fused = decode_attention_can_turn(fixed) || head_gemv_can_turn(fixed);
  return result.deliver({{name, name}, launch, may_be_fused ? std::any(args_of) : std::any()});
}

}  // namespace

Stage lower(Lowering& lowering, const RopeAndStore& op) {
  const auto source = [&](int64_t first_head, const std::optional<Norm>& norm) {
    return head_source(lowering, op.qkv, first_head * op.heads.size, norm);
  };
  const RopeArgs args{.heads = op.heads,
                      .sources = {source(0, op.query_norm), source(op.heads.queries, op.key_norm),
                                  source(op.heads.queries + op.heads.kv, op.value_norm)},
                      .stored = op.stores ? 2 : 0,
                      .key_hadamard = op.keys.hadamard,
                      .value_hadamard = op.values.hadamard};
  return rope_stage(lowering, args, op.rope, layer_cache(lowering, op.heads, op.keys, op.values), op.out);
}

Stage lower(Lowering& lowering, const RopeAndStoreLatent& op) {
  const int normalized = static_cast<int>(op.norm.weight.size());
  const Heads heads{.queries = lowering.plan[op.queries].width / op.keys.width, .kv = 1, .size = op.keys.width};
  const RopeArgs args{
      .heads = heads,
      .sources = {head_source(lowering, op.queries, 0, {}), head_source(lowering, op.latent, 0, op.norm)},
      .stored = 1,
      .rotation = {.first_column = normalized},
      .key_hadamard = op.keys.hadamard};
  const CacheView values{.slot = op.keys.slot, .width = normalized};
  return rope_stage(lowering, args, op.rope, layer_cache(lowering, heads, op.keys, values), op.out);
}

Stage lower(Lowering& lowering, const Attention& op) {
  const LayerCache layer = layer_cache(lowering, op.heads, op.keys, op.values);
  const DeviceValue given = lowering.activations[op.queries];
  const DeviceValue queries =
      given.is_operand ? given : lowering.activations.scratch_operand(Scratch::Queries, given.width, given.extent);
  OperandResult result(lowering.activations, op.out);
  const DeviceValue out = result.operand();
  require(op.scale > 0, "an attention scale of {} is not positive", op.scale);

  const bool whole_runs = op.visibility == Visibility::Run && !lowering.plan.text().ops.contains(lowering.op);
  const bool splits = lowering.options.enabled(Feature::FlashDecode) && !whole_runs && !op.blocks;
  const BlockChoice choice = op.blocks ? block_choice(lowering, op) : BlockChoice{};
  const DecodeWorkspace workspace = splits ? decode_workspace(lowering, op.heads, out.extent) : DecodeWorkspace{};
  const AttentionArgs fixed{.heads = op.heads,
                            .cache = layer.cache,
                            .scale = op.scale,
                            .softcap = op.softcap,
                            .window = op.window,
                            .value_size = op.values.width,
                            .sinks = lowering.weights.floats(op.sinks),
                            .bidirectional = op.visibility == Visibility::Run};
  const char* before = given.is_operand ? "" : "to 16 bits, ";
  const std::string flash = fmt::format("{}paged flash {} {}", before, lowering.instruction(), layer.formats);
  const std::string few = splits ? fmt::format("{}paged split-key mma {}", before, layer.formats) : flash;
  const MediaPort* media = op.visibility == Visibility::Image ? &lowering.media : nullptr;
  const StatefulArgs<AttentionArgs> prepare = [=, pool = layer.pool](const Batch& batch) {
    if (!given.is_operand)
      floats_to_operand(batch.queue, {queries.view(batch), fixed.cache.element, given.floats(), given.rows(batch)});
    AttentionArgs args = fixed;
    args.sequences = whole_runs ? batch.whole_runs(pool) : batch.of(queries.extent, pool);
    args.queries = queries.operand(batch);
    if (media != nullptr) args.bidirectional_runs = media->bidirectional_runs();
    args.out = out.operand_with_cleared_padding(batch);
    return args;
  };
  const auto launch = [=](const Batch& batch) {
    const AttentionArgs args = prepare(batch);
    if (choice.count > 0)
      return (out.is_prefill(batch) ? sparse_prompt_attention : sparse_decode_attention)(batch.queue, args, choice);
    if (splits && !out.is_prefill(batch)) return decode_attention(batch.queue, args, workspace);
    prompt_attention(batch.queue, args);
  };
  if (op.blocks)
    return result.deliver({{flash + ", sparse mma", fmt::format("{}sparse mma {}", before, layer.formats)}, launch});
  return result.deliver({{out.extent == ValueInfo::Rows::Tokens ? flash : few, few},
                         launch,
                         splits ? std::any(SplitAttention{prepare, workspace}) : std::any()});
}

}  // namespace sluice::cuda
