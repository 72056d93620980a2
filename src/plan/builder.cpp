#include "plan/builder.h"

#include <algorithm>
#include <cmath>
#include <iterator>

#include "base/error.h"
#include "plan/buffers.h"
#include "plan/properties.h"

namespace sluice {
namespace {

// Far above any model's vocabulary, and low enough that sums of widths fit an int.
constexpr int64_t kMaxWidth = 1 << 24;

void check_experts(const ExpertWeights& experts, int count, int64_t rows, int64_t columns) {
  require(std::ssize(experts.matrices) == count, "a layer has {} experts, but its router scores {}",
          experts.matrices.size(), count);
  const Weight& first = experts.matrices.front();
  for (const Weight& weight : experts.matrices) {
    require(weight.rows == rows && weight.columns == columns, "weight {} is {} x {}, but its layer needs {} x {}",
            weight.name, weight.rows, weight.columns, rows, columns);
    require(weight.format == first.format, "weight {} is {}, but {} is {}; a layer's experts must share a format",
            weight.name, traits(weight.format).name, first.name, traits(first.format).name);
  }
  require(experts.bias.empty() || std::ssize(experts.bias) == count * rows,
          "the experts of weight {} have {} rows in all, but their bias has {}", first.name, count * rows,
          experts.bias.size());
}

void check_rows(const Plan& plan) {
  for (const Op& each : plan.ops) {
    const OpProperties op = properties(each);
    if (!op.result.value || std::holds_alternative<SelectRows>(each)) continue;
    const ValueInfo::Rows rows = plan[*op.result.value].rows;
    require(std::ranges::all_of(op.reads, [&](Value read) { return plan[read].rows == rows; }),
            "a plan mixes the rows of tokens with those of outputs");
    require(rows == ValueInfo::Rows::Tokens || op.cache != OpProperties::Cache::Filled,
            "a plan fills its cache from its outputs alone");
  }
}

void check_passes(const Plan& plan) {
  for (const Pass& pass : plan.passes) {
    std::vector<bool> written(plan.values.size());
    for (const Op& each : plan[pass.ops]) {
      const OpProperties op = properties(each);
      require(std::ranges::all_of(op.reads, [&](Value read) { return written[read.id]; }),
              "a pass reads a value of another; only a port can carry it");
      if (op.result.value) written[op.result.value->id] = true;
    }
  }
}

}  // namespace

Value PlanBuilder::add_value(int64_t width, ValueInfo::Rows rows) {
  require(width > 0 && width <= kMaxWidth, "the model has a layer of width {}; the limit is {}", width, kMaxWidth);
  plan_.values.push_back({.width = static_cast<int>(width), .rows = rows});
  return {static_cast<int>(plan_.values.size()) - 1};
}

CacheView PlanBuilder::add_slot(const Heads& heads, Format format, Retention retention) {
  require(heads.size % traits(format).block_weights == 0,
          "a {} cache needs a head size that is a multiple of {}, and this model's is {}; use f16", traits(format).name,
          traits(format).block_weights, heads.size);
  const auto pool = std::ranges::find(plan_.pools, retention) - plan_.pools.begin();
  if (pool == std::ssize(plan_.pools)) plan_.pools.push_back(retention);
  plan_.slots.push_back({.heads = heads.kv, .width = heads.size, .format = format, .pool = static_cast<int>(pool)});
  return {.slot = static_cast<int>(plan_.slots.size()) - 1, .offset = 0, .width = heads.size};
}

void PlanBuilder::check_columns(const Weight& weight, Value in) const {
  require(weight.columns == plan_[in].width, "weight {} has {} columns, but its input has {}", weight.name,
          weight.columns, plan_[in].width);
}

void PlanBuilder::check_residual(const Weight& weight, int64_t width, std::optional<Value> residual) const {
  if (!residual) return;
  require(plan_[*residual].width == width, "weight {} has {} rows, but the residual stream has {}", weight.name, width,
          plan_[*residual].width);
}

KvViews PlanBuilder::kv_cache(const Heads& heads, Retention retention) {
  require(heads.size > 0 && heads.kv > 0 && heads.queries > 0 && heads.queries % heads.kv == 0,
          "{} query heads of size {} cannot share {} KV heads", heads.queries, heads.size, heads.kv);
  return {.keys = add_slot(heads, key_format_, retention), .values = add_slot(heads, value_format_, retention)};
}

Weight PlanBuilder::own(Weight weight, std::vector<std::byte> bytes) {
  weight.data = plan_.rearranged.emplace_back(std::make_shared<const std::vector<std::byte>>(std::move(bytes)))->data();
  return weight;
}

Value PlanBuilder::embed(Weight table, float scale) {
  const Value out = add_value(table.columns, ValueInfo::Rows::Tokens);
  plan_.ops.emplace_back(Embed{std::move(table), out, scale});
  return out;
}

Input PlanBuilder::norm(Value in, RmsNorm norm) const {
  require(std::ssize(norm.weight) == plan_[in].width, "a norm has {} weights, but its input has {}", norm.weight.size(),
          plan_[in].width);
  return {in, std::move(norm)};
}

Value PlanBuilder::linear(Input in, std::vector<Projection> parts, LinearOptions options) {
  int64_t width = 0;
  for (const auto& [weight, bias] : parts) {
    check_columns(weight, in.value);
    require(bias.empty() || std::ssize(bias) == weight.rows, "weight {} has {} rows, but its bias has {}", weight.name,
            weight.rows, bias.size());
    width += weight.rows;
  }
  const Value out = add_value(width, plan_[in.value].rows);
  check_residual(parts.front().weight, width, options.residual);
  plan_.ops.emplace_back(Linear{std::move(in), std::move(parts), options.residual, out});
  return out;
}

Value PlanBuilder::gated_linear(Input in, Weight gate, Weight up, Gating gating) {
  check_columns(gate, in.value);
  check_columns(up, in.value);
  require(gate.rows == up.rows, "weight {} has {} rows, but {} has {}", gate.name, gate.rows, up.name, up.rows);
  const Value out = add_value(gate.rows, plan_[in.value].rows);
  plan_.ops.emplace_back(GatedLinear{std::move(in), std::move(gate), std::move(up), out, gating});
  return out;
}

Value PlanBuilder::head_linear(Value in, std::vector<Weight> matrices) {
  const Weight& like = matrices.at(0);
  const int64_t heads = std::ssize(matrices);
  require(width(in) % heads == 0 && width(in) / heads >= like.columns,
          "weight {} has {} heads of {} columns, but its input has {} in all", like.name, heads, like.columns,
          width(in));
  const Value out = add_value(width(in) + heads * (like.rows - like.columns), plan_[in].rows);
  plan_.ops.emplace_back(HeadLinear{in, std::move(matrices), out});
  return out;
}

Value PlanBuilder::combine(Value in, Combination combination, int columns) {
  const auto& [first, norm, gate, gating, residual, scale, softcap] = combination;
  if (columns == 0) columns = width(in);
  require(first >= 0 && first <= width(in) - columns, "a layer takes {} columns from {} on, of {}", columns, first,
          width(in));
  if (norm)
    require(!norm->weight.empty() && columns % norm->weight.size() == 0, "a norm has {} weights, but its input has {}",
            norm->weight.size(), columns);
  if (gate)
    require(width(*gate) == 1 || width(*gate) == columns, "a gate has {} columns, but its input has {}", width(*gate),
            columns);
  if (residual)
    require(width(*residual) == columns, "a layer gives {} columns, but the residual stream has {}", columns,
            width(*residual));
  const Value out = add_value(columns, plan_[in].rows);
  plan_.ops.emplace_back(Combine{std::move(combination), in, out});
  return out;
}

Value PlanBuilder::route(Value logits, Routing routing) {
  const int count = plan_[logits].width;
  require(routing.groups > 0 && count % routing.groups == 0 && routing.groups_used > 0 &&
              routing.groups_used <= routing.groups,
          "cannot use {} of {} equal groups of {} experts", routing.groups_used, routing.groups, count);
  const int group_size = count / routing.groups;
  require(routing.group_best >= 1 && routing.group_best <= std::min(2, group_size),
          "cannot score a group of {} experts by its best {}", group_size, routing.group_best);
  require(routing.used > 0 && routing.used <= routing.groups_used * group_size, "cannot choose {} of {} experts",
          routing.used, routing.groups_used * group_size);
  require(routing.selection_bias.empty() || std::ssize(routing.selection_bias) == count,
          "a router scores {} experts, but its selection bias has {}", count, routing.selection_bias.size());
  require(routing.expert_scales.empty() || std::ssize(routing.expert_scales) == count,
          "a router scores {} experts, but has scales for {}", count, routing.expert_scales.size());
  const Value out = add_value(int64_t{2} * routing.used, plan_[logits].rows);
  plan_.ops.emplace_back(Route{std::move(routing), logits, out});
  return out;
}

Value PlanBuilder::experts(Input in, Value routes, ExpertWeights gate, ExpertWeights up, ExpertWeights down,
                           ExpertOptions options) {
  const auto router = std::ranges::find_if(
      plan_.ops, [&](const Op& op) { return std::holds_alternative<Route>(op) && std::get<Route>(op).out == routes; });
  require(router != plan_.ops.end() && !gate.matrices.empty() && !down.matrices.empty(),
          "a layer of experts needs a route and weights");
  const int count = plan_[std::get<Route>(*router).logits].width;
  const int64_t hidden = gate.matrices.front().rows;
  const int64_t width = down.matrices.front().rows;
  require(hidden <= kMaxWidth, "the model has experts of width {}; the limit is {}", hidden, kMaxWidth);
  check_experts(gate, count, hidden, plan_[in.value].width);
  check_experts(up, count, hidden, plan_[in.value].width);
  check_experts(down, count, width, hidden);
  check_residual(down.matrices.front(), width, options.residual);
  const Value out = add_value(width, plan_[in.value].rows);
  plan_.ops.emplace_back(Experts{std::move(in), routes, std::move(gate), std::move(up), std::move(down),
                                 options.residual, out, options.gating});
  return out;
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
  }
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
                                  std::optional<RmsNorm> norm) {
  return add_rope({.qkv = queries,
                   .heads = heads,
                   .query_norm = std::move(norm),
                   .rope = std::move(rope),
                   .keys = cache.keys,
                   .values = cache.values,
                   .stores = false});
}

Queries PlanBuilder::rope_and_store_latent(Value queries, Value latent, RmsNorm norm, Rope rope) {
  const Heads heads{.queries = width(queries) / width(latent), .kv = 1, .size = width(latent)};
  const auto rank = static_cast<int>(norm.weight.size());
  require(width(queries) % heads.size == 0 && rank + 2 * std::ssize(rope.frequencies) == heads.size,
          "a latent of {} does not fit a norm of {}, a RoPE of {} and queries of {} in all", heads.size, rank,
          2 * rope.frequencies.size(), width(queries));
  require(key_format_ == value_format_,
          "this model caches keys and values as one row, so they need the same cache type");
  require(rank % traits(key_format_).block_weights == 0, "a {} cache cannot hold values of {}; use f16",
          traits(key_format_).name, rank);
  const CacheView keys = add_slot(heads, key_format_, {});
  const Value out = add_value(width(queries), ValueInfo::Rows::Tokens);
  plan_.ops.emplace_back(RopeAndStoreLatent{queries, latent, std::move(norm), std::move(rope), keys, out});
  return {out, heads, {keys, {.slot = keys.slot, .width = rank}}};
}

Value PlanBuilder::attention(const Queries& queries, AttentionOptions options) {
  const auto& [value, heads, cache] = queries;
  require(options.sinks.empty() || std::ssize(options.sinks) == heads.queries, "a layer has {} sinks for {} heads",
          options.sinks.size(), heads.queries);
  const float scale = options.scale != 0 ? options.scale : 1 / std::sqrt(static_cast<float>(heads.size));
  const int window = plan_.pools[plan_.slots[cache.keys.slot].pool].window;
  const Value out = add_value(int64_t{heads.queries} * cache.values.width, plan_[value].rows);
  plan_.ops.emplace_back(
      Attention{value, heads, cache.keys, cache.values, scale, window, options.softcap, out, std::move(options.sinks)});
  return out;
}

Value PlanBuilder::short_convolution(Value in, std::vector<std::vector<float>> taps) {
  require(taps.size() >= 2, "a convolution has {} taps, and needs at least 2", taps.size());
  for (const auto& tap : taps)
    require(std::ssize(tap) == width(in), "a convolution has {} channels, but its input has {}", tap.size(), width(in));
  const CacheView state =
      add_slot({.kv = static_cast<int>(taps.size()) - 1, .size = width(in)}, Format::F32, {Retention::Rule::State});
  const Value out = add_value(width(in), ValueInfo::Rows::Tokens);
  plan_.ops.emplace_back(ShortConvolution{in, std::move(taps), state.slot, out});
  return out;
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
      add_slot({.kv = heads.values, .size = heads.key_size * heads.value_size}, Format::F32, {Retention::Rule::State});
  const Value out = add_value(values, ValueInfo::Rows::Tokens);
  plan_.ops.emplace_back(GatedDelta{qkv, gates, heads, std::move(decay_rates), state.slot, out});
  return out;
}

Value PlanBuilder::select_rows(Value in) {
  if (plan_[in].rows == ValueInfo::Rows::Outputs) return in;
  const Value out = add_value(plan_[in].width, ValueInfo::Rows::Outputs);
  plan_.ops.emplace_back(SelectRows{in, out});
  return out;
}

void PlanBuilder::begin_layer() { plan_.layers.push_back({next_op(), next_op()}); }

void PlanBuilder::end_layer() { plan_.layers.back().end = next_op(); }

int PlanBuilder::port(int width) {
  plan_.ports.push_back({.width = width});
  return static_cast<int>(plan_.ports.size()) - 1;
}

Value PlanBuilder::feed(int port) {
  const Value out = add_value(plan_.ports.at(port).width, ValueInfo::Rows::Tokens);
  plan_.ops.emplace_back(Feed{port, out});
  return out;
}

void PlanBuilder::emit(Value in, int port) {
  require(plan_[in].rows == ValueInfo::Rows::Outputs, "a plan must select its output rows before it emits them");
  require(width(in) == plan_.ports.at(port).width, "rows of {} do not fit a port of {}", width(in),
          plan_.ports.at(port).width);
  plan_.ops.emplace_back(Emit{in, port});
}

void PlanBuilder::end_pass(Op ending, Value in) {
  require(plan_[in].rows == ValueInfo::Rows::Outputs, "a plan must select its output rows before it ends");
  plan_.ops.push_back(std::move(ending));
  pass_.ops.end = next_op();
  plan_.passes.push_back(pass_);
}

void PlanBuilder::next_pass(Value logits, Pass::Kind kind) {
  end_pass(Sample{logits}, logits);
  pass_ = {.kind = kind, .ops = {.begin = next_op()}};
}

Plan PlanBuilder::finish(Value logits) && {
  end_pass(Sample{logits}, logits);
  return checked_plan();
}

Plan PlanBuilder::finish_with_vectors(Value vectors) && {
  require(plan_.ports.empty(), "a plan that gives the host its rows has no other port");
  plan_.ports.push_back({.width = width(vectors), .to_host = true});
  end_pass(Emit{vectors, 0}, vectors);
  return checked_plan();
}

Plan PlanBuilder::checked_plan() {
  check_rows(plan_);
  check_passes(plan_);
  assign_buffers(plan_);
  return std::move(plan_);
}

}  // namespace sluice
