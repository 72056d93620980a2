#include "reference/interpreter.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

#include "base/error.h"
#include "plan/properties.h"

namespace sluice::reference {
namespace {

// The most that rounding to each type changes a number, relative to it. F32's allows for a few operations.
constexpr double kF32 = 0x1p-22;
constexpr double kF16 = 0x1p-11;
constexpr double kBF16 = 0x1p-8;
constexpr double kF16Subnormal = 0x1p-25;  // absolute
constexpr size_t kInt8Block = 32;

double square(double x) { return x * x; }

Estimate rounded(Estimate x, double precision) { return {x.value, x.spread + square(precision * x.value)}; }
Estimate operator+(Estimate a, Estimate b) { return rounded({a.value + b.value, a.spread + b.spread}, kF32); }
Estimate operator*(Estimate a, Estimate b) {
  const double spread = square(a.value) * b.spread + square(b.value) * a.spread + a.spread * b.spread;
  return rounded({a.value * b.value, spread}, kF32);
}

double largest_magnitude(std::span<const Estimate> row) {
  double largest = 0;
  for (const Estimate& x : row) largest = std::max(largest, std::abs(x.value));
  return largest;
}

void round_to_int8(std::span<Estimate> row) {
  for (size_t first = 0; first < row.size(); first += kInt8Block) {
    const std::span block = row.subspan(first, kInt8Block);
    const double half_step = largest_magnitude(block) / 254;
    for (Estimate& x : block) x.spread += square(std::min(half_step, std::abs(x.value)));
  }
}

void round_for_cache(Row& row, Format format) {
  if (format == Format::Q8_0) round_to_int8(row);
  for (Estimate& x : row) {
    x = rounded(x, format == Format::BF16 ? kBF16 : kF16);
    x.spread += square(kF16Subnormal);
  }
}

void normalise(std::span<Estimate> row, const RmsNorm& norm) {
  const auto count = static_cast<double>(row.size());
  double mean = norm.epsilon;
  double mean_spread = 0;
  for (const Estimate& x : row) {
    mean += square(x.value) / count;
    mean_spread += square(2 * x.value / count) * x.spread;
  }
  const Estimate scale =
      rounded({1 / std::sqrt(mean), mean_spread / (4 * mean * mean * mean)}, kF32 * std::sqrt(count) / 4);
  for (size_t i = 0; i < row.size(); ++i) row[i] = row[i] * scale * Estimate{norm.weight[i]};
}

// A sum of products that a device adds up in F32, in any order.
class Sum {
 public:
  void add(Estimate a, Estimate b) {
    total_.value += a.value * b.value;
    total_.spread += square(a.value) * b.spread + square(b.value) * a.spread;
    squares_ += square(a.value * b.value);
    ++terms_;
  }
  Estimate total() const {
    return {total_.value, total_.spread + square(kF32 / 4) * terms_ * (squares_ + square(total_.value))};
  }

 private:
  Estimate total_;
  double squares_ = 0;
  double terms_ = 0;
};

Estimate silu(Estimate x) {
  const double sigmoid = 1 / (1 + std::exp(-x.value));
  // The slope, and a margin for how it changes within the spread.
  const double slope = std::min(1.1, std::abs(sigmoid * (1 + x.value * (1 - sigmoid))) + std::sqrt(x.spread));
  return rounded({x.value * sigmoid, square(slope) * x.spread + square(kF32)}, 4 * kF32);
}

// f(x), for an f whose slope is at most `slope`.
Estimate mapped(double value, double slope, Estimate x) {
  return rounded({value, square(slope) * x.spread + square(kF32)}, 4 * kF32);
}

Estimate sigmoid(Estimate x) { return mapped(1 / (1 + std::exp(-x.value)), 0.25, x); }

Estimate gated(const Gating& gating, Estimate gate, Estimate x) {
  switch (gating.kind) {
    case Gating::Kind::Silu: break;
    case Gating::Kind::Sigmoid: return sigmoid(gate) * x;
    case Gating::Kind::Gelu: {
      const double g = gate.value;
      return mapped(g / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (g + 0.044715 * g * g * g))), 1.13, gate) *
             x;
    }
    case Gating::Kind::ClampedSilu: {
      const double g = std::min<double>(gate.value, gating.limit);
      x.value = std::clamp<double>(x.value, -gating.limit, gating.limit);
      return mapped(g / (1 + std::exp(-gating.slope * g)), 1.1, gate) * (x + Estimate{1});
    }
  }
  return silu(gate) * x;
}

Row columns(const Row& row, ptrdiff_t first, ptrdiff_t count) {
  return {row.begin() + first, row.begin() + first + count};
}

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

double Estimate::tolerance() const { return 4 * std::sqrt(spread); }

int first_outlier(std::span<const float> got, const Row& expected) {
  for (size_t i = 0; i < expected.size(); ++i) {
    if (!(std::abs(got[i] - expected[i].value) <= expected[i].tolerance())) return static_cast<int>(i);
  }
  return -1;
}

Interpreter::Interpreter(const Plan& plan, Rounding rounding, std::vector<std::vector<Token>> sequences)
    : plan_(plan), rounding_(rounding), sequences_(std::move(sequences)) {
  for (const Op& op : plan[plan.text().ops]) {
    if (const std::optional<Value> written = properties(op).result.value) writers_[written->id] = &op;
    if (const auto* store = std::get_if<RopeAndStore>(&op); store != nullptr && store->stores)
      storers_[store->keys.slot] = &op;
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

Row Interpreter::evaluate(const Embed& op, Place place) {
  std::vector<float> weights(op.table.columns);
  decode(op.table.format, op.table.row(sequences_.at(place.sequence).at(place.position)), weights);
  Row row(weights.size());
  std::ranges::transform(weights, row.begin(), [&](float weight) {
    return op.scale == 1 ? Estimate{weight} : Estimate{weight} * Estimate{op.scale};
  });
  return row;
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
    out.push_back(total);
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
  if (op.residual) {
    const Row& residual = value(*op.residual, place);
    for (size_t i = 0; i < out.size(); ++i) out[i] = out[i] + residual[i];
  }
  return out;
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
    const Row gate = project(op.gate, in);
    Row hidden = project(op.up, in);
    for (size_t i = 0; i < hidden.size(); ++i) hidden[i] = gated(op.gating, gate[i], hidden[i]);
    const Row result = project(op.down, hidden);
    for (size_t i = 0; i < out.size(); ++i) out[i] = out[i] + result[i] * routes[used + rank];
  }
  if (op.residual) {
    const Row& residual = value(*op.residual, place);
    for (size_t i = 0; i < out.size(); ++i) out[i] = out[i] + residual[i];
  }
  return out;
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
    if (op.gate) x = gated(op.gating, value(*op.gate, place)[i % plan_[*op.gate].width], x);
    if (op.residual) x = x + value(*op.residual, place)[i];
    x = x * Estimate{op.scale};
    if (op.softcap != 0) x = mapped(op.softcap * std::tanh(x.value / op.softcap), 1, x);
  }
  return out;
}

Row Interpreter::evaluate(const ShortConvolution& op, Place place) {
  std::vector<Sum> sums(plan_[op.out].width);
  const auto taps = static_cast<int>(op.taps.size());
  for (int back = 0; back < taps && back <= place.position; ++back) {
    const Row& in = value(op.in, {place.sequence, place.position - back});
    for (size_t i = 0; i < sums.size(); ++i) sums[i].add({op.taps[taps - 1 - back][i]}, in[i]);
  }
  Row out(sums.size());
  std::ranges::transform(sums, out.begin(), [](const Sum& sum) { return silu(sum.total()); });
  return out;
}

Row Interpreter::evaluate(const GatedDelta& op, Place place) {
  for (int position = 0; position < place.position; ++position) value(op.out, {place.sequence, position});
  const ptrdiff_t key_size = op.heads.key_size;
  const ptrdiff_t value_size = op.heads.value_size;
  const Row& qkv = value(op.qkv, place);
  const Row& gates = value(op.gates, place);
  Row& states = states_[{op.slot, place.sequence}];
  states.resize(op.heads.values * key_size * value_size);
  const auto factor = [&](Estimate x) { return rounded(x, rounding_.half_products ? kF16 : 0); };
  const auto of_length = [&](double length, int head) {
    const auto size = static_cast<double>(key_size);
    Row row = columns(qkv, head * key_size, key_size);
    normalise(row,
              {std::vector(key_size, static_cast<float>(length / std::sqrt(size))), static_cast<float>(1e-6 / size)});
    for (Estimate& x : row) x = factor(x);
    return row;
  };

  Row out;
  for (int head = 0; head < op.heads.values; ++head) {
    const int key_head = op.heads.tiled ? head % op.heads.keys : head * op.heads.keys / op.heads.values;
    const Row query = of_length(1 / std::sqrt(key_size), key_head);
    const Row key = of_length(1, op.heads.keys + key_head);
    const Estimate decay =
        mapped(std::pow(1 + std::exp(gates[head].value), op.decay_rates[head]), op.decay_rates[head], gates[head]);
    for (ptrdiff_t column = 0; column < value_size; ++column) {
      const std::span state(&states[(head * value_size + column) * key_size], key_size);
      Sum error;
      error.add({1}, qkv[2 * key_size * op.heads.keys + head * value_size + column]);
      for (ptrdiff_t k = 0; k < key_size; ++k)
        error.add({-key[k].value, key[k].spread}, factor(state[k] = state[k] * decay));
      const Estimate change = factor(factor(error.total()) * factor(sigmoid(gates[op.heads.values + head])));
      Sum result;
      for (ptrdiff_t k = 0; k < key_size; ++k) result.add(query[k], factor(state[k] = state[k] + key[k] * change));
      out.push_back(result.total());
    }
  }
  return out;
}

void Interpreter::rotate(const Rope& rope, int position, std::span<Estimate> head) const {
  const size_t pairs = rope.frequencies.size();
  const bool adjacent = rope.pairing == Rope::Pairing::Adjacent;
  for (size_t pair = 0; pair < pairs; ++pair) {
    const double angle = position * static_cast<double>(rope.frequencies[pair]);
    const double spread = rounding_.float_angles ? square(kF32 * (angle / 2 + 4)) : square(kF32);
    const Estimate cosine{rope.magnitude * std::cos(angle), spread};
    const Estimate sine{rope.magnitude * std::sin(angle), spread};
    Estimate& x = head[adjacent ? 2 * pair : pair];
    Estimate& y = head[adjacent ? 2 * pair + 1 : pairs + pair];
    std::tie(x, y) = std::pair(x * cosine + y * Estimate{-sine.value, spread}, x * sine + y * cosine);
  }
}

Row Interpreter::rotated_heads(const RopeAndStore& op, const std::optional<RmsNorm>& norm, int first, int count,
                               Place place) {
  const ptrdiff_t size = op.heads.size;
  Row out = columns(value(op.qkv, place), first * size, count * size);
  for (int index = 0; index < count; ++index) {
    const std::span head(out.begin() + index * size, size);
    if (norm) normalise(head, *norm);
    rotate(op.rope, place.position, head);
  }
  return out;
}

// A 16-bit product takes queries and weights in the type of the keys and values that they meet.
double Interpreter::attention_precision(const CacheView& view) const {
  if (!rounding_.half_products) return kF32;
  return plan_.slots[view.slot].format == Format::BF16 ? kBF16 : kF16;
}

Row Interpreter::evaluate(const RopeAndStore& op, Place place) {
  Row queries = rotated_heads(op, op.query_norm, 0, op.heads.queries, place);
  for (Estimate& x : queries) x = rounded(x, attention_precision(op.keys));
  return queries;
}

Row Interpreter::evaluate(const RopeAndStoreLatent& op, Place place) {
  Row queries = value(op.queries, place);
  for (size_t first = op.norm.weight.size(); first < queries.size(); first += op.keys.width)
    rotate(op.rope, place.position, std::span(queries).subspan(first));
  for (Estimate& x : queries) x = rounded(x, attention_precision(op.keys));
  return queries;
}

const Interpreter::Stored& Interpreter::stored(int key_slot, Place place) {
  Stored& entry = stored_[{key_slot, place}];
  if (!entry.keys.empty()) return entry;
  if (const auto* latent = std::get_if<RopeAndStoreLatent>(storers_.at(key_slot))) {
    const ptrdiff_t rank = std::ssize(latent->norm.weight);
    entry.keys = value(latent->latent, place);
    normalise(std::span(entry.keys).first(rank), latent->norm);
    rotate(latent->rope, place.position, std::span(entry.keys).subspan(rank));
    round_for_cache(entry.keys, plan_.slots[key_slot].format);
    entry.values = columns(entry.keys, 0, rank);
    return entry;
  }
  const auto& op = std::get<RopeAndStore>(*storers_.at(key_slot));
  const Row& qkv = value(op.qkv, place);
  entry.keys = rotated_heads(op, op.key_norm, op.heads.queries, op.heads.kv, place);
  entry.values.assign(qkv.end() - std::ssize(entry.keys), qkv.end());
  for (size_t first = 0; op.value_norm && first < entry.values.size(); first += op.heads.size)
    normalise(std::span(entry.values).subspan(first, op.heads.size), *op.value_norm);
  round_for_cache(entry.keys, plan_.slots[op.keys.slot].format);
  round_for_cache(entry.values, plan_.slots[op.values.slot].format);
  return entry;
}

Row Interpreter::evaluate(const Attention& op, Place place) {
  const double value_precision = attention_precision(op.values);
  std::vector<const Stored*> seen;
  for (int key = op.window > 0 ? std::max(0, place.position - op.window + 1) : 0; key <= place.position; ++key) {
    seen.push_back(&stored(op.keys.slot, {place.sequence, key}));
  }
  const Row& queries = value(op.queries, place);
  const size_t size = op.heads.size;
  const size_t value_size = op.values.width;

  Row out;
  for (int head = 0; head < op.heads.queries; ++head) {
    const size_t shared = head / (op.heads.queries / op.heads.kv) * size;
    Row scores;
    for (const Stored* past : seen) {
      Sum dot;
      for (size_t i = 0; i < size; ++i) dot.add(queries[head * size + i], past->keys[shared + i]);
      Estimate score = dot.total() * Estimate{op.scale};
      if (op.softcap != 0) {
        score = {op.softcap * std::tanh(score.value / op.softcap), score.spread + square(kF32 * op.softcap)};
      }
      scores.push_back(score);
    }
    const double largest = std::ranges::max(scores, {}, &Estimate::value).value;
    double total = op.sinks.empty() ? 0 : std::exp(op.sinks[head] - largest);
    for (Estimate& score : scores) total += score.value = std::exp(score.value - largest);

    std::vector<Sum> sums(value_size);
    for (size_t key = 0; key < seen.size(); ++key) {
      const Estimate weight = rounded({scores[key].value / total}, value_precision);
      for (size_t i = 0; i < value_size; ++i) sums[i].add(weight, seen[key]->values[shared + i]);
    }
    Row mixed(value_size);
    std::ranges::transform(sums, mixed.begin(), &Sum::total);
    // An error in a score pulls the result towards that key's value.
    for (size_t key = 0; key < seen.size(); ++key) {
      const double pull = square(scores[key].value / total) * scores[key].spread;
      for (size_t i = 0; i < value_size; ++i)
        mixed[i].spread += pull * square(seen[key]->values[shared + i].value - mixed[i].value);
    }
    for (const Estimate& x : mixed) out.push_back(rounded(x, value_precision));
  }
  return out;
}

}  // namespace sluice::reference
