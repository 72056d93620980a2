// A mixture of experts is the dense products again, on operands whose blocks each belong to one expert. Routing stays
// on the device, so a generated step is still one graph.

#include <algorithm>
#include <bit>

#include "backend/common/expert_stages.h"
#include "backend/cuda/ops/experts.h"
#include "backend/cuda/product.h"
#include "base/error.h"

namespace sluice::cuda {
namespace {

// Few generated tokens choose the same expert, so wider blocks would be mostly empty.
constexpr int kNarrowBlockRows = 8;

// Each expert's gate bias and then its up bias, or nothing if there is neither.
std::vector<float> gate_and_up_biases(const Experts& op) {
  if (op.gate.bias.empty() && op.up.bias.empty()) return {};
  const int64_t hidden = op.gate.matrices.front().rows;
  std::vector<float> biases(2 * hidden * op.count());
  for (int64_t expert = 0; expert < op.count(); ++expert) {
    const auto to = biases.begin() + 2 * hidden * expert;
    if (!op.gate.bias.empty()) std::copy_n(op.gate.bias.begin() + hidden * expert, hidden, to);
    if (!op.up.bias.empty()) std::copy_n(op.up.bias.begin() + hidden * expert, hidden, to + hidden);
  }
  return biases;
}

// The stages of the int8 product, or 0 where the F16 one runs.
int int8_stages(const Lowering& lowering, const Experts& op) {
  const auto format = [](const ExpertWeights& weights) { return weights.matrices.front().format; };
  const auto is_quantized = [&](const ExpertWeights& weights) { return tiled_format(format(weights)) != Format::F16; };
  if (lowering.gpu.wgmma || !lowering.options.enabled(Feature::IntDot) ||
      lowering.plan[op.out].rows != ValueInfo::Rows::Tokens || !is_quantized(op.gate) || !is_quantized(op.up) ||
      !is_quantized(op.down)) {
    return 0;
  }
  return expert_stages(lowering.options.expert_stages, lowering.gpu.architecture, format(op.gate), format(op.down));
}

class ExpertLayer {
 public:
  ExpertLayer(Lowering& lowering, const Experts& op)
      : in_(lowering, op.in),
        routes_(lowering.activations[op.routes]),
        out_(lowering.activations[op.out]),
        experts_(op.count()),
        used_(routes_.width / 2),
        hidden_width_(static_cast<int>(op.gate.matrices.front().rows)),
        accumulate_(op.residual.has_value()),
        gating_(op.gating),
        int8_stages_(int8_stages(lowering, op)) {
    const std::vector<float> biases = gate_and_up_biases(op);
    fuses_gate_ =
        biases.empty() && can_fuse_gate(lowering, op.in, op.gate.matrices.front(), op.up.matrices.front(), op.gating);
    if (fuses_gate_) {
      gated_ = lowering.weights.interleaved(op.gate.matrices, op.up.matrices);
      hidden_scale_ = scale_for_f16(lowering.weights.gated_bound(gated_, experts_, op.in.norm->weight));
    } else {
      gated_ = lowering.weights.of_experts({op.gate.matrices, op.up.matrices});
    }
    down_ = lowering.weights.of_experts({op.down.matrices});
    gated_bias_ = lowering.weights.floats(biases);
    down_bias_ = lowering.weights.floats(op.down.bias);
    reserve(lowering.activations);

    // Profiles and placement cover the model's own experts, and a drafting head's stay on the device.
    if (lowering.plan.text().ops.contains(lowering.op))
      counts_ = lowering.traffic.add_layer(experts_, lowering.weights.residence());
    if (lowering.traffic.cpu_computes() && lowering.weights.residence() != nullptr) {
      resident_gated_ = lowering.offloaded.resident_only(gated_);
      resident_down_ = lowering.offloaded.resident_only(down_);
      cpu_ = {.exchange = lowering.traffic.exchange(),
              .op = lowering.op,
              .resident = resident_gated_.parts.front().expert_tiles,
              .in = lowering.floats(op.in.value),
              .in_width = in_.operand().width,
              .out = outputs_,
              .out_width = out_.width};
    }
  }

  bool fuses_gate() const { return fuses_gate_; }
  int stages() const { return int8_stages_; }

  void launch(const Batch& batch) const {
    const int tokens = out_.rows(batch);
    const bool wide = out_.is_wide(batch);
    const int block_rows =
        wide ? kWideBlockRows : std::min(narrow_block_rows(batch.queue.gpu, tokens), kNarrowBlockRows);
    const int blocks = GroupArgs::blocks_for(tokens * used_, experts_, block_rows);
    const auto in_slots = [&](std::byte* data, int width) {
      return Operand{data, std::countr_zero(static_cast<unsigned>(block_rows)), round_up(width, kSlabColumns)};
    };
    const Operand hidden = in_slots(hidden_, hidden_width_);

    // A single token's routes already say whose each block is, and every block normalises the same row.
    const bool direct = in_.normalizes_in_product(batch);
    const Assignments assignments{routes_.floats(), tokens, used_, direct ? nullptr : slots_};
    const bool generated = batch.shape.role == Role::Generated;
    if (generated && counts_ != nullptr) count_assignments(batch.queue, {assignments, batch.of(out_.extent), counts_});
    std::optional<HostExpertArgs> cpu = generated ? cpu_ : std::nullopt;
    if (cpu) {
      cpu->assignments = assignments;
      cpu->rows = batch.of(out_.extent);
      ask_cpu(batch.queue, *cpu);
    }

    ProductArgs product{.matrix = cpu ? resident_gated_ : gated_,
                        .in = in_slots(inputs_, in_.operand().width),
                        .tokens = blocks * block_rows,
                        .blocks = direct ? ExpertBlocks{routes_.floats()}
                                         : ExpertBlocks{block_experts_, block_tokens_, filled_blocks_}};
    const auto multiply = [&] { wide ? multiply_wide(batch, product) : narrow_product(batch.queue, product); };
    if (!direct) {
      group_by_expert(batch.queue,
                      {assignments, experts_, block_rows, blocks, block_experts_, block_tokens_, filled_blocks_});
      in_.prepare(batch);
      scatter_to_slots(batch.queue, {assignments, in_.operand().operand(batch), product.in, in_.operand().token_scales,
                                     slot_scales_});
    }

    product.epilogue = fuses_gate() ? Epilogue{.gated = hidden, .gated_scale = hidden_scale_, .gate_kind = gating_.kind}
                                    : Epilogue{.out = gate_and_up_, .width = 2 * hidden_width_, .bias = gated_bias_};
    product.epilogue.scale = 1 / in_.operand().scale;
    product.epilogue.token_scales = in_.operand().token_scales != nullptr ? slot_scales_ : nullptr;
    direct ? narrow_product(batch.queue, product, in_.source()) : multiply();
    if (!fuses_gate())
      gate_to_f16(batch.queue, {gate_and_up_, hidden_width_, hidden, slot_scales_, product.tokens, gating_});

    product.matrix = cpu ? resident_down_ : down_;
    product.in = hidden;
    product.blocks.settled = !wide;
    product.epilogue = {.scale = 1 / hidden_scale_,
                        .token_scales = fuses_gate() ? nullptr : slot_scales_,
                        .out = outputs_,
                        .width = out_.width,
                        .bias = down_bias_};
    multiply();
    if (cpu) wait_for_cpu(batch.queue, *cpu);
    combine_experts(batch.queue, {assignments, outputs_, out_.width, out_.floats(), accumulate_});
  }

 private:
  void multiply_wide(const Batch& batch, const ProductArgs& product) const {
    streamed(batch, product, [&](const Queue& queue, const ProductArgs& args) {
      int8_stages_ > 0 ? int8_product(queue, args, int8_operand_, int8_stages_) : wide_product(queue, args);
    });
  }

  void reserve(Activations& activations) {
    const int assignments = activations.capacity(out_.extent) * used_;
    const int64_t slots = int64_t{GroupArgs::blocks_for(assignments, experts_, kWideBlockRows)} * kWideBlockRows;
    const auto floats = [&](Scratch kind, int width) {
      return reinterpret_cast<float*>(activations.scratch(kind, slots * width * 4));
    };
    inputs_ = activations.scratch(Scratch::ExpertInputs, slots * round_up(in_.operand().width, kSlabColumns) * 2);
    hidden_ = activations.scratch(Scratch::ExpertHidden, slots * round_up(hidden_width_, kSlabColumns) * 2);
    outputs_ = floats(Scratch::ExpertOutputs, out_.width);
    if (!fuses_gate()) gate_and_up_ = floats(Scratch::GateAndUp, 2 * hidden_width_);
    if (int8_stages_ > 0) {
      int8_operand_ = activations.scratch(Scratch::Int8Operand,
                                          int8_operand_bytes(slots, std::max(in_.operand().width, hidden_width_)));
    }

    activations.lay_out_scratch(Scratch::ExpertTables, [&](Arena& arena) {
      slots_ = arena.take<int32_t>(assignments);
      block_experts_ = arena.take<float>(assignments);
      block_tokens_ = arena.take<int32_t>(assignments);
      filled_blocks_ = arena.take<int32_t>(1);
      slot_scales_ = arena.take<float>(slots);
    });
  }

  ProductInput in_;
  Activation routes_;
  Activation out_;
  int experts_;
  int used_;
  int hidden_width_;
  bool accumulate_;
  Gating gating_;
  int int8_stages_;

  bool fuses_gate_ = false;
  Matrix gated_;
  Matrix down_;
  const float* gated_bias_ = nullptr;
  const float* down_bias_ = nullptr;
  float hidden_scale_ = 1;

  uint32_t* counts_ = nullptr;
  // If the CPU computes the experts that are not on the device.
  std::optional<HostExpertArgs> cpu_;
  Matrix resident_gated_;
  Matrix resident_down_;

  // A row a slot.
  std::byte* inputs_ = nullptr;
  float* slot_scales_ = nullptr;
  float* gate_and_up_ = nullptr;
  std::byte* hidden_ = nullptr;
  float* outputs_ = nullptr;
  std::byte* int8_operand_ = nullptr;

  int32_t* slots_ = nullptr;
  float* block_experts_ = nullptr;
  int32_t* block_tokens_ = nullptr;
  int32_t* filled_blocks_ = nullptr;
};

}  // namespace

Stage lower(Lowering& lowering, const Route& op) {
  const Activation logits = lowering.activations[op.logits];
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
  return {{"route", "route"}, [=](const Batch& batch) {
            RouteArgs args = fixed;
            args.tokens = logits.rows(batch);
            route(batch.queue, args);
          }};
}

Stage lower(Lowering& lowering, const Experts& op) {
  require(!op.residual || !lowering.activations[*op.residual].is_operand, "attention or a gate cannot be a residual");
  const ExpertLayer layer(lowering, op);
  const std::array weights{op.gate.matrices.front(), op.up.matrices.front(), op.down.matrices.front()};
  KernelChoice kernels = describe_product(
      lowering, op.in, weights, layer.fuses_gate() ? " by expert + gate, combine" : " by expert, gate, combine");
  if (layer.stages() > 0) kernels.prompt += fmt::format(", int8 in {} stages", layer.stages());
  return {kernels, [=](const Batch& batch) { layer.launch(batch); }};
}

}  // namespace sluice::cuda
