#include "backend/cuda/encodings.h"

#include "base/overloaded.h"
#include "plan/properties.h"

namespace sluice::cuda {
namespace {

Encoding queries_for(const Plan& plan, const CacheView& keys) {
  return plan.slots.at(keys.slot).format == Format::BF16 ? Encoding::BF16Queries : Encoding::F16Queries;
}

// What the op's last kernel writes.
Encoding computed_by(const Plan& plan, const Op& op) {
  return std::visit(Overloaded{[](const GatedLinear&) { return Encoding::ProductOperand; },
                               [](const Attention&) { return Encoding::ProductOperand; },
                               [](const StoreBlockKeys&) { return Encoding::F16Queries; },
                               [&](const RopeAndStore& rope) { return queries_for(plan, rope.keys); },
                               [&](const RopeAndStoreLatent& rope) { return queries_for(plan, rope.keys); },
                               [](const auto&) { return Encoding::Floats; }},
                    op);
}

// What the op takes besides floats, for a value that is not its residual. Leaving an op out costs only a conversion.
Encoding also_read_by(const Plan& plan, const Op& op) {
  const auto unless_normed = [](const Input& in) { return in.norm ? Encoding::Floats : Encoding::ProductOperand; };
  return std::visit(Overloaded{[&](const Linear& linear) { return unless_normed(linear.in); },
                               [&](const GatedLinear& gated) { return unless_normed(gated.in); },
                               [](const HeadLinear&) { return Encoding::ProductOperand; },
                               [](const Combine&) { return Encoding::ProductOperand; },
                               [](const Hadamard&) { return Encoding::ProductOperand; },
                               [](const SelectRows&) { return Encoding::ProductOperand; },
                               [](const SelectBlocks&) { return Encoding::F16Queries; },
                               [&](const Attention& attention) { return queries_for(plan, attention.keys); },
                               [](const auto&) { return Encoding::Floats; }},
                    op);
}

}  // namespace

std::vector<Encoding> choose_encodings(const Plan& plan) {
  std::vector<Encoding> encodings(plan.values.size(), Encoding::Floats);
  for (const Op& op : plan.ops) {
    const OpProperties flow = properties(op);
    for (const Value read : flow.reads) {
      if (read == flow.result.residual || encodings[read.id] != also_read_by(plan, op))
        encodings[read.id] = Encoding::Floats;
    }
    if (flow.result.value) encodings[flow.result.value->id] = computed_by(plan, op);
  }
  return encodings;
}

}  // namespace sluice::cuda
