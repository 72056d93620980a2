// RoPE, the KV cache and attention.

#include <algorithm>
#include <bit>
#include <cmath>
#include <tuple>

#include "plan/nibble_rounding.h"
#include "reference/interpreter.h"

namespace sluice::reference {
namespace {

// By the matrix's definition, and not by a device's butterflies.
void transform_hadamard(std::span<Estimate> row, unsigned order) {
  for (size_t first = 0; order > 0 && first < row.size(); first += order) {
    std::vector<Sum> sums(order);
    const double entry = 1 / std::sqrt(order);
    for (unsigned i = 0; i < order; ++i) {
      for (unsigned j = 0; j < order; ++j)
        sums[i].add({std::popcount(i & j) % 2 == 0 ? entry : -entry}, row[first + j]);
    }
    std::ranges::transform(sums, &row[first], &Sum::total);
  }
}

struct NibbleTrial {
  std::vector<double> codes;
  Estimate scale;
  Estimate fit;          // the length of the block's projection on the codes
  bool is_open = false;  // whether a device may come to other codes
};

NibbleTrial try_nibbles(std::span<const Estimate> block, Estimate extreme, double reach) {
  const auto code_of = [](double steps) { return std::clamp(std::floor(steps + 0.5), -8.0, 7.0); };
  const double factor = -reach / extreme.value;
  NibbleTrial trial;
  Sum products;
  double squares = 0;
  for (const Estimate& x : block) {
    const double doubt = (x.tolerance() + extreme.tolerance()) * std::abs(factor) + 16 * kF32;
    const double code = code_of(x.value * factor);
    trial.is_open |= code_of(x.value * factor - doubt) != code_of(x.value * factor + doubt);
    trial.codes.push_back(code);
    products.add({code}, x);
    squares += code * code;
  }
  trial.scale = products.total() * Estimate{1 / squares};
  trial.fit = trial.scale * Estimate{std::copysign(std::sqrt(squares), trial.scale.value)};
  return trial;
}

// Four bits are too coarse to count as a spread, which would hide any fault. So the block is really rounded, and gets a
// spread of about a step only if a device may decide otherwise.
void round_to_nibbles(std::span<Estimate> block) {
  const Estimate extreme = std::ranges::max(block, {}, [](Estimate x) { return std::abs(x.value); });
  if (extreme.value == 0) return;
  const auto are_close = [](Estimate a, Estimate b) {
    return std::abs(a.value - b.value) <= a.tolerance() + b.tolerance();
  };
  std::vector<NibbleTrial> trials(kNibbleTrials);
  for (int index = 0; index < kNibbleTrials; ++index) trials[index] = try_nibbles(block, extreme, nibble_reach(index));
  const NibbleTrial best = std::ranges::max(trials, {}, [](const NibbleTrial& trial) { return trial.fit.value; });

  bool is_open = std::ranges::any_of(block, [&](Estimate x) { return are_close({-x.value, x.spread}, extreme); });
  for (const NibbleTrial& trial : trials)
    is_open |= trial.is_open || (trial.codes != best.codes && are_close(trial.fit, best.fit));
  // The block's numbers share the error of its scale, so those errors add up in step.
  const double scale_spread = kInt8Block * rounded(best.scale, kF16).spread;
  for (size_t i = 0; i < block.size(); ++i) {
    const double if_open = is_open ? square(best.scale.value / 2) + block[i].spread : 0;
    block[i] = {best.codes[i] * best.scale.value, square(best.codes[i]) * scale_spread + if_open};
  }
}

void round_for_cache(Row& row, Format format) {
  if (format == Format::Q8_0) round_to_int8(row);
  for (size_t first = 0; format == Format::Q4_0 && first < row.size(); first += kInt8Block)
    round_to_nibbles(std::span(row).subspan(first, kInt8Block));
  for (Estimate& x : row) {
    x = rounded(x, format == Format::BF16 ? kBF16 : kF16);
    x.spread += square(kF16Subnormal);
  }
}

bool is_chosen(int key, int position, int block, const Row& numbers) {
  const int number = key / block;
  return (number + 1) * block > position + 1 || std::ranges::count(numbers, number, &Estimate::value) > 0;
}

}  // namespace

void Interpreter::rotate(const Rope& rope, Place place, std::span<Estimate> head) const {
  const size_t pairs = rope.frequencies.size();
  const bool adjacent = rope.pairing == Rope::Pairing::Adjacent;
  for (size_t pair = 0; pair < pairs; ++pair) {
    const int position = rope_position(place, rope.axes.empty() ? Rope::Axis::Position : rope.axes[pair]);
    const double angle = position * static_cast<double>(rope.frequencies[pair]);
    const double spread = rounding_.float_angles ? square(kF32 * (angle / 2 + 4)) : square(kF32);
    const Estimate cosine{rope.magnitude * std::cos(angle), spread};
    const Estimate sine{rope.magnitude * std::sin(angle), spread};
    Estimate& x = head[adjacent ? 2 * pair : pair];
    Estimate& y = head[adjacent ? 2 * pair + 1 : pairs + pair];
    std::tie(x, y) = std::pair(x * cosine + y * Estimate{-sine.value, spread}, x * sine + y * cosine);
  }
}

Row Interpreter::rotated_heads(const RopeAndStore& op, const std::optional<Norm>& norm, int first, int count,
                               Place place) {
  const ptrdiff_t size = op.heads.size;
  Row out = columns(value(op.qkv, place), first * size, count * size);
  for (int index = 0; index < count; ++index) {
    const std::span head(out.begin() + index * size, size);
    if (norm) normalise(head, *norm);
    rotate(op.rope, place, head);
  }
  return out;
}

// A 16-bit product takes queries and weights in the type of the keys and values that they meet.
double Interpreter::attention_precision(const CacheView& view) const {
  if (!rounding_.half_products) return kF32;
  return plan_.slots[view.slot].format == Format::BF16 ? kBF16 : kF16;
}

Row Interpreter::finished_queries(Row queries, const Rope& rope, const CacheView& keys, int position) const {
  if (rope.query_period > 0) {
    const int periods = position / rope.query_period;
    const Estimate scale = mapped(1 + rope.query_gain * std::log(1 + periods), 0, {});
    for (Estimate& x : queries) x = x * scale;
  }
  transform_hadamard(queries, keys.hadamard);
  for (Estimate& x : queries) x = rounded(x, attention_precision(keys));
  return queries;
}

Row Interpreter::evaluate(const RopeAndStore& op, Place place) {
  return finished_queries(rotated_heads(op, op.query_norm, 0, op.heads.queries, place), op.rope, op.keys,
                          place.position);
}

Row Interpreter::evaluate(const RopeAndStoreLatent& op, Place place) {
  Row queries = value(op.queries, place);
  for (size_t first = op.norm.weight.size(); first < queries.size(); first += op.keys.width)
    rotate(op.rope, place, std::span(queries).subspan(first));
  return finished_queries(queries, op.rope, op.keys, place.position);
}

const Interpreter::Stored& Interpreter::stored(int key_slot, Place place) {
  Stored& entry = stored_[{key_slot, place}];
  if (!entry.keys.empty()) return entry;
  if (const auto* latent = std::get_if<RopeAndStoreLatent>(storers_.at(key_slot))) {
    const ptrdiff_t rank = std::ssize(latent->norm.weight);
    entry.keys = value(latent->latent, place);
    normalise(std::span(entry.keys).first(rank), latent->norm);
    rotate(latent->rope, place, std::span(entry.keys).subspan(rank));
    transform_hadamard(entry.keys, latent->keys.hadamard);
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
  transform_hadamard(entry.keys, op.keys.hadamard);
  transform_hadamard(entry.values, op.values.hadamard);
  round_for_cache(entry.keys, plan_.slots[op.keys.slot].format);
  round_for_cache(entry.values, plan_.slots[op.values.slot].format);
  return entry;
}

Row Interpreter::evaluate(const Attention& op, Place place) {
  const double value_precision = attention_precision(op.values);
  const int last = last_seen(op.visibility, place);
  std::vector<const Stored*> seen;
  for (int key = op.window > 0 ? std::max(0, place.position - op.window + 1) : 0; key <= last; ++key) {
    if (op.blocks && !is_chosen(key, place.position, op.blocks->block, value(op.blocks->numbers, place))) continue;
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
  if (!op.blocks) return out;
  // If a device may choose other blocks, nothing is known of the result.
  for (Estimate& x : out) x.spread += value(op.blocks->numbers, place).front().spread;
  return out;
}

Row Interpreter::evaluate(const Hadamard& op, Place place) {
  Row row = value(op.in, place);
  transform_hadamard(row, op.order);
  return row;
}

}  // namespace sluice::reference
