#include "plan/builder.h"

#include <algorithm>
#include <iterator>

#include "base/error.h"
#include "plan/buffers.h"
#include "plan/properties.h"

namespace sluice {
namespace {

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

void check_norm(const Norm& norm, int columns) {
  require(!norm.weight.empty() && columns % norm.weight.size() == 0, "a norm has {} weights, but its input has {}",
          norm.weight.size(), columns);
  require(norm.bias.empty() || norm.bias.size() == norm.weight.size(), "a norm has {} weights, but its bias has {}",
          norm.weight.size(), norm.bias.size());
  require(norm.groups > 0 && norm.weight.size() % norm.groups == 0, "a norm's {} weights do not make {} equal groups",
          norm.weight.size(), norm.groups);
}

void check_rows(const Plan& plan) {
  for (const Op& each : plan.ops) {
    const OpProperties op = properties(each);
    if (!op.result.value || std::holds_alternative<SelectRows>(each) || std::holds_alternative<Pool>(each)) continue;
    const ValueInfo::Rows rows = plan[*op.result.value].rows;
    require(std::ranges::all_of(op.reads, [&](Value read) { return plan[read].rows == rows; }),
            "a plan mixes the rows of tokens with those of outputs");
    require(rows == ValueInfo::Rows::Tokens || op.reach != OpProperties::Reach::FillsCache,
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

void PlanBuilder::check_columns(const Weight& weight, Value in) const {
  require(weight.columns == plan_[in].width, "weight {} has {} columns, but its input has {}", weight.name,
          weight.columns, plan_[in].width);
}

void PlanBuilder::check_residual(const Weight& weight, int64_t width, std::optional<Value> residual) const {
  if (!residual) return;
  require(plan_[*residual].width == width, "weight {} has {} rows, but the residual stream has {}", weight.name, width,
          plan_[*residual].width);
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

Value PlanBuilder::add_embedding(Value residual, Weight table, Embed::Index index) {
  check_columns(table, residual);
  const Value out = add_value(table.columns, ValueInfo::Rows::Tokens);
  plan_.ops.emplace_back(Embed{.table = std::move(table), .out = out, .index = index, .residual = residual});
  return out;
}

Input PlanBuilder::norm(Value in, Norm norm) {
  require(std::ssize(norm.weight) == plan_[in].width, "a norm has {} weights, but its input has {}", norm.weight.size(),
          plan_[in].width);
  if (!norm.is_plain()) return {combine(in, {.norm = std::move(norm)})};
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
  const bool activates = options.activation != Activation::Identity;
  plan_.ops.emplace_back(Linear{std::move(in), std::move(parts), activates ? std::nullopt : options.residual, out});
  return activates ? combine(out, {.activation = options.activation, .residual = options.residual}) : out;
}

Weight PlanBuilder::columns_of(const Weight& weight, int64_t first, int64_t count) {
  // Two passes share one copy.
  if (const auto found = cut_weights_.find({weight.data, first}); found != cut_weights_.end()) return found->second;
  const int block = traits(weight.format).block_weights;
  const bool whole_blocks = first % block == 0 && count % block == 0;
  Weight part = weight;
  part.columns = count;
  if (!whole_blocks) part.format = Format::F32;
  std::vector<std::byte> bytes;
  std::vector<float> decoded(weight.columns);
  for (int64_t row = 0; row < weight.rows; ++row) {
    if (!whole_blocks) decode(weight.format, weight.row(row), decoded);
    const std::byte* from = whole_blocks ? weight.row(row) : std::as_bytes(std::span(decoded)).data();
    from += stored_bytes(part.format, first);
    bytes.insert(bytes.end(), from, from + part.row_bytes());
  }
  return cut_weights_[{weight.data, first}] = own(part, std::move(bytes));
}

// As two products, each of which applies its own norm.
Value PlanBuilder::linear_of_joined(Input first, Input second, const Weight& weight) {
  const int cut = width(first.value);
  const int rest = width(second.value);
  require(weight.columns == cut + rest, "weight {} has {} columns, but its inputs have {} and {}", weight.name,
          weight.columns, cut, rest);
  const Value half = linear(std::move(first), {{columns_of(weight, 0, cut)}});
  return linear(std::move(second), {{columns_of(weight, cut, rest)}}, {.residual = half});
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
  const auto& [first, norm, activation, gate, gating, residual, scale, softcap] = combination;
  if (columns == 0) columns = width(in);
  require(first >= 0 && first <= width(in) - columns, "a layer takes {} columns from {} on, of {}", columns, first,
          width(in));
  if (norm) check_norm(*norm, columns);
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
  require(router != plan_.ops.end() && !up.matrices.empty() && !down.matrices.empty(),
          "a layer of experts needs a route and weights");
  const int count = plan_[std::get<Route>(*router).logits].width;
  const int64_t hidden = up.matrices.front().rows;
  const int64_t width = down.matrices.front().rows;
  require(hidden <= kMaxWidth, "the model has experts of width {}; the limit is {}", hidden, kMaxWidth);
  if (!gate.matrices.empty()) check_experts(gate, count, hidden, plan_[in.value].width);
  require(!gate.matrices.empty() || (gate.bias.empty() && !options.gating.clamped),
          "experts without a gate cannot have its bias or its clamp");
  check_experts(up, count, hidden, plan_[in.value].width);
  check_experts(down, count, width, hidden);
  check_residual(down.matrices.front(), width, options.residual);
  const Value out = add_value(width, plan_[in.value].rows);
  plan_.ops.emplace_back(Experts{std::move(in), routes, std::move(gate), std::move(up), std::move(down),
                                 options.residual, out, options.gating});
  return out;
}

Value PlanBuilder::pool(Value in, Pool::Kind kind) {
  require(plan_[in].rows == ValueInfo::Rows::Tokens, "a plan pools rows that it has already selected");
  const Value out = add_value(width(in), ValueInfo::Rows::Outputs);
  plan_.ops.emplace_back(Pool{in, kind, out});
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

void PlanBuilder::begin_draft_pass(Value logits) {
  end_pass(Sample{logits}, logits);
  pass_ = {.kind = Pass::Kind::Draft, .ops = {.begin = next_op()}};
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
