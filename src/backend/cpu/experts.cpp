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
void for_group_panels(ThreadPool& pool, const Groups& groups, const Weight& like, int grain, const Body& body) {
  const int64_t panels = panel_count(like);
  share_panels(pool, std::ssize(groups) * panels, grain, {}, [&](PanelRange range) {
    const auto [begin, end] = range;
    for (int64_t group = begin / panels; group * panels < end; ++group)
      body(groups[group], PanelRange{begin - group * panels, end - group * panels});
  });
}

template <class Body>
void for_each_token(const Context& context, const Experts& op, const Body& body) {
  context.pool.for_ranges(context.rows(op.out), 1, [&](int64_t begin, int64_t end, int /*thread*/) {
    for (auto token = static_cast<int>(begin); token < end; ++token) body(token);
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
  quantized_inputs_ = carver.take<QuantizedSpan>(outer / kSpan);
  quantized_hidden_ = carver.take<QuantizedSpan>(hidden / kSpan);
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

// A token is normalised and rounded once, in the line of its first visit, and its other lines are copies.
void Mixture::fill_lines(const Context& context, const Experts& op, const Operand& inputs) const {
  const int used = context.plan[op.routes].width / 2;
  const bool up_reads_bytes = is_quantized(op.up.matrices.front());
  const bool gate_reads_bytes = op.has_gate() ? is_quantized(op.gate.matrices.front()) : up_reads_bytes;
  const auto line_of = [&](const Visit& visit) {
    const Group& group = groups_[visit.group];
    return std::pair(inputs.slice(group.first_line, group.lines), visit.line - group.first_line);
  };
  for_each_token(context, op, [&](int token) {
    const std::span visits(visits_ + int64_t{token} * used, used);
    const auto [first_slice, first_line] = line_of(visits.front());
    float* floats = first_slice.floats[first_line];
    if (const auto& norm = op.in.norm) {
      context.kernels.rms_norm(context[op.in.value][token], norm->weight.data(), norm->epsilon, inputs.width, floats);
    } else {
      std::copy_n(context[op.in.value][token], inputs.width, floats);
    }
    const int spans = up_reads_bytes || gate_reads_bytes ? inputs.width / kSpan : 0;
    if (spans > 0) first_slice.quantize(context.kernels, first_line);
    const Strided<QuantizedSpan> from = first_slice.spans(first_line);
    for (const Visit& visit : visits.subspan(1)) {
      const auto [slice, line] = line_of(visit);
      if (!up_reads_bytes || !gate_reads_bytes) std::copy_n(floats, inputs.width, slice.floats[line]);
      const Strided<QuantizedSpan> to = slice.spans(line);
      for (int span = 0; span < spans; ++span) *to[span] = *from[span];
    }
  });
}

// For one token, the threads meet only after each of the two products.
void Mixture::run(const Context& context, const Experts& op) const {
  const Kernels& kernels = context.kernels;
  const Weight& up = op.up.matrices.front();
  const Weight& down = op.down.matrices.front();
  const int used = context.plan[op.routes].width / 2;
  const int lines = context.rows(op.routes) * used;
  const Operand inputs{{outer_, up.columns}, quantized_inputs_, static_cast<int>(up.columns), lines};
  const Operand hidden{{hidden_, up.rows}, quantized_hidden_, static_cast<int>(up.rows), lines};
  const Rows results{outer_, down.rows};
  const std::span<const Group> groups = group_by_expert(context, op);

  fill_lines(context, op, inputs);
  // A range has whole spans of the hidden rows, so its thread rounds them too.
  for_group_panels(
      context.pool, groups, up, is_quantized(down) ? kSpan / kPanelRows : 1, [&](const Group& group, PanelRange range) {
        const Operand in = inputs.slice(group.first_line, group.lines);
        const Operand out = hidden.slice(group.first_line, group.lines);
        const Factor ups = factor(context, op.up, group.expert);
        if (op.has_gate()) {
          multiply_gated(kernels, in, factor(context, op.gate, group.expert), ups, op.gating, range, out.floats);
        } else {
          multiply_activated(kernels, in, ups, op.gating.activation, range, out.floats);
        }
        for (int line = 0; is_quantized(down) && line < group.lines; ++line)
          out.quantize(kernels, line, range.begin * kPanelRows, range.end * kPanelRows);
      });
  for_group_panels(context.pool, groups, down, 1, [&](const Group& group, PanelRange range) {
    multiply(kernels, hidden.slice(group.first_line, group.lines), factor(context, op.down, group.expert), range,
             {results[group.first_line], results.stride}, false);
  });

  for_each_token(context, op, [&](int token) {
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
