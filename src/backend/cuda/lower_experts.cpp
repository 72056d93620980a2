// Loads a layer of experts, and runs it for generated tokens. Routing stays on the device, so a step is still one
// graph.

#include <algorithm>
#include <bit>

#include "backend/cuda/expert_layer.h"
#include "backend/cuda/weights/streamer.h"
#include "base/error.h"

namespace sluice::cuda {
namespace {

// Few generated tokens choose the same expert, so wider blocks would be mostly empty.
constexpr int kGemvBlockRows = 8;

// Each expert's gate bias and then its up bias, or nothing if there is neither. The matrices' scales are applied after
// the product, so the biases are divided by them here.
std::vector<float> gate_and_up_biases(const Experts& op) {
  if (op.gate.bias.empty() && op.up.bias.empty()) return {};
  std::vector<float> biases;
  const auto append = [&](const ExpertWeights& weights, int expert) {
    const Weight& matrix = weights.matrices[expert];
    for (int64_t row = 0; row < matrix.rows; ++row)
      biases.push_back(weights.bias.empty() ? 0 : weights.bias[expert * matrix.rows + row] / matrix.scale);
  };
  for (int expert = 0; expert < op.count(); ++expert) {
    if (op.has_gate()) append(op.gate, expert);
    append(op.up, expert);
  }
  return biases;
}

// As GateArgs::ExpertScales, or nothing if all are 1.
std::vector<float> matrix_scales(const Experts& op) {
  std::vector<float> scales;
  for (int expert = 0; expert < op.count(); ++expert) {
    scales.insert(scales.end(), {op.has_gate() ? op.gate.matrices[expert].scale : 1, op.up.matrices[expert].scale,
                                 op.down.matrices[expert].scale});
  }
  if (std::ranges::all_of(scales, [](float scale) { return scale == 1; })) return {};
  return scales;
}

// The most rows that an operand has once each expert's are padded to whole blocks.
int64_t most_lines(const Lowering& lowering, const Experts& op) {
  const ValueInfo& routes = lowering.plan[op.routes];
  const int assignments = lowering.activations.capacity(routes.rows) * (routes.width / 2);
  return int64_t{GroupArgs::blocks_for(assignments, op.count(), kGemmBlockRows)} * kGemmBlockRows;
}

ProductKernel kernel_for(Lowering& lowering, const Experts& op) {
  const std::vector<Weight> weights = op.one_expert();
  return choose_product(lowering,
                        {lowering.plan[op.out].rows, weights, op.in.norm.has_value(), most_lines(lowering, op)});
}

}  // namespace

ExpertLayer::ExpertLayer(Lowering& lowering, const Experts& op)
    : in_(lowering, op.in),
      routes_(lowering.activations[op.routes]),
      out_(lowering.activations[op.out]),
      experts_(op.count()),
      used_(routes_.width / 2),
      hidden_width_(static_cast<int>(op.up.matrices.front().rows)),
      has_gate_(op.has_gate()),
      accumulate_(op.residual.has_value()),
      gating_(op.gating),
      kernel_(kernel_for(lowering, op)) {
  const std::vector<float> biases = gate_and_up_biases(op);
  const std::vector<float> scales = matrix_scales(op);
  fuses_gate_ = has_gate_ && biases.empty() && scales.empty() &&
                can_fuse_gate(lowering, op.in, op.gate.matrices.front(), op.up.matrices.front(), op.gating);
  if (fuses_gate_) {
    gated_ = lowering.weights.interleaved(op.gate.matrices, op.up.matrices);
  } else if (has_gate_) {
    gated_ = lowering.weights.of_experts({op.gate.matrices, op.up.matrices});
  } else {
    gated_ = lowering.weights.of_experts({op.up.matrices});
  }
  matrix_scales_ = reinterpret_cast<const GateArgs::ExpertScales*>(lowering.weights.floats(scales));
  down_ = lowering.weights.of_experts({op.down.matrices});
  gated_bias_ = lowering.weights.floats(biases);
  down_bias_ = lowering.weights.floats(op.down.bias);
  const int64_t lines = most_lines(lowering, op);
  reserve(lowering.activations, lines);
  if (fuses_gate_) range_ = {lowering, in_, op.in, gated_, experts_, gate_scales_, lines};

  // Profiles and placement cover the model's own experts, and a drafting head's stay on the device.
  if (lowering.plan.text().ops.contains(lowering.op)) counts_ = lowering.traffic.add_layer(experts_);
  if (lowering.limits.offload.shares_arithmetic()) int8_.emplace(lowering, op, gated_, fuses_gate_, down_);
}

KernelChoice ExpertLayer::names() const {
  const char* gate = !has_gate_ ? ", activation" : fuses_gate_ ? " + gate" : ", gate";
  KernelChoice names = kernel_.names(fmt::format(" by expert{}, combine", gate));
  if (int8_) names.generated = int8_->name();
  if (out_.extent == ValueInfo::Rows::Outputs) names.prompt = names.generated;
  return names;
}

void ExpertLayer::launch(const Batch& batch) const {
  const Assignments routes{routes_.floats(), out_.rows(batch), used_};
  if (out_.is_prefill(batch)) {
    if (gated_.offloaded >= 0) batch.streamer->bring_experts(batch.queue, gated_, routes);
    return launch_prefill(batch);
  }
  if (batch.shape.role == Role::Generated && counts_ != nullptr)
    count_assignments(batch.queue, {routes, batch.of(out_.extent), counts_});
  if (!int8_) return launch_decode(batch);
  if (!in_.normalizes_in_product(batch)) in_.prepare(batch);  // for later products of the same input
  int8_->launch(batch);
}

void ExpertLayer::launch_decode(const Batch& batch) const {
  const int tokens = out_.rows(batch);
  const bool direct = is_direct(batch);
  const Assignments assignments{routes_.floats(), tokens, used_, direct ? nullptr : lines_};
  if (takes_two_kernels(batch)) return launch_two_kernels(batch);
  ProductArgs product;
  if (direct) {
    if (tokens > 1) in_.prepare(batch);  // for later products of the same input, unless an earlier one has
    product = gate_and_up({.matrix = gated_,
                           .in = in_lines(inputs_, in_.operand().width, 1),
                           .tokens = assignments.count(),
                           .blocks = {.experts = routes_.floats(), .routes_per_token = used_}});
    gemv(batch.queue, product, in_.source());
  } else {
    const int block_rows = std::min(gemv_block_rows(batch.queue.gpu, tokens), kGemvBlockRows);
    product = gate_and_up(group(batch, assignments, gated_, block_rows));
    kernel_.launch(batch, product);
  }
  product = down(batch, product, down_);
  product.blocks.settled = true;
  kernel_.launch(batch, product);
  combine_experts(batch.queue, {assignments, outputs_, out_.width, out_.floats(), accumulate_});
}

// Few tokens seldom share an expert, so they are not grouped: each route is a block, which normalises its own row.
bool ExpertLayer::is_direct(const Batch& batch) const {
  const int tokens = out_.rows(batch);
  if (range_.token_scales() != nullptr) return false;
  if (tokens == 1) return in_.normalizes_in_product(batch);
  return fuses_gate_ && !out_.is_prefill(batch) && gemv_can_normalize(1, in_.operand().width) &&
         tokens <= kGemvBlockRows && 2 * tokens * used_ <= batch.queue.gpu.multiprocessors;
}

ProductArgs ExpertLayer::group(const Batch& batch, const Assignments& assignments, const Matrix& matrix,
                               int block_rows) const {
  const int blocks = GroupArgs::blocks_for(assignments.count(), experts_, block_rows);
  const Operand lines = in_lines(inputs_, in_.operand().width, block_rows);
  group_by_expert(batch.queue,
                  {assignments, experts_, block_rows, blocks, block_experts_, block_tokens_, filled_blocks_});
  in_.prepare(batch);
  range_.prepare(batch.queue, assignments.tokens, lines_, used_);
  scatter_to_lines(batch.queue,
                   {assignments, in_.operand().operand(batch), lines, in_.operand().token_scales, line_scales_});
  return {.matrix = matrix,
          .in = lines,
          .tokens = blocks * block_rows,
          .blocks = {block_experts_, block_tokens_, filled_blocks_}};
}

ProductArgs ExpertLayer::gate_and_up(ProductArgs product) const {
  const Operand hidden = in_lines(hidden_, hidden_width_, product.in.block_rows());
  product.epilogue = fuses_gate_ ? Epilogue{.gated = hidden,
                                            .gated_scale = range_.scale(),
                                            .gated_scales = range_.token_scales(),
                                            .gate_activation = gating_.activation}
                                 : Epilogue{.out = gate_and_up_, .width = gate_and_up_width(), .bias = gated_bias_};
  product.epilogue.scale = 1 / in_.operand().scale;
  product.epilogue.token_scales = in_.operand().token_scales != nullptr ? line_scales_ : nullptr;
  return product;
}

ProductArgs ExpertLayer::down(const Batch& batch, ProductArgs first, const Matrix& matrix) const {
  const Operand hidden = in_lines(hidden_, hidden_width_, first.in.block_rows());
  if (!fuses_gate_) {
    gate_to_f16(batch.queue, {gate_and_up_, hidden_width_, hidden, line_scales_, first.tokens, gating_, has_gate_,
                              matrix_scales_, experts_, first.blocks.experts});
  }
  return {.matrix = matrix,
          .in = hidden,
          .tokens = first.tokens,
          .epilogue = {.scale = 1 / range_.scale(),
                       .token_scales = fuses_gate_ ? range_.inverses() : line_scales_,
                       .out = outputs_,
                       .width = out_.width,
                       .bias = down_bias_},
          .blocks = first.blocks};
}

Operand ExpertLayer::in_lines(std::byte* data, int width, int block_rows) {
  return {data, std::countr_zero(static_cast<unsigned>(block_rows)), round_up(width, kSlabColumns)};
}

void ExpertLayer::reserve(Activations& activations, int64_t lines) {
  const int assignments = activations.capacity(out_.extent) * used_;
  const auto floats = [&](Scratch kind, int width) {
    return reinterpret_cast<float*>(activations.scratch(kind, lines * width * 4));
  };
  inputs_ = activations.scratch(Scratch::ExpertInputs, lines * round_up(in_.operand().width, kSlabColumns) * 2);
  hidden_ = activations.scratch(Scratch::ExpertHidden, lines * round_up(hidden_width_, kSlabColumns) * 2);
  outputs_ = floats(Scratch::ExpertOutputs, out_.width);
  if (!fuses_gate_) gate_and_up_ = floats(Scratch::GateAndUp, gate_and_up_width());

  activations.lay_out_scratch(Scratch::ExpertTables, [&](Arena& arena) {
    lines_ = arena.take<int32_t>(assignments);
    block_experts_ = arena.take<float>(assignments);
    block_tokens_ = arena.take<int32_t>(assignments);
    filled_blocks_ = arena.take<int32_t>(1);
    line_scales_ = arena.take<float>(lines);
    gate_scales_ = arena.take<float>(2 * lines);
  });
}

Stage lower(Lowering& lowering, const Route& op) {
  const DeviceValue logits = lowering.activations[op.logits];
  require(logits.width <= kMaxExperts, "a layer has at most {} experts, not {}", kMaxExperts, logits.width);
  const RouteArgs fixed{.logits = lowering.floats(op.logits),
                        .routes = lowering.activations[op.out].floats(),
                        .experts = logits.width,
                        .used = op.used,
                        .sigmoid = op.scoring == Routing::Scoring::Sigmoid,
                        .selection_bias = lowering.weights.floats(op.selection_bias),
                        .groups = op.groups,
                        .groups_used = op.groups_used,
                        .group_best = op.group_best,
                        .renormalize = op.renormalize,
                        .scale = op.scale,
                        .expert_scales = lowering.weights.floats(op.expert_scales)};
  return {{"route", "route"},
          [=](const Batch& batch) {
            RouteArgs args = fixed;
            args.tokens = logits.rows(batch);
            route(batch.queue, args);
          },
          fixed};
}

Stage lower(Lowering& lowering, const Experts& op) {
  const ExpertLayer layer(lowering, op);
  return {layer.names(), [=](const Batch& batch) { layer.launch(batch); }, layer};
}

}  // namespace sluice::cuda
