// The ops on several residual streams.

#include <algorithm>
#include <cmath>

#include "reference/interpreter.h"

namespace sluice::reference {

Row Interpreter::evaluate(const MixStreams& op, Place place) {
  const Row& in = value(op.in, place);
  const Row& gates = value(op.gates, place);
  std::vector<Sum> sums(plan_[op.out].width);
  // A device may mix the streams as a product has read them.
  const double precision = rounding_.half_products ? kF16 : 0;
  for (size_t i = 0; i < in.size(); ++i)
    sums[i % sums.size()].add(rounded(in[i], precision), activated(Activation::Sigmoid, gates[i]));
  const Estimate share{1.0 * plan_[op.out].width / plan_[op.in].width};
  Row out;
  for (const Sum& sum : sums) out.push_back(sum.total() * share);
  return out;
}

Row Interpreter::evaluate(const SpreadStreams& op, Place place) {
  const Row& in = value(op.in, place);
  Row out(plan_[op.out].width);
  for (size_t i = 0; i < out.size(); ++i) {
    out[i] = in[i % in.size()];
    if (op.gates)
      out[i] = out[i] * (activated(Activation::Sigmoid, value(*op.gates, place)[i / in.size()]) * Estimate{op.gain});
  }
  return plus(out, op.residual, place);
}

Row Interpreter::evaluate(const MatchStreams& op, Place place) {
  const Row& first = value(op.first, place);
  const Row& second = value(op.second, place);
  std::vector<Sum> sums(plan_[op.out].width);
  const size_t width = first.size() / sums.size();
  for (size_t i = 0; i < first.size(); ++i) sums[i / width].add(first[i], second[i]);
  Row out;
  for (const Sum& sum : sums) {
    const Estimate match = sum.total() * Estimate{1 / std::sqrt(width)};
    const double root = std::sqrt(std::max(std::abs(match.value), 1e-6));
    out.push_back(mapped(match.value == 0 ? 0 : std::copysign(root, match.value), 1 / root, match));
  }
  return out;
}

}  // namespace sluice::reference
