#include "plan/plan.h"

#include <algorithm>

#include "plan/properties.h"

namespace sluice {

const Pass* Plan::find(Pass::Kind kind) const {
  const auto found = std::ranges::find(passes, kind, &Pass::kind);
  return found == passes.end() ? nullptr : &*found;
}

int Plan::layer_of(int op) const {
  const auto found = std::ranges::find_if(layers, [&](OpRange layer) { return layer.contains(op); });
  return found == layers.end() ? -1 : static_cast<int>(found - layers.begin());
}

int Plan::patches_of(int op) const {
  const Pass* pass = find(Pass::Kind::Image);
  if (pass == nullptr || !pass->ops.contains(op)) return 0;
  const OpProperties flow = properties(ops[op]);
  return (*this)[flow.result.value ? *flow.result.value : flow.reads.front()].patches;
}

std::vector<Retention> Plan::kept_pools() const {
  return {pools.begin(), std::ranges::find(pools, Retention::Rule::Step, &Retention::rule)};
}

bool Plan::has_state() const { return std::ranges::count(pools, Retention::Rule::State, &Retention::rule) > 0; }

bool Plan::needs_whole_runs() const {
  return std::ranges::any_of((*this)[text().ops],
                             [](const Op& op) { return properties(op).reach == OpProperties::Reach::WholeRun; });
}

bool Plan::relays() const {
  const auto* ending = std::get_if<Emit>(&ops[text().ops.end - 1]);
  return ending != nullptr && ports[ending->port].relays;
}

int Plan::output_width() const {
  const Op& ending = ops[text().ops.end - 1];
  return (*this)[generates() ? std::get<Sample>(ending).logits : std::get<Emit>(ending).in].width;
}

int Plan::vector_width(const Pass& pass) const {
  const auto* emit = std::get_if<Emit>(&ops[pass.ops.end - 1]);
  return emit != nullptr && ports[emit->port].to_host ? ports[emit->port].width : 0;
}

int Plan::vocabulary() const {
  if (relays()) return 0;
  return generates() ? output_width() : static_cast<int>(std::get<Embed>(ops.front()).table.rows);
}

}  // namespace sluice
