// The builder's ops for images.

#include <algorithm>

#include "base/error.h"
#include "plan/builder.h"
#include "plan/properties.h"

namespace sluice {

Value PlanBuilder::splice(Value x, int part) {
  if (pass_.kind != Pass::Kind::Text) return x;
  const Value out = add_value(width(x), ValueInfo::Rows::Tokens);
  plan_.ops.emplace_back(Splice{.first_column = part * width(x), .residual = x, .adds = part > 0, .out = out});
  return out;
}

PlanBuilder PlanBuilder::begin_image_pass(Plan plan) {
  PlanBuilder builder;
  builder.plan_ = std::move(plan);
  builder.plan_.buffers = 0;  // they are all assigned again
  builder.pass_ = {.kind = Pass::Kind::Image, .ops = {.begin = builder.next_op()}};
  return builder;
}

Value PlanBuilder::patches(int first_column, int columns) {
  const Value out = add_value(columns, ValueInfo::Rows::Tokens);
  plan_.image.patch_width = std::max(plan_.image.patch_width, first_column + columns);
  plan_.ops.emplace_back(Splice{.first_column = first_column, .out = out});
  return out;
}

KvViews PlanBuilder::tile_cache(const Heads& heads) {
  require(heads.size > 0 && heads.kv > 0 && heads.queries > 0 && heads.queries % heads.kv == 0,
          "{} query heads of size {} cannot share {} KV heads", heads.queries, heads.size, heads.kv);
  const Retention retention{Retention::Rule::Step};
  if (!tile_cache_) tile_cache_ = {add_slot(heads, Format::F16, retention), add_slot(heads, Format::F16, retention)};
  return *tile_cache_;
}

Value PlanBuilder::activate(Value in, Activation activation) {
  const Value out = combine(in, {.activation = activation});
  std::get<Combine>(plan_.ops.back()).in_place = true;
  return out;
}

Value PlanBuilder::merge(Value in, int group) {
  const Value out = add_value(int64_t{group} * width(in), plan_[in].rows);
  plan_.ops.emplace_back(Copy{.in = in, .group = group, .out = out});
  return out;
}

Value PlanBuilder::clamp(Value in, Bounds bounds) { return bounds == Bounds{} ? in : join({{in, bounds}}); }

Value PlanBuilder::join(const std::vector<std::pair<Value, Bounds>>& parts) {
  int64_t total = 0;
  for (const auto& part : parts) total += width(part.first);
  std::optional<Value> joined;
  int column = 0;
  for (const auto& [in, bounds] : parts) {
    const Value out = add_value(total, plan_[in].rows);
    plan_.ops.emplace_back(Copy{.in = in, .bounds = bounds, .first_column = column, .rest = joined, .out = out});
    joined = out;
    column += width(in);
  }
  return joined.value();
}

void PlanBuilder::deliver(Value in, int part) {
  const auto first = std::ranges::find_if(plan_.ops, [](const Op& op) { return std::holds_alternative<Splice>(op); });
  require(first - plan_.ops.begin() < pass_.ops.begin, "the model takes no images");
  const int wanted = width(std::get<Splice>(*first).out);
  require(width(in) == wanted, "the image encoder was made for another model: one of width {}, and not {}", width(in),
          wanted);
  plan_.image.row_width = std::max(plan_.image.row_width, (part + 1) * wanted);
  plan_.ops.emplace_back(Deliver{in, part * wanted});
}

Plan PlanBuilder::finish_with_image(int most_rows, bool bidirectional) && {
  pass_.ops.end = next_op();
  plan_.passes.push_back(pass_);
  for (const Op& op : plan_[pass_.ops]) {
    const OpProperties flow = properties(op);
    const int patches = flow.reads.empty() ? 1 : plan_[flow.reads.front()].patches;
    const auto* copy = std::get_if<Copy>(&op);
    if (flow.result.value) plan_.values[flow.result.value->id].patches = patches * (copy != nullptr ? copy->group : 1);
    if (std::holds_alternative<Deliver>(op)) plan_.image.group = patches;
  }
  plan_.image.most_rows = most_rows;
  plan_.image.bidirectional = bidirectional;
  return checked_plan();
}

}  // namespace sluice
