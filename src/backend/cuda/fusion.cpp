#include "backend/cuda/fusion.h"

#include <bit>
#include <map>

#include "backend/cuda/expert_layer.h"
#include "backend/cuda/ops/few_experts.h"
#include "backend/cuda/ops/latent.h"
#include "backend/cuda/ops/recurrent.h"
#include "backend/cuda/residual_sums.h"
#include "plan/properties.h"

namespace sluice::cuda {
namespace {

bool has_one_token(const Batch& batch) { return batch.shape.rows == 1; }

bool only_gates(const Combine& op) {
  return op.gate && op.activation == Activation::Identity && !op.gating.clamped && is_sigmoidal(op.gating.activation) &&
         !op.residual && op.scale == 1 && op.softcap == 0;
}

bool only_gates_by_sigmoid(const Combine& op) {
  return only_gates(op) && op.gating.activation == Activation::Sigmoid && !op.norm && op.first_column == 0;
}

// Each fusion is tried at an op, and returns whether it took it.
class Fuser {
 public:
  Fuser(Lowering& lowering, std::vector<Stage>& stages)
      : lowering_(lowering), plan_(lowering.plan), stages_(stages), readers_(count_readers(plan_)) {}

  bool fuse_attention(int at) {
    if (parts<SplitAttention>(at) == nullptr) return false;
    SplitAttention attention = *parts<SplitAttention>(at);
    attention.rope = rope_before(at);
    attention.gates = gates_after(at);
    replace(at, stages_[at].kernels.generated + (is_absorbed(at + 1) ? " + gate" : ""),
            [attention](const Batch& batch) { attention.launch(batch); });
    return true;
  }

  // HeadLinear and RopeAndStoreLatent.
  bool turn_in_head_product(int at) {
    const auto* product = parts<ProductByHead>(at);
    const auto* rope = op<RopeAndStoreLatent>(at + 1);
    const auto* turning = parts<StatefulArgs<RopeArgs>>(at + 1);
    if (product == nullptr || rope == nullptr || turning == nullptr ||
        !hands_over(op<HeadLinear>(at)->out, rope->queries) || product->fixed.rows != std::ssize(rope->norm.weight) ||
        product->fixed.heads * rope->keys.width != plan_[rope->out].width)
      return false;
    replace(at, stages_[at].kernels.generated + " + RoPE and store",
            [product = *product, turning = *turning](const Batch& batch) {
              head_gemv_and_rope(batch.queue, product.matrix, product.lines(batch), turning(batch));
            });
    absorb(at + 1, at);
    return true;
  }

  // Attention whose values are the start of its keys, and a HeadLinear.
  bool merge_in_head_product(int at) {
    const auto* split = parts<SplitAttention>(at);
    const auto* product = parts<ProductByHead>(at + 1);
    if (split == nullptr || product == nullptr) return false;
    const Attention& attention = *op<Attention>(at);
    if (attention.values.width == attention.heads.size || !hands_over(attention.out, op<HeadLinear>(at + 1)->in) ||
        product->fixed.heads != attention.heads.queries || product->fixed.columns != attention.values.width)
      return false;
    replace(at, stages_[at].kernels.generated, [split = *split, product = *product](const Batch& batch) {
      if (!has_one_token(batch)) return split.launch(batch);
      attention_and_head_gemv(batch.queue, split.args(batch), split.workspace, product.matrix, product.lines(batch));
    });
    absorb_for_one_token(at + 1, at);
    return true;
  }

  // A Combine that gates, perhaps after a norm of each head, and a Linear. `rows` stands in for the Combine's input.
  bool gate_in_prologue(int at, const float* rows = nullptr) {
    if (!can_gate_in_prologue(at)) return false;
    const Combine& combine = *op<Combine>(at);
    if (rows == nullptr) rows = lowering_.floats(combine.in);
    DenseProduct product = *parts<DenseProduct>(at + 1);
    product.in =
        product.in.made_from({.rows = rows != nullptr ? rows + combine.first_column : nullptr,
                              .width = plan_[combine.out].width,
                              .weight = combine.norm ? lowering_.weights.floats(combine.norm->weight) : nullptr,
                              .epsilon = combine.norm ? combine.norm->epsilon : 0,
                              .gates = lowering_.floats(*combine.gate),
                              .gate_activation = combine.gating.activation,
                              .group = combine.norm ? combine.norm->group_size() : 0,
                              .pitch = plan_[combine.in].width});
    absorb(at, at + 1);
    replace(at + 1, product);
    return true;
  }

  // ShortConvolution and GatedDelta, and then the same. The delta rule's own buffer may lie where the convolution's
  // input does, so it writes to scratch memory.
  bool convolve_in_delta(int at) {
    const auto* convolution = op<ShortConvolution>(at);
    const auto* delta = op<GatedDelta>(at + 1);
    const auto* delta_args = parts<StatefulArgs<DeltaArgs>>(at + 1);
    if (convolution == nullptr || delta_args == nullptr || !convolution->bias.empty() ||
        convolution->activation != Activation::Silu || std::ssize(convolution->taps) > kMostFusedTaps ||
        !hands_over(convolution->out, delta->qkv) || !can_gate_in_prologue(at + 2) ||
        !hands_over(delta->out, op<Combine>(at + 2)->in))
      return false;
    const auto* convolution_args = parts<StatefulArgs<ConvolutionArgs>>(at);
    if (convolution_args == nullptr) return false;
    auto* out = reinterpret_cast<float*>(scratch(plan_[delta->out].width * 4));
    replace(at + 1, "convolution + " + stages_[at + 1].kernels.generated,
            [out, first = *convolution_args, second = *delta_args](const Batch& batch) {
              DeltaArgs args = second(batch);
              args.out = out;
              gated_delta(batch.queue, first(batch), args);
            });
    absorb(at, at + 1);
    return gate_in_prologue(at + 2, out);
  }

  // Route, a shared expert's GatedLinear, perhaps a Combine that weights that, Experts, and the shared expert's Linear.
  // The GatedLinear joins the router's product, and the weight waits until the last product's epilogue.
  bool share_expert(int at) {
    const auto* gated = op<GatedLinear>(at + 1);
    const auto* weighting = op<Combine>(at + 2);
    const int last = at + (weighting != nullptr ? 4 : 3);
    if (op<Route>(at) == nullptr || gated == nullptr || op<Experts>(last - 1) == nullptr) return false;
    if (weighting != nullptr &&
        (!only_gates_by_sigmoid(*weighting) || plan_[*weighting->gate].width != 1 ||
         plan_[weighting->out].width != plan_[gated->out].width || lowering_.activations[*weighting->gate].is_operand ||
         !hands_over(gated->out, weighting->in)))
      return false;
    int first = at - 1;  // of the Linears in the router's product
    while (op<Linear>(first) != nullptr && parts<DenseProduct>(first) == nullptr) --first;
    const auto* hidden = parts<DenseProduct>(at + 1);
    if (hidden == nullptr || op<Linear>(first) == nullptr || !same_input(op<Linear>(first)->in, gated->in) ||
        op<Linear>(first)->residual || !multiplies(last, weighting != nullptr ? weighting->out : gated->out))
      return false;
    DenseProduct router = *parts<DenseProduct>(first);
    if (router.matrix.part_count == Matrix::kMaxParts || router.matrix.offloaded >= 0 || hidden->matrix.offloaded >= 0)
      return false;

    DeviceValue operand = lowering_.activations[gated->out];
    operand.data = scratch(round_up(operand.width, kSlabColumns) * 2);
    router.matrix.parts.at(router.matrix.part_count++) = hidden->matrix.parts.front();
    router.epilogue.out = nullptr;
    router.epilogue.gated_scale = hidden->epilogue.gated_scale;
    router.epilogue.gate_activation = hidden->epilogue.gate_activation;
    router.gated = operand;
    replace(first, router);
    absorb(at + 1, first);

    DenseProduct down = *parts<DenseProduct>(last);
    down.in = down.in.reading(operand);
    if (weighting != nullptr) {
      down.epilogue.token_gates = lowering_.floats(*weighting->gate);
      absorb(at + 2, last);
    }
    replace(last, down);
    if (op<Linear>(last)->residual && hands_over(op<Experts>(last - 1)->out, *op<Linear>(last)->residual))
      shared_downs_.emplace(last - 1, down);
    return true;
  }

  // Route and Experts, with nothing left to launch between them. The Experts' result must take over its residual, since
  // a buffer of its own may lie where the logits do.
  void route_in_product(int at) {
    const auto* routing = parts<RouteArgs>(at);
    int last = at + 1;
    while (is_absorbed(last)) ++last;
    const auto* layer = parts<ExpertLayer>(last);
    if (routing == nullptr || layer == nullptr || !can_rank(*routing)) return;
    const Route& route = *op<Route>(at);
    const bool may_join = hands_over(route.out, op<Experts>(last)->routes) && op<Experts>(last)->residual;
    replace(at, may_join ? fmt::format("route, for up to 8 tokens in the kernels of op {}", last) : "route",
            [=, fixed = *routing, layer = *layer, logits = lowering_.activations[route.logits]](const Batch& batch) {
              RouteArgs args = fixed;
              args.tokens = logits.rows(batch);
              if (!may_join || !layer.can_route(batch)) route_by_rank(batch.queue, args);
            });
    if (!may_join) return;
    const auto shared = shared_downs_.contains(last) ? std::optional(shared_downs_.at(last)) : std::nullopt;
    const auto mixes_shared = [shared, layer = *layer](const Batch& batch) {
      return shared && layer.can_mix(batch, shared->args(batch));
    };
    replace(last, stages_[last].kernels.generated, [=, routing = *routing, layer = *layer](const Batch& batch) {
      if (!layer.can_route(batch)) return layer.launch(batch);
      layer.launch_two_kernels(batch, routing, mixes_shared(batch) ? shared->args(batch) : ProductArgs{});
    });
    if (shared)
      absorb_in_some_steps(last + 1, fmt::format("where it fits in the kernels of op {}", last), mixes_shared);
  }

  bool is_taken(int at) const { return taken_[at]; }

 private:
  template <class Kind>
  const Kind* op(int at) const {
    return at >= 0 && at < std::ssize(plan_.ops) ? std::get_if<Kind>(&plan_.ops[at]) : nullptr;
  }

  template <class Parts>
  const Parts* parts(int at) const {
    return at >= 0 && at < std::ssize(stages_) && !taken_[at] ? std::any_cast<Parts>(&stages_[at].parts) : nullptr;
  }

  // Takes the RopeAndStore that feeds an Attention, if there is one that it can do.
  StatefulArgs<RopeArgs> rope_before(int at) {
    const Attention& attention = *op<Attention>(at);
    const auto* rope = op<RopeAndStore>(at - 1);
    const auto* args = parts<StatefulArgs<RopeArgs>>(at - 1);
    if (rope == nullptr || args == nullptr || !hands_over(rope->out, attention.queries) ||
        rope->keys.slot != attention.keys.slot || rope->values.slot != attention.values.slot ||
        attention.values.width != rope->heads.size)
      return {};
    absorb_for_one_token(at - 1, at);
    return *args;
  }

  // Takes the Combine that gates an Attention before a Linear, if there is one.
  const float* gates_after(int at) {
    const Value result = op<Attention>(at)->out;
    const auto* combine = op<Combine>(at + 1);
    if (combine == nullptr || !only_gates_by_sigmoid(*combine) || !hands_over(result, combine->in) ||
        !gates_each_column(*combine) || plan_[combine->out].width != plan_[combine->in].width ||
        !multiplies(at + 2, combine->out))
      return nullptr;
    absorb(at + 1, at);
    DenseProduct product = *parts<DenseProduct>(at + 2);
    product.in = product.in.reading(lowering_.activations[result]);
    replace(at + 2, product);
    return lowering_.floats(*combine->gate);
  }

  bool is_absorbed(int at) const { return at < std::ssize(stages_) && is_absorbed_[at]; }

  // Whether nothing else reads the value, so that it need not exist.
  bool hands_over(Value result, Value input) const { return result == input && readers_[result.id] == 1; }

  bool multiplies(int at, Value value) const {
    const auto* linear = op<Linear>(at);
    return linear != nullptr && parts<DenseProduct>(at) != nullptr && !linear->in.norm &&
           hands_over(value, linear->in.value);
  }

  bool gates_each_column(const Combine& combine) const {
    return plan_[*combine.gate].width == plan_[combine.out].width && !lowering_.activations[*combine.gate].is_operand;
  }

  bool can_gate_in_prologue(int at) const {
    const auto* combine = op<Combine>(at);
    if (combine == nullptr || !only_gates(*combine) || !gates_each_column(*combine) ||
        lowering_.activations[combine->in].is_operand || !multiplies(at + 1, combine->out))
      return false;
    const int width = plan_[combine->out].width;
    const unsigned group = combine->norm ? combine->norm->group_size() : 4;
    return (!combine->norm || combine->norm->is_plain()) && std::has_single_bit(group) && group >= 4 &&
           group <= NormSource::kLargestGroup && NormSource::can_be_held(width) &&
           (combine->first_column | plan_[combine->in].width) % 4 == 0;
  }

  std::byte* scratch(int64_t row_bytes) {
    return lowering_.activations.scratch(Scratch::Fused,
                                         round_up(bucket_for(lowering_.limits.generated_rows), 8) * row_bytes);
  }

  void replace(int at, std::string name, Launch generated) {
    replace_generated(stages_[at], std::move(name), std::move(generated));
    taken_[at] = true;
  }

  void replace(int at, const DenseProduct& product) {
    replace(at, stages_[at].kernels.generated, [product](const Batch& batch) { product.launch(batch); });
  }

  void absorb(int at, int by) {
    replace(at, fmt::format("in the {} of op {}", op<Linear>(by) != nullptr ? "product" : "kernel", by),
            [](const Batch&) {});
    is_absorbed_[at] = true;
  }

  // Leaves out the op's own kernels in the steps for which `is_absorbed` holds.
  void absorb_in_some_steps(int at, const std::string& note, std::function<bool(const Batch&)> is_absorbed) {
    replace(at, fmt::format("{}, {}", stages_[at].kernels.generated, note),
            [is_absorbed = std::move(is_absorbed), alone = stages_[at].launch](const Batch& batch) {
              if (!is_absorbed(batch)) alone(batch);
            });
  }

  void absorb_for_one_token(int at, int by) {
    absorb_in_some_steps(at, fmt::format("for one token in the kernel of op {}", by), has_one_token);
  }

  Lowering& lowering_;
  const Plan& plan_;
  std::vector<Stage>& stages_;
  std::vector<int> readers_;  // of each value
  std::vector<bool> taken_ = std::vector<bool>(stages_.size());
  std::vector<bool> is_absorbed_ = taken_;
  std::map<int, DenseProduct> shared_downs_;  // by the Experts whose result they add to
};

}  // namespace

void SplitAttention::launch(const Batch& batch) const {
  if (!rope || !has_one_token(batch)) return decode_attention(batch.queue, args(batch), workspace, gates);
  const RopeArgs turning = rope(batch);
  decode_attention(batch.queue, args(batch), workspace, gates, &turning);
}

std::vector<int> count_readers(const Plan& plan) {
  std::vector<int> readers(plan.values.size());
  for (const Op& op : plan.ops) {
    for (const Value read : properties(op).reads) ++readers[read.id];
  }
  return readers;
}

void replace_generated(Stage& stage, std::string name, Launch generated) {
  stage.kernels.generated = std::move(name);
  stage.launch = [prompt = std::move(stage.launch), generated = std::move(generated)](const Batch& batch) {
    if (batch.shape.role == Role::Prompt) return prompt(batch);
    generated(batch);
  };
}

void fuse_generated_steps(Lowering& lowering, std::vector<Stage>& stages) {
  fuse_residual_sums(lowering, stages);
  Fuser fuser(lowering, stages);
  for (int at = 0; at < std::ssize(stages); ++at) {
    if (fuser.is_taken(at) || fuser.turn_in_head_product(at) || fuser.merge_in_head_product(at) ||
        fuser.fuse_attention(at) || fuser.convolve_in_delta(at) || fuser.share_expert(at))
      continue;
    fuser.gate_in_prologue(at);
  }
  for (int at = 0; at < std::ssize(stages); ++at) fuser.route_in_product(at);
}

}  // namespace sluice::cuda
