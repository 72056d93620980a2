#include "reference/interpreter.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/error.h"
#include "plan/properties.h"

namespace sluice::reference {
namespace {

// The indices of the `count` largest, largest first, with ties going to the lower index.
std::vector<size_t> best_of(std::span<const double> scores, int count) {
  std::vector<size_t> order(scores.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, [&](size_t a, size_t b) { return scores[a] > scores[b]; });
  order.resize(count);
  return order;
}

// The share of each number in their sum.
Row shares(Row parts) {
  Estimate total{1e-20};
  for (const Estimate& part : parts) total = total + part;
  const Estimate inverse{1 / total.value, total.spread / square(square(total.value))};
  for (Estimate& part : parts) part = part * inverse;
  return parts;
}

Row expert_scores(Row logits, Routing::Scoring scoring) {
  const bool softmax = scoring == Routing::Scoring::Softmax;
  const double largest = softmax ? std::ranges::max(logits, {}, &Estimate::value).value : 0;
  for (Estimate& x : logits) {
    const double score = softmax ? std::exp(x.value - largest) : 1 / (1 + std::exp(-x.value));
    const double slope = softmax ? score : score * (1 - score);
    x = rounded({score, square(slope) * x.spread}, (4 + std::abs(x.value - largest)) * kF32);
  }
  return softmax ? shares(logits) : logits;
}

}  // namespace

Interpreter::Interpreter(const Plan& plan, Rounding rounding, std::vector<std::vector<Token>> sequences)
    : plan_(plan), rounding_(rounding), sequences_(std::move(sequences)) {
  for (const Op& op : plan.ops) {
    if (const std::optional<Value> written = properties(op).result.value) writers_[written->id] = &op;
    if (const auto* store = std::get_if<RopeAndStore>(&op); store != nullptr && store->stores)
      storers_[store->keys.slot] = &op;
    if (const auto* store = std::get_if<StoreBlockKeys>(&op)) storers_[store->indexer.slot] = &op;
    if (const auto* store = std::get_if<RopeAndStoreLatent>(&op)) storers_[store->keys.slot] = &op;
  }
}

const Row& Interpreter::logits(int sequence, int position) {
  return value(properties(plan_[plan_.text().ops].back()).reads.front(), {sequence, position});
}

Row Interpreter::evaluate(const Feed& /*op*/, Place /*place*/) {
  fail("the reference follows the text pass, which no port feeds");
}

const Row& Interpreter::value(Value value, Place place) {
  Row& row = values_[{value.id, place}];
  if (row.empty()) row = std::visit([&](const auto& op) { return evaluate(op, place); }, *writers_.at(value.id));
  return row;
}

Row Interpreter::plus(Row row, std::optional<Value> residual, Place place) {
  for (size_t i = 0; residual && i < row.size(); ++i) row[i] = row[i] + value(*residual, place)[i];
  return row;
}

int Interpreter::index_of(Embed::Index index, Place place) const {
  if (index == Embed::Index::Token) return sequences_.at(place.sequence).at(place.position);
  if (index == Embed::Index::Position) return place.position;
  if (index == Embed::Index::Row) return cell_at(place).row;
  if (index == Embed::Index::Column) return cell_at(place).column;
  return second_segments_.contains(place.sequence) && place.position >= second_segments_.at(place.sequence) ? 1 : 0;
}

Row Interpreter::evaluate(const Embed& op, Place place) {
  std::vector<float> weights(op.table.columns);
  decode(op.table.format, op.table.row(index_of(op.index, place)), weights);
  const double scale = static_cast<double>(op.scale) * op.table.scale;
  Row row(weights.size());
  std::ranges::transform(weights, row.begin(), [&](float weight) {
    return scale == 1 ? Estimate{weight} : Estimate{weight} * Estimate{scale};
  });
  return plus(row, op.residual, place);
}

Row Interpreter::evaluate(const Pool& op, Place place) {
  const int rows = length(place.sequence);
  if (op.kind != Pool::Kind::Mean) return value(op.in, {place.sequence, op.kind == Pool::Kind::First ? 0 : rows - 1});
  std::vector<Sum> sums(plan_[op.in].width);
  for (int position = 0; position < rows; ++position) {
    const Row& row = value(op.in, {place.sequence, position});
    for (size_t i = 0; i < sums.size(); ++i) sums[i].add(row[i], {1});
  }
  Row out;
  for (const Sum& sum : sums) out.push_back(sum.total() * Estimate{1.0 / rows});
  return out;
}

Row Interpreter::evaluate(const BlockConvolution& op, Place place) {
  const int width = plan_[op.in].width;
  const Row& offsets = value(op.offsets, place);
  std::vector<Sum> sums(width);
  for (int tap = 0; tap < std::ssize(op.taps) / width && tap <= place.position; ++tap) {
    const Row& in = value(op.in, {place.sequence, place.position - tap});
    for (int i = 0; i < width; ++i)
      sums[i].add(Estimate{op.taps[tap * width + i]} + offsets[op.first_offset + (tap * width + i) / op.group], in[i]);
  }
  Row out;
  for (const Sum& sum : sums) out.push_back(sum.total());
  return out;
}

Row Interpreter::evaluate(const Candidates& op, Place place) {
  const Row& logits = value(op.logits, place);
  std::vector<double> scores(logits.size());
  std::ranges::transform(logits, scores.begin(), &Estimate::value);
  const std::vector<size_t> best = best_of(scores, op.count);
  Row out;
  for (const size_t id : best) out.push_back({static_cast<double>(id)});
  for (const size_t id : best) out.push_back(logits[id]);
  if (op.extra) std::ranges::copy(value(*op.extra, place), std::back_inserter(out));
  return out;
}

Row Interpreter::input(const Input& input, Place place) {
  Row in = value(input.value, place);
  if (input.norm) normalise(in, *input.norm);
  return in;
}

Row Interpreter::product(const Weight& weight, Row in) {
  const bool quantized = traits(weight.format).block_weights > 1;
  const double precision = rounding_.half_products ? kF16 : kF32;
  if (quantized && rounding_.int8_activations) round_to_int8(in);
  if (rounding_.half_products) {
    // The row is scaled to fit F16, so its smallest elements may become subnormal.
    const double underflow = largest_magnitude(in) * kF16Subnormal * 16;
    for (Estimate& x : in) x = rounded({x.value, x.spread + square(underflow)}, kF16);
  }

  std::vector<float>& weights = decoded_[&weight];
  if (weights.empty()) {
    weights.resize(weight.rows * weight.columns);
    decode(weight.format, weight.data, weights);
  }
  Row out;
  for (auto first = weights.begin(); first != weights.end(); first += weight.columns) {
    const std::span<const float> row(first, in.size());
    // A quantized weight is a difference of two terms, which are rounded at the size of the row's larger weights.
    const double terms = quantized ? std::abs(std::ranges::max(row)) : 0;
    const double floor = square(precision * terms) +
                         (rounding_.half_products && weight.format != Format::F16 ? square(kF16Subnormal) : 0);
    Sum sum;
    for (size_t k = 0; k < in.size(); ++k) sum.add({row[k], square(precision * row[k]) + floor}, in[k]);
    Estimate total = sum.total();
    // A group's weights share the rounding of its scale and of its offset, so those errors add up in step.
    for (size_t first_k = 0; quantized && rounding_.half_products && first_k < in.size(); first_k += kInt8Block) {
      double inputs = 0;
      double products = 0;
      for (size_t k = first_k; k < first_k + kInt8Block; ++k) {
        inputs += in[k].value;
        products += row[k] * in[k].value;
      }
      total.spread += square(kF16) * (square(terms * inputs) + square(products));
    }
    if (!quantized && rounding_.half_sums) total.spread += spread_of_half_sums(row, in);
    out.push_back(weight.scale == 1 ? total : total * Estimate{weight.scale});
  }
  return out;
}

Row Interpreter::evaluate(const Linear& op, Place place) {
  Row out;
  for (const Projection& part : op.parts) {
    const Row sums = product(part.weight, input(op.in, place));
    for (size_t i = 0; i < sums.size(); ++i)
      out.push_back(part.bias.empty() ? sums[i] : sums[i] + Estimate{part.bias[i]});
  }
  return plus(out, op.residual, place);
}

Row Interpreter::evaluate(const GatedLinear& op, Place place) {
  const Row gate = product(op.gate, input(op.in, place));
  Row out = product(op.up, input(op.in, place));
  for (size_t i = 0; i < out.size(); ++i) out[i] = gated(op.gating, gate[i], out[i]);
  return out;
}

Row Interpreter::evaluate(const Route& op, Place place) {
  const Row scores = expert_scores(value(op.logits, place), op.scoring);
  std::vector<double> selection;
  for (size_t i = 0; i < scores.size(); ++i)
    selection.push_back(scores[i].value + (op.selection_bias.empty() ? 0 : op.selection_bias[i]));

  const size_t group_size = scores.size() / op.groups;
  std::vector<double> group_scores(op.groups);
  for (size_t group = 0; group < group_scores.size(); ++group) {
    const auto members = std::span(selection).subspan(group * group_size, group_size);
    for (const size_t best : best_of(members, op.group_best)) group_scores[group] += members[best];
  }
  const std::vector<size_t> open = best_of(group_scores, op.groups_used);
  for (size_t i = 0; i < selection.size(); ++i) {
    if (std::ranges::count(open, i / group_size) == 0) selection[i] = -HUGE_VAL;
  }

  Row out;
  Row weights;
  for (const size_t expert : best_of(selection, op.used)) {
    out.push_back({static_cast<double>(expert)});
    weights.push_back(scores[expert]);
  }
  for (const Estimate& weight : op.renormalize ? shares(weights) : weights) out.push_back(weight * Estimate{op.scale});
  for (int rank = 0; rank < op.used && !op.expert_scales.empty(); ++rank)
    out[op.used + rank] = out[op.used + rank] * Estimate{op.expert_scales[static_cast<size_t>(out[rank].value)]};
  return out;
}

Row Interpreter::evaluate(const Experts& op, Place place) {
  const Row& routes = value(op.routes, place);
  const Row in = input(op.in, place);
  const size_t used = routes.size() / 2;
  Row out(plan_[op.out].width);
  for (size_t rank = 0; rank < used; ++rank) {
    const auto expert = static_cast<size_t>(routes[rank].value);
    const auto project = [&](const ExpertWeights& weights, Row from) {
      if (rounding_.int8_experts && traits(weights.matrices.front().format).block_weights > 1) round_to_int8(from);
      Row sums = product(weights.matrices.at(expert), from);
      for (size_t i = 0; i < sums.size() && !weights.bias.empty(); ++i)
        sums[i] = sums[i] + Estimate{weights.bias[expert * sums.size() + i]};
      return sums;
    };
    const Row gate = op.has_gate() ? project(op.gate, in) : Row{};
    Row hidden = project(op.up, in);
    for (size_t i = 0; i < hidden.size(); ++i)
      hidden[i] = op.has_gate() ? gated(op.gating, gate[i], hidden[i]) : activated(op.gating.activation, hidden[i]);
    const Row result = project(op.down, hidden);
    for (size_t i = 0; i < out.size(); ++i) out[i] = out[i] + result[i] * routes[used + rank];
  }
  return plus(out, op.residual, place);
}

Row Interpreter::evaluate(const HeadLinear& op, Place place) {
  const Row& in = value(op.in, place);
  const ptrdiff_t size = std::ssize(in) / std::ssize(op.matrices);
  Row out;
  for (ptrdiff_t head = 0; head < std::ssize(op.matrices); ++head) {
    const Weight& weight = op.matrices[head];
    std::ranges::copy(product(weight, columns(in, head * size, weight.columns)), std::back_inserter(out));
    std::ranges::copy(columns(in, head * size + weight.columns, size - weight.columns), std::back_inserter(out));
  }
  return out;
}

Row Interpreter::evaluate(const Combine& op, Place place) {
  Row out = columns(value(op.in, place), op.first_column, plan_[op.out].width);
  for (size_t first = 0; op.norm && first < out.size(); first += op.norm->weight.size())
    normalise(std::span(out).subspan(first, op.norm->weight.size()), *op.norm);
  for (size_t i = 0; i < out.size(); ++i) {
    Estimate& x = out[i];
    x = activated(op.activation, x);
    if (op.gate) x = gated(op.gating, value(*op.gate, place)[i % plan_[*op.gate].width], x);
    if (op.residual) x = x + value(*op.residual, place)[i];
    x = x * Estimate{op.scale};
    if (op.softcap != 0) x = mapped(op.softcap * std::tanh(x.value / op.softcap), 1, x);
  }
  return out;
}

}  // namespace sluice::reference
