// The ops that keep a state.

#include <algorithm>
#include <cmath>

#include "reference/interpreter.h"

namespace sluice::reference {

Row Interpreter::evaluate(const ShortConvolution& op, Place place) {
  std::vector<Sum> sums(plan_[op.out].width);
  const auto taps = static_cast<int>(op.taps.size());
  for (int back = 0; back < taps && back <= place.position; ++back) {
    const Row& in = value(op.in, {place.sequence, place.position - back});
    for (size_t i = 0; i < sums.size(); ++i) sums[i].add({op.taps[taps - 1 - back][i]}, in[i]);
  }
  for (size_t i = 0; i < op.bias.size(); ++i) sums[i].add({op.bias[i]}, {1});
  Row out;
  for (const Sum& sum : sums) out.push_back(activated(op.activation, sum.total()));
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
      const Estimate change =
          factor(factor(error.total()) * factor(activated(Activation::Sigmoid, gates[op.heads.values + head])));
      Sum result;
      for (ptrdiff_t k = 0; k < key_size; ++k) result.add(query[k], factor(state[k] = state[k] + key[k] * change));
      out.push_back(result.total());
    }
  }
  return out;
}

Row Interpreter::evaluate(const SelectiveScan& op, Place place) {
  for (int position = 0; position < place.position; ++position) value(op.out, {place.sequence, position});
  const auto [heads, size, groups, state_size] = op.heads;
  const Row& in = value(op.in, place);
  Row& states = states_[{op.slot, place.sequence}];
  states.resize(static_cast<size_t>(heads) * size * state_size);
  auto state = states.begin();

  Row out;
  for (int head = 0; head < heads; ++head) {
    const Estimate step = value(op.steps, place)[head];
    const Estimate dt = mapped(std::log1p(std::exp(step.value)), 1, step);
    const double factor = std::exp(op.decay_rates[head] * dt.value);
    const Estimate decay = mapped(factor, op.decay_rates[head] * factor, dt);
    const int b = heads * size + head * groups / heads * state_size;
    const int c = b + groups * state_size;
    for (int column = 0; column < size; ++column) {
      const Estimate x = in[head * size + column];
      Sum result;
      result.add({op.skips[head]}, x);
      for (int k = 0; k < state_size; ++k, ++state) {
        *state = *state * decay + in[b + k] * (dt * x);
        result.add(in[c + k], *state);
      }
      out.push_back(result.total());
    }
  }
  return out;
}

}  // namespace sluice::reference
