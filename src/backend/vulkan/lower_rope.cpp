// RopeAndStore and RopeAndStoreLatent.

#include <algorithm>
#include <cmath>
#include <numbers>

#include "backend/vulkan/lowering.h"
#include "base/error.h"

namespace sluice::vulkan {
namespace {

constexpr int kMostHeadSize = 1024;

struct RopeArguments {
  PageTables tables;
  Address source, queries, rows, keys, values, turns, norms;
  int query_heads, kv_heads;
  uint32_t key_format, value_format;
  int normed, first_turned, pairs, adjacent;
  float magnitude, query_gain;
};

// For queries, keys and values.
std::vector<float> norms_of(int size, const std::array<const Norm*, 3>& norms) {
  std::vector<float> table;
  for (const Norm* norm : norms) {
    table.insert(table.end(), {norm != nullptr ? 1.0F : 0.0F, norm != nullptr ? norm->epsilon : 0});
    if (norm != nullptr) table.insert(table.end(), norm->weight.begin(), norm->weight.end());
    table.resize(round_up(table.size(), size + 2));
  }
  return table;
}

RopeArguments rope_arguments(Lowering& lowering, const Rope& rope, const CacheView& keys, int normed,
                             const std::array<const Norm*, 3>& norms) {
  return {.tables = lowering.tables(keys.slot),
          .keys = lowering.cache.address(keys.slot),
          .turns = lowering.weights.put(turns_of(rope)),
          .norms = lowering.weights.put(norms_of(normed, norms)),
          .key_format = lowering.cache_format(keys),
          .normed = normed,
          .pairs = static_cast<int>(rope.frequencies.size()),
          .adjacent = rope.pairing == Rope::Pairing::Adjacent,
          .magnitude = rope.magnitude,
          .query_gain = rope.query_gain};
}

const Pipeline* rope_pipeline(const Lowering& lowering, const Rope& rope, const CacheView& keys,
                              const CacheView& values) {
  const int size = keys.width;
  require(size % 8 == 0 && size <= kMostHeadSize, "the head size must be a multiple of 8 up to {}, not {}",
          kMostHeadSize, size);
  const int threads = std::min(round_up(size, 32), lowering.tuning.row_threads());
  return lowering.pipeline(
      {"rope_and_store",
       {threads, lowering.cache.segment_bytes(), size, keys.hadamard, values.hadamard, rope.query_period}});
}

void record_rope(const Batch& batch, const Pipeline* pipeline, RopeArguments arguments, const DeviceValue& in,
                 int size) {
  arguments.source = in.address;
  arguments.rows = batch.rows(in.extent);
  const bool stores = arguments.kv_heads != 0;
  batch.recorder.dispatch(pipeline, arguments, {in.width / size, batch.count(in.extent)},
                          {{in.address}, {arguments.queries, stores ? arguments.keys : 0}});
}

}  // namespace

// Whole turns fall away in the shader's integer product, so the angle is as exact at any position.
std::vector<uint64_t> turns_of(const Rope& rope) {
  std::vector<uint64_t> turns;
  for (const float frequency : rope.frequencies) {
    const double turn = frequency / (2 * std::numbers::pi);
    turns.push_back(2 * static_cast<uint64_t>(std::ldexp(turn - std::floor(turn), 63)));
  }
  for (const Rope::Axis axis : rope.axes) turns.push_back(static_cast<uint64_t>(axis));
  turns.resize(2 * rope.frequencies.size());
  return turns;
}

Stage lower(Lowering& lowering, const RopeAndStore& op) {
  const auto pointer = [](const std::optional<Norm>& norm) { return norm ? &*norm : nullptr; };
  RopeArguments arguments = rope_arguments(lowering, op.rope, op.keys, op.heads.size,
                                           {pointer(op.query_norm), pointer(op.key_norm), pointer(op.value_norm)});
  arguments.queries = lowering[op.out].address;
  arguments.values = lowering.cache.address(op.values.slot);
  arguments.value_format = lowering.cache_format(op.values);
  arguments.query_heads = op.heads.queries;
  arguments.kv_heads = op.stores ? op.heads.kv : 0;
  const Pipeline* rope = rope_pipeline(lowering, op.rope, op.keys, op.values);
  return {{"rope and store", "rope and store"}, [=, in = lowering[op.qkv], size = op.heads.size](const Batch& batch) {
            record_rope(batch, rope, arguments, in, size);
          }};
}

Stage lower(Lowering& lowering, const RopeAndStoreLatent& op) {
  const DeviceValue queries = lowering[op.queries];
  const DeviceValue latent = lowering[op.latent];
  const auto rank = static_cast<int>(op.norm.weight.size());
  RopeArguments for_key = rope_arguments(lowering, op.rope, op.keys, rank, {nullptr, &op.norm, nullptr});
  for_key.first_turned = rank;
  RopeArguments for_queries = for_key;
  for_queries.queries = lowering[op.out].address;
  for_queries.query_heads = queries.width / latent.width;
  for_key.kv_heads = 1;
  const Pipeline* rope = rope_pipeline(lowering, op.rope, op.keys, {});
  return {{"rope and store, twice", "rope and store, twice"}, [=](const Batch& batch) {
            record_rope(batch, rope, for_key, latent, latent.width);
            record_rope(batch, rope, for_queries, queries, latent.width);
          }};
}

}  // namespace sluice::vulkan
