// The builder's ops that use the cache: attention, and those that keep a state.

#include <algorithm>
#include <cmath>
#include <iterator>
#include <numeric>

#include "base/error.h"
#include "plan/builder.h"

namespace sluice {
namespace {

// A score sums over a whole key, which gains from the widest transform. llama.cpp found a narrow one better for values.
constexpr int kMostValueOrder = 64;

// Each element of such a state is read and then written by one thread, so it needs no second copy.
constexpr Retention kMatrixState{.rule = Retention::Rule::State, .writing = Retention::Writing::InPlace};

void check_rope(const Rope& rope) {
  require(rope.query_period > 0 || (rope.query_period == 0 && rope.query_gain == 0),
          "the queries' scale cannot grow every {} positions", rope.query_period);
}

// The largest order that divides the width, if the format needs one.
int hadamard_order(Format format, int width) {
  return format == Format::Q4_0 ? std::gcd(width, Hadamard::kMaxOrder) : 0;
}

}  // namespace

CacheView PlanBuilder::add_slot(const Heads& heads, Format format, Retention retention) {
  require(heads.size % traits(format).block_weights == 0,
          "a {} cache needs a head size that is a multiple of {}, and this model's is {}; use f16", traits(format).name,
          traits(format).block_weights, heads.size);
  const auto pool = std::ranges::find(plan_.pools, retention) - plan_.pools.begin();
  if (pool == std::ssize(plan_.pools)) plan_.pools.push_back(retention);
  plan_.slots.push_back({.heads = heads.kv, .width = heads.size, .format = format, .pool = static_cast<int>(pool)});
  return {.slot = static_cast<int>(plan_.slots.size()) - 1,
          .offset = 0,
          .width = heads.size,
          .hadamard = hadamard_order(format, heads.size)};
}

KvViews PlanBuilder::kv_cache(const Heads& heads, Retention retention) {
  require(heads.size > 0 && heads.kv > 0 && heads.queries > 0 && heads.queries % heads.kv == 0,
          "{} query heads of size {} cannot share {} KV heads", heads.queries, heads.size, heads.kv);
  KvViews views{.keys = add_slot(heads, key_format_, retention), .values = add_slot(heads, value_format_, retention)};
  views.values.hadamard = std::min(views.values.hadamard, kMostValueOrder);
  return views;
}

Queries PlanBuilder::add_rope(RopeAndStore op) {
  const Heads& heads = op.heads;
  const int kv = op.stores ? heads.kv : 0;
  require(width(op.qkv) == (heads.queries + int64_t{2} * kv) * heads.size,
          "the Q, K and V weights have {} rows in all, which is not {} query and {} KV heads of size {}", width(op.qkv),
          heads.queries, kv, heads.size);
  require(2 * std::ssize(op.rope.frequencies) <= heads.size, "RoPE turns {} elements of a head of size {}",
          2 * op.rope.frequencies.size(), heads.size);
  for (const auto* norm : {&op.query_norm, &op.key_norm, &op.value_norm}) {
    require(!*norm || std::ssize((*norm)->weight) == heads.size, "a Q or K norm does not have the head size, {}",
            heads.size);
    require(!*norm || (*norm)->is_plain(), "the norm of a head must be an RMS norm without a bias");
  }
  check_rope(op.rope);
  const CacheSlot& slot = plan_.slots.at(op.keys.slot);
  require(slot.heads == heads.kv && slot.width == heads.size,
          "a layer with {} KV heads of size {} cannot use a cache of {} of size {}", heads.kv, heads.size, slot.heads,
          slot.width);
  op.out = add_value(int64_t{heads.queries} * heads.size, plan_[op.qkv].rows);
  const Queries queries{op.out, heads, {op.keys, op.values}};
  plan_.ops.emplace_back(std::move(op));
  return queries;
}

Queries PlanBuilder::rope_and_store(Value qkv, const Heads& heads, Rope rope, KvViews cache, HeadNorms norms) {
  return add_rope({.qkv = qkv,
                   .heads = heads,
                   .query_norm = std::move(norms.query),
                   .key_norm = std::move(norms.key),
                   .rope = std::move(rope),
                   .keys = cache.keys,
                   .values = cache.values,
                   .value_norm = std::move(norms.value)});
}

Queries PlanBuilder::rope_queries(Value queries, const Heads& heads, Rope rope, KvViews cache,
                                  std::optional<Norm> norm) {
  return add_rope({.qkv = queries,
                   .heads = heads,
                   .query_norm = std::move(norm),
                   .rope = std::move(rope),
                   .keys = cache.keys,
                   .values = cache.values,
                   .stores = false});
}

Queries PlanBuilder::rope_and_store_latent(Value queries, Value latent, Norm norm, Rope rope) {
  const Heads heads{.queries = width(queries) / width(latent), .kv = 1, .size = width(latent)};
  const auto rank = static_cast<int>(norm.weight.size());
  require(width(queries) % heads.size == 0 && rank + 2 * std::ssize(rope.frequencies) == heads.size,
          "a latent of {} does not fit a norm of {}, a RoPE of {} and queries of {} in all", heads.size, rank,
          2 * rope.frequencies.size(), width(queries));
  require(key_format_ == value_format_,
          "this model caches keys and values as one row, so they need the same cache type");
  require(rank % traits(key_format_).block_weights == 0, "a {} cache cannot hold values of {}; use f16",
          traits(key_format_).name, rank);
  require(norm.is_plain(), "the norm of a latent must be an RMS norm without a bias");
  check_rope(rope);
  CacheView keys = add_slot(heads, key_format_, {});
  // The values must come out of the transform whole.
  keys.hadamard = hadamard_order(key_format_, std::gcd(rank, heads.size));
  const Value out = add_value(width(queries), ValueInfo::Rows::Tokens);
  plan_.ops.emplace_back(RopeAndStoreLatent{queries, latent, std::move(norm), std::move(rope), keys, out});
  return {out, heads, {keys, {.slot = keys.slot, .width = rank, .hadamard = keys.hadamard}}};
}

Indexer PlanBuilder::indexer(int heads, int size, int block) {
  require(heads > 0 && size > 0 && block > 0, "an indexer cannot have {} heads of {} for blocks of {}", heads, size,
          block);
  return {heads, size, block, add_slot({.kv = 1, .size = size}, Format::F16, {}).slot};
}

Value PlanBuilder::store_block_keys(Value in, const Indexer& indexer, Norm query_norm, Norm key_norm, Rope rope) {
  require(width(in) == (indexer.heads + int64_t{1}) * indexer.size,
          "an indexer's weights have {} rows in all, which is not {} query heads and a key of size {}", width(in),
          indexer.heads, indexer.size);
  for (const Norm* norm : {&query_norm, &key_norm}) {
    require(std::ssize(norm->weight) == indexer.size && norm->is_plain(), "an indexer needs RMS norms of its size, {}",
            indexer.size);
  }
  require(2 * std::ssize(rope.frequencies) <= indexer.size && rope.query_period == 0,
          "an indexer of size {} cannot take a RoPE that turns {} elements, or that scales queries", indexer.size,
          2 * rope.frequencies.size());
  // A block's first token, whose cell turns its key, is then in the same run of a prompt.
  require(rope.axes.empty() || kPageTokens % indexer.block == 0,
          "with images, an indexer's blocks must divide {}, and these have {}", kPageTokens, indexer.block);
  const Value out = add_value(int64_t{indexer.heads} * indexer.size, ValueInfo::Rows::Tokens);
  plan_.ops.emplace_back(StoreBlockKeys{in, indexer, std::move(query_norm), std::move(key_norm), std::move(rope), out});
  return out;
}

ChosenBlocks PlanBuilder::select_blocks(Value queries, const Indexer& indexer, int count) {
  require(width(queries) == int64_t{indexer.heads} * indexer.size, "{} columns are not {} query heads of size {}",
          width(queries), indexer.heads, indexer.size);
  const Value out = add_value(count, ValueInfo::Rows::Tokens);
  plan_.ops.emplace_back(SelectBlocks{queries, indexer, out});
  return {out, indexer.block};
}

Value PlanBuilder::ngram_embed(NgramHash hash, std::vector<Weight> table) {
  const int64_t heads = std::ssize(hash.heads);
  require(hash.order() >= 2 && hash.order() <= NgramHash::kMaxOrder && heads > 0 && heads % (hash.order() - 1) == 0,
          "{} heads cannot share n-grams of 2 to {} tokens equally; the longest may have {}", heads, hash.order(),
          NgramHash::kMaxOrder);
  const int64_t columns = table.at(0).columns;
  int64_t rows = 0;
  for (const Weight& part : table) {
    require(part.columns == columns, "weight {} has {} columns, but {} has {}", part.name, part.columns,
            table.front().name, columns);
    rows += part.rows;
  }
  for (const NgramHash::Head& head : hash.heads) {
    require(head.first_row >= 0 && head.rows > 0 && head.rows <= rows - head.first_row,
            "a head takes {} rows from {} on, but the table {} has {}", head.rows, head.first_row, table.front().name,
            rows);
  }
  const Value out = add_value(heads * columns, ValueInfo::Rows::Tokens);
  const int slot = add_slot({.kv = 1, .size = 2}, Format::F16, {}).slot;
  plan_.ops.emplace_back(NgramEmbed{std::move(hash), std::move(table), slot, out});
  return out;
}

Value PlanBuilder::attention(const Queries& queries, AttentionOptions options) {
  const auto& [value, heads, cache] = queries;
  require(options.sinks.empty() || std::ssize(options.sinks) == heads.queries, "a layer has {} sinks for {} heads",
          options.sinks.size(), heads.queries);
  const float scale = options.scale != 0 ? options.scale : 1 / std::sqrt(static_cast<float>(heads.size));
  const int window = plan_.pools[plan_.slots[cache.keys.slot].pool].window;
  require(options.visibility == Visibility::Causal || plan_[value].rows == ValueInfo::Rows::Tokens,
          "bidirectional attention takes all of a step's tokens");
  require(!options.blocks || (options.visibility == Visibility::Causal && window == 0 && options.softcap == 0 &&
                              options.sinks.empty() && cache.keys.slot != cache.values.slot),
          "attention to chosen blocks is causal, and has no window, cap, sinks or latent");
  require(options.visibility == Visibility::Causal || plan_[value].rows == ValueInfo::Rows::Tokens,
          "bidirectional attention takes all of a step's tokens");
  const Value mixed = add_value(int64_t{heads.queries} * cache.values.width, plan_[value].rows);
  plan_.ops.emplace_back(Attention{value, heads, cache.keys, cache.values, scale, window, options.softcap, mixed,
                                   std::move(options.sinks), options.visibility, options.blocks});
  if (cache.values.hadamard == 0) return mixed;
  // A mix of transformed values is the transform of their mix.
  const Value out = add_value(width(mixed), plan_[mixed].rows);
  plan_.ops.emplace_back(Hadamard{mixed, cache.values.hadamard, out});
  return out;
}

Value PlanBuilder::short_convolution(Value in, std::vector<std::vector<float>> taps, ConvolutionOptions options) {
  require(options.bias.empty() || std::ssize(options.bias) == width(in),
          "a convolution's bias has {} channels, but its input has {}", options.bias.size(), width(in));
  require(taps.size() >= 2, "a convolution has {} taps, and needs at least 2", taps.size());
  for (const auto& tap : taps)
    require(std::ssize(tap) == width(in), "a convolution has {} channels, but its input has {}", tap.size(), width(in));
  const CacheView state =
      add_slot({.kv = static_cast<int>(taps.size()) - 1, .size = width(in)}, Format::F32, {Retention::Rule::State});
  const Value out = add_value(width(in), ValueInfo::Rows::Tokens);
  plan_.ops.emplace_back(
      ShortConvolution{in, std::move(taps), state.slot, out, std::move(options.bias), options.activation});
  return out;
}

Value PlanBuilder::previous_row(Value in) {
  return short_convolution(in, {std::vector<float>(width(in), 1), std::vector<float>(width(in), 0)},
                           {.activation = Activation::Identity});
}

Value PlanBuilder::gated_delta(Value qkv, Value gates, const DeltaHeads& heads, std::vector<float> decay_rates) {
  const int64_t values = int64_t{heads.values} * heads.value_size;
  require(heads.keys > 0 && heads.values % heads.keys == 0 &&
              width(qkv) == int64_t{2} * heads.keys * heads.key_size + values &&
              int64_t{heads.key_size} * heads.value_size <= kMaxWidth,
          "{} columns are not {} query and key heads of {} and a multiple of that, {}, of value heads of {}",
          width(qkv), heads.keys, heads.key_size, heads.values, heads.value_size);
  require(width(gates) == 2 * heads.values && std::ssize(decay_rates) == heads.values,
          "a recurrent layer has {} gates and {} decay rates for {} heads", width(gates), decay_rates.size(),
          heads.values);
  const CacheView state =
      add_slot({.kv = heads.values, .size = heads.key_size * heads.value_size}, Format::F32, kMatrixState);
  const Value out = add_value(values, ValueInfo::Rows::Tokens);
  plan_.ops.emplace_back(GatedDelta{qkv, gates, heads, std::move(decay_rates), state.slot, out});
  return out;
}

Value PlanBuilder::selective_scan(Value in, Value steps, const ScanHeads& heads, std::vector<float> decay_rates,
                                  std::vector<float> skips) {
  const int64_t inner = int64_t{heads.heads} * heads.size;
  require(heads.groups > 0 && heads.size > 0 && heads.state_size > 0 && heads.heads % heads.groups == 0 &&
              width(in) == inner + int64_t{2} * heads.groups * heads.state_size &&
              int64_t{heads.state_size} * heads.size <= kMaxWidth,
          "{} columns are not {} heads of {}, in {} equal groups that each have a B and a C of {}", width(in),
          heads.heads, heads.size, heads.groups, heads.state_size);
  require(width(steps) == heads.heads && std::ssize(decay_rates) == heads.heads && std::ssize(skips) == heads.heads,
          "a Mamba-2 layer has {} time steps, {} decay rates and {} skip weights for {} heads", width(steps),
          decay_rates.size(), skips.size(), heads.heads);
  const CacheView state =
      add_slot({.kv = heads.heads, .size = heads.state_size * heads.size}, Format::F32, kMatrixState);
  const Value out = add_value(inner, ValueInfo::Rows::Tokens);
  plan_.ops.emplace_back(SelectiveScan{in, steps, heads, std::move(decay_rates), std::move(skips), state.slot, out});
  return out;
}

}  // namespace sluice
