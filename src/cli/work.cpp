#include "cli/work.h"

#include <algorithm>
#include <cmath>

#include "plan/properties.h"

namespace sluice::cli {

Work step_work(const Plan& plan, int sequences, int depth, int tokens, int outputs) {
  Work work;
  const auto rows_of = [&](Value value) {
    return 1.0 * sequences * (plan[value].rows == ValueInfo::Rows::Outputs ? outputs : tokens);
  };
  const auto multiply = [&](const Weight& weight, Value out) {
    const double rows = rows_of(out);
    if (rows > 0)
      work += {static_cast<double>(weight.bytes()), 2 * rows * static_cast<double>(weight.rows * weight.columns)};
  };
  const auto mix = [&](const Experts& experts) {
    const double rows = rows_of(experts.out);
    const double used = plan[experts.routes].width / 2.0;
    // How many experts some row chooses, if rows choose evenly and independently.
    const double read = experts.count() * (1 - std::pow(1 - used / experts.count(), rows));
    for (const Weight& weight : experts.one_expert()) {
      work += {read * static_cast<double>(weight.bytes()),
               2 * rows * used * static_cast<double>(weight.rows * weight.columns)};
    }
  };
  const auto attend = [&](const Attention& attention) {
    int window = attention.window > 0 ? attention.window : depth + tokens;
    if (attention.blocks) window = plan[attention.blocks->numbers].width * attention.blocks->block;
    const int rows = plan[attention.out].rows == ValueInfo::Rows::Outputs ? outputs : tokens;
    if (rows == 0) return;
    double pairs = 0;
    for (int token = tokens - rows + 1; token <= tokens; ++token) pairs += std::min(window, depth + token);
    const double keys = std::min(window + rows - 1, depth + tokens);
    for (const CacheView& view : {attention.keys, attention.values}) {
      const auto row_bytes = static_cast<double>(stored_bytes(plan.slots[view.slot].format, view.width));
      const bool within_keys = view.slot == attention.keys.slot && view.width < attention.keys.width;
      work += {within_keys ? 0 : sequences * keys * attention.heads.kv * row_bytes,
               2 * sequences * pairs * attention.heads.queries * view.width};
    }
  };
  for (const Op& each : plan[plan.text().ops]) {
    const OpProperties op = properties(each);
    if (op.matrices.use == OpProperties::Matrices::Use::Multiplied) {
      for (const Weight* weight : op.matrices.weights) multiply(*weight, *op.result.value);
    } else if (const auto* experts = std::get_if<Experts>(&each)) {
      mix(*experts);
    } else if (const auto* attention = std::get_if<Attention>(&each)) {
      attend(*attention);
    } else if (const auto* select = std::get_if<SelectBlocks>(&each)) {
      const int blocks = (depth + tokens) / select->indexer.block;
      const double elements = blocks > plan[select->out].width ? 1.0 * sequences * blocks * select->indexer.size : 0;
      work += {2 * elements, 2 * elements * tokens * select->indexer.heads};
    } else if (const auto* delta = std::get_if<GatedDelta>(&each)) {
      const double state = 1.0 * sequences * plan.slots[delta->slot].heads * plan.slots[delta->slot].width;
      work += {state * sizeof(float), 6 * state * tokens};
    } else if (const auto* scan = std::get_if<SelectiveScan>(&each)) {
      const double state = 1.0 * sequences * plan.slots[scan->slot].heads * plan.slots[scan->slot].width;
      work += {state * sizeof(float), 4 * state * tokens};
    }
  }
  return work;
}

}  // namespace sluice::cli
