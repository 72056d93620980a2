#include "backend/cuda/int8_experts.h"

#include <algorithm>

namespace sluice::cuda {
namespace {

// Up to this many seldom share an expert, and gain more from fewer kernels than from groups.
constexpr int kFewTokens = 4;

Int8Matrix matrix_of(WeightStore& store, const Matrix& matrix, int part, const ExpertWeights& weights) {
  std::vector<float> scales;
  for (const Weight& weight : weights.matrices) scales.push_back(weight.scale);
  if (std::ranges::all_of(scales, [](float scale) { return scale == 1; })) scales.clear();
  return {matrix.parts.at(part), matrix.slabs, store.floats(scales), store.floats(weights.bias)};
}

}  // namespace

Int8Experts::Int8Experts(Lowering& lowering, const Experts& op, const Matrix& gated, bool interleaved,
                         const Matrix& down)
    : in_{.rows = lowering.floats(op.in.value), .width = lowering.plan[op.in.value].width},
      routes_(lowering.activations[op.routes]),
      out_(lowering.activations[op.out]),
      accumulate_(op.residual.has_value()),
      gating_(op.gating),
      has_gate_(op.has_gate()),
      interleaved_(interleaved),
      experts_(op.count()),
      hidden_width_(static_cast<int>(op.up.matrices.front().rows)),
      gated_(gated),
      down_(matrix_of(lowering.weights, down, 0, op.down)) {
  if (op.in.norm) {
    in_.weight = lowering.weights.floats(op.in.norm->weight);
    in_.epsilon = op.in.norm->epsilon;
  }
  if (gated.part_count == 2) first_.push_back(matrix_of(lowering.weights, gated, 0, op.gate));
  first_.push_back(matrix_of(lowering.weights, gated, gated.part_count - 1, op.up));
  if (gated.offloaded >= 0) sharing_ = &lowering.sharing;

  const int64_t tokens = bucket_for(std::max(lowering.limits.generated_rows, lowering.limits.outputs));
  const int64_t visits = tokens * (routes_.width / 2);
  lowering.activations.lay_out_scratch(Scratch::ExpertOutputs, [&](Arena& arena) {
    inputs_ = arena.take<Strip>(tokens * int8::strips_in(in_.width));
    gate_and_up_ = arena.take<float>(visits * 2 * hidden_width_);
    groups_ = {arena.take<int32_t>(1), arena.take<VisitGroup>(visits)};
    hidden_ = arena.take<Strip>(visits * int8::strips_in(hidden_width_));
    outputs_ = arena.take<float>(visits * out_.width);
  });

  const auto format = [](const ExpertWeights& weights) { return traits(weights.matrices.front().format).name; };
  name_ = fmt::format("{}GEMV {} {}/{} by expert{}, combine", op.in.norm ? "norm, " : "",
                      first_.back().part.format == Format::F16 ? "fma" : "int8", format(op.up), format(op.down),
                      interleaved     ? " + gate"
                      : op.has_gate() ? ", gate"
                                      : ", activation");
}

void Int8Experts::launch(const Batch& batch) const {
  const Queue& queue = batch.queue;
  const Assignments routes{routes_.floats(), out_.rows(batch), routes_.width / 2};
  const bool generated = batch.shape.role == Role::Generated;
  const HostExchange exchange = sharing_ != nullptr ? sharing_->exchange() : HostExchange{};
  const bool mixes = routes.tokens <= kFewTokens && routes.used <= kMostMixedRoutes;
  const bool gates = mixes && interleaved_ && in_.width <= kMostGatedWidth;
  const bool rounds = !gates || sharing_ != nullptr;
  if (rounds) {
    round_rows(queue, {.source = in_,
                       .rows = routes.tokens,
                       .out = inputs_,
                       .copy = exchange.inputs,
                       .routes = routes,
                       .experts = experts_,
                       .groups = gates ? VisitGroups{} : groups_});
  }
  if (sharing_ != nullptr)
    sharing_->bring_experts(queue, gated_, routes, generated ? batch.of(out_.extent) : Sequences{});
  if (gates) {
    gate_routes(queue, {first_.front(), routes, rounds ? inputs_ : nullptr, in_, gating_, hidden_});
  } else {
    gate_groups(queue, routes);
  }

  const Mixing mixing{out_.floats(), out_.width, accumulate_, exchange.results};
  const auto after_cpu = [&] { return sharing_ != nullptr ? sharing_->wait_for_cpu(queue) : queue; };
  if (mixes) {
    mix_routes(after_cpu(), {down_, routes, hidden_, mixing});
  } else {
    int8_batch_product(queue,
                       {.matrix = down_, .groups = groups_, .in = hidden_, .sums = outputs_, .stride = out_.width});
    mix_visits(after_cpu(), {routes, outputs_, down_.part.expert_tiles, mixing});
  }
  if (sharing_ != nullptr) sharing_->finish_experts(queue, gated_);
}

void Int8Experts::gate_groups(const Queue& queue, const Assignments& routes) const {
  float* sums = gate_and_up_;
  for (const Int8Matrix& matrix : first_) {
    int8_batch_product(queue, {.matrix = matrix,
                               .groups = groups_,
                               .in = inputs_,
                               .visits_per_row = routes.used,
                               .sums = sums,
                               .stride = (has_gate_ ? 2 : 1) * hidden_width_,
                               .interleaved = interleaved_});
    sums += hidden_width_;
  }
  round_rows(queue, {.source = {.rows = gate_and_up_, .width = hidden_width_},
                     .activates = true,
                     .has_gates = has_gate_,
                     .gating = gating_,
                     .rows = routes.count(),
                     .out = hidden_});
}

}  // namespace sluice::cuda
