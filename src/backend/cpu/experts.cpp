// Tokens are grouped by expert, so that each chosen expert's weights are read once a step. A product's rows do not
// depend on each other, and a token's results are added in rank order, so its bits do not depend on the batch.

#include <algorithm>

#include "backend/cpu/ops.h"

namespace sluice::cpu {
namespace {

Factor factor(const Context& context, const ExpertWeights& weights, int expert) {
  const Weight& weight = weights.matrices[expert];
  return {weight, context.weights[weight], weights.bias.empty() ? nullptr : &weights.bias[expert * weight.rows]};
}

// Shares the panels of all the groups' matrices among the threads, calling body(group, range).
template <class Groups, class Body>
void for_group_panels(ThreadPool& pool, const Groups& groups, const Weight& like, const Body& body) {
  const int64_t panels = panel_count(like);
  share_panels(pool, std::ssize(groups) * panels, [&](PanelRange range) {
    const auto [begin, end] = range;
    for (int64_t group = begin / panels; group * panels < end; ++group)
      body(groups[group], PanelRange{begin - group * panels, end - group * panels});
  });
}

template <class Body>
void for_indices(ThreadPool& pool, int count, int grain, const Body& body) {
  pool.for_ranges(count, grain, [&](int64_t begin, int64_t end, int /*thread*/) {
    for (auto index = static_cast<int>(begin); index < end; ++index) body(index);
  });
}

}  // namespace

Mixture::Mixture(const Capacity& capacity, Carver& carver) {
  int count = 0;
  int64_t lines = 0;
  int64_t outer = 0;
  int64_t hidden = 0;
  for (const Op& op : capacity.plan.ops) {
    const auto* experts = std::get_if<Experts>(&op);
    if (experts == nullptr) continue;
    const Plan& plan = capacity.plan;
    const int64_t visits = capacity.rows(plan[experts->out]) * (plan[experts->routes].width / 2);
    count = std::max(count, experts->count());
    lines = std::max(lines, visits);
    outer = std::max(outer, visits * std::max(plan[experts->in.value].width, plan[experts->out].width));
    hidden = std::max(hidden, visits * experts->up.matrices.front().rows);
  }
  group_of_ = carver.take<int>(count);
  groups_ = carver.take<Group>(count);
  visits_ = carver.take<Visit>(lines);
  outer_ = carver.take<float>(outer);
  hidden_ = carver.take<float>(hidden);
  quantized_ = carver.take<QuantizedSpan>(std::max(outer, hidden) / kSpan);
}

std::span<const Mixture::Group> Mixture::group_by_expert(const Context& context, const Experts& op) const {
  const int used = context.plan[op.routes].width / 2;
  const int visits = context.rows(op.routes) * used;
  const Rows routes = context[op.routes];
  std::fill_n(group_of_, op.count(), -1);
  int groups = 0;
  for (int visit = 0; visit < visits; ++visit) {
    const auto expert = static_cast<int>(routes[visit / used][visit % used]);
    int& group = group_of_[expert];
    if (group < 0) {
      group = groups++;
      groups_[group] = {expert, 0, 0};
    }
    visits_[visit] = {groups_[group].lines++, group};
  }
  for (int group = 1; group < groups; ++group)
    groups_[group].first_line = groups_[group - 1].first_line + groups_[group - 1].lines;
  for (Visit& visit : std::span(visits_, visits)) visit.line += groups_[visit.group].first_line;
  return {groups_, static_cast<size_t>(groups)};
}

void Mixture::run(const Context& context, const Experts& op) const {
  const Kernels& kernels = context.kernels;
  const Weight& up = op.up.matrices.front();
  const Weight& down = op.down.matrices.front();
  const int used = context.plan[op.routes].width / 2;
  const int lines = context.rows(op.routes) * used;
  const Operand inputs{{outer_, up.columns}, quantized_, static_cast<int>(up.columns), lines};
  const Operand hidden{{hidden_, up.rows}, quantized_, static_cast<int>(up.rows), lines};
  const Rows results{outer_, down.rows};
  const std::span<const Group> groups = group_by_expert(context, op);
  const auto quantize = [&](const Operand& operand, const Visit& visit) {
    const Group& group = groups[visit.group];
    operand.slice(group.first_line, group.lines).quantize(kernels, visit.line - group.first_line);
  };

  for_indices(context.pool, lines, 2, [&](int visit) {
    const float* in = context[op.in.value][visit / used];
    float* copy = inputs.floats[visits_[visit].line];
    if (const auto& norm = op.in.norm) {
      kernels.rms_norm(in, norm->weight.data(), norm->epsilon, inputs.width, copy);
    } else {
      std::copy_n(in, inputs.width, copy);
    }
    if (is_quantized(up) || (op.has_gate() && is_quantized(op.gate.matrices.front()))) quantize(inputs, visits_[visit]);
  });
  for_group_panels(context.pool, groups, up, [&](const Group& group, PanelRange range) {
    const Operand in = inputs.slice(group.first_line, group.lines);
    const Factor ups = factor(context, op.up, group.expert);
    const Rows out{hidden.floats[group.first_line], hidden.width};
    if (!op.has_gate()) return multiply_activated(kernels, in, ups, op.gating.activation, range, out);
    multiply_gated(kernels, in, factor(context, op.gate, group.expert), ups, op.gating, range, out);
  });
  if (is_quantized(down)) for_indices(context.pool, lines, 4, [&](int visit) { quantize(hidden, visits_[visit]); });
  for_group_panels(context.pool, groups, down, [&](const Group& group, PanelRange range) {
    multiply(kernels, hidden.slice(group.first_line, group.lines), factor(context, op.down, group.expert), range,
             {results[group.first_line], results.stride}, false);
  });

  for_indices(context.pool, context.rows(op.out), 1, [&](int token) {
    const float* weights = context[op.routes][token] + used;
    const Visit* visits = visits_ + int64_t{token} * used;
    float* __restrict sum = results[visits[0].line];
    for (int64_t i = 0; i < down.rows; ++i) sum[i] *= weights[0];
    for (int rank = 1; rank < used; ++rank) {
      const float* result = results[visits[rank].line];
      for (int64_t i = 0; i < down.rows; ++i) sum[i] += weights[rank] * result[i];
    }
    float* out = context[op.out][token];  // which holds the residual
    for (int64_t i = 0; i < down.rows; ++i) out[i] = op.residual ? out[i] + sum[i] : sum[i];
  });
}

}  // namespace sluice::cpu
