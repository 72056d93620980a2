// Nemotron-H (arXiv 2504.03624) and Nemotron 3. A layer is one norm and one block: Mamba-2, attention without RoPE, or
// a feed-forward with ReLU squared and no gate, which may be a mixture of experts.

#include <algorithm>
#include <cmath>

#include "models/blocks.h"
#include "models/experts.h"
#include "models/family.h"

namespace sluice::models {
namespace {

constexpr Activation kActivation = Activation::ReluSquared;

Value mamba2(PlanBuilder& plan, const Layer& layer, Value x) {
  Reader& model = layer.model();
  const Projection output = layer.projection("ssm_out");
  const int64_t inner = output.weight.columns;
  ScanHeads heads{.heads = model.count("ssm.time_step_rank", kMaxHeads),
                  .groups = model.count("ssm.group_count", kMaxHeads),
                  .state_size = model.count("ssm.state_size", kMaxHeadSize)};
  heads.size = static_cast<int>(std::min<int64_t>(inner / heads.heads, kMaxHeadSize));
  model.expect("ssm.inner_size", inner, output.weight.name);
  std::vector<float> rates = layer.values("ssm_a");
  if (model.is_folder()) {
    for (float& rate : rates) rate = -std::exp(rate);
  }

  // The rows are the gate's, the convolution's (x, B and C), and each head's time step.
  const int64_t channels = inner + int64_t{2} * heads.groups * heads.state_size;
  const Projection stored{layer.matrix("ssm_in")};
  require(stored.weight.rows == inner + channels + heads.heads, "weight {} has {} rows, but its layer needs {}",
          stored.weight.name, stored.weight.rows, inner + channels + heads.heads);
  const Projection step_rows{rows_of(stored, inner + channels, heads.heads).weight, layer.values("ssm_dt.bias")};

  const Input in = plan.norm(x, layer.norm("attn_norm"));
  const Value xbc = plan.linear(in, {rows_of(stored, inner, channels)});  // [tokens, channels]
  const Value steps = plan.linear(in, {step_rows});                       // [tokens, heads]
  const Value gate = plan.linear(in, {rows_of(stored, 0, inner)});        // [tokens, inner]
  const Value convolved = plan.short_convolution(xbc, read_taps(layer, "ssm_conv1d", "ssm.conv_kernel"),
                                                 {.bias = layer.biases("ssm_conv1d")});
  const Value mixed =
      plan.selective_scan(convolved, steps, heads, std::move(rates), layer.values("ssm_d"));  // [tokens, inner]
  const Norm norm{.weight = layer.values("ssm_norm.weight"), .epsilon = model.epsilon(), .groups = heads.groups};
  return plan.linear(plan.norm(plan.combine(mixed, {.gate = gate}), norm), {output},
                     {.residual = x});  // [tokens, width]
}

// x + the chosen experts + any shared one, or x + a dense feed-forward.
Value feed_forward(PlanBuilder& plan, const Layer& layer, Value x) {
  const Input in = plan.norm(x, layer.norm("attn_norm"));
  const bool is_mixture = has_experts(layer);
  // This reads the stream before the experts add to it.
  const Value hidden = plan.linear(in, {layer.projection(is_mixture ? "ffn_up_shexp" : "ffn_up")},
                                   {.activation = kActivation});  // [tokens, feed-forward length]
  if (is_mixture) {
    const Value routes = choose_experts(plan, layer, in, read_grouped_routing(layer.model(), true));
    const auto experts = [&](const Input& from, std::optional<Value> residual) {
      return plan.experts(from, routes, {}, read_expert_matrices(layer, "ffn_up"),
                          read_expert_matrices(layer, "ffn_down"), {.residual = residual, .gating = {kActivation}});
    };
    if (layer.has("ffn_latent_down")) {
      const Value latent = plan.linear(in, {layer.projection("ffn_latent_down")});  // [tokens, moe_latent_size]
      x = plan.linear({experts({latent}, std::nullopt)}, {layer.projection("ffn_latent_up")}, {.residual = x});
    } else {
      x = experts(in, x);
    }
  }
  return plan.linear({hidden}, {layer.projection(is_mixture ? "ffn_down_shexp" : "ffn_down")}, {.residual = x});
}

void require_usual_blocks(Reader& model) {
  const auto has = [&](const char* key, const std::string& usual) { return model.config(key, usual) == usual; };
  require(has("mlp_hidden_act", "relu2") && has("mamba_hidden_act", "silu"),
          "the model's mlp_hidden_act must be relu2, and its mamba_hidden_act silu");
  const Settings::Entries& entries = model.settings().entries();
  const bool limits_steps = entries.contains("config.time_step_limit") ||
                            model.config("time_step_limit.0", 0.0F) != 0 || !has("time_step_limit.1", "Infinity");
  require(!limits_steps, "the model has a time_step_limit, which sluice does not implement");
}

Value forward(PlanBuilder& plan, Reader& model) {
  require_usual_blocks(model);
  // The weights give each layer's kind and sizes. No layer has RoPE, whatever the file says of it.
  for (const char* key :
       {"attention.sliding_window_pattern", "feed_forward_length", "expert_feed_forward_length", "expert_shared_count",
        "expert_shared_feed_forward_length", "moe_latent_size", "context_length", "rope.dimension_count",
        "rope.freq_base", "rope.partial_rotary_factor", "rope.scaling.type", "rope.scaling.finetuned"}) {
    model.ignore(key);
  }
  // Configs of dense models have these too.
  for (const char* key : {"count", "used_count", "group_count", "group_used_count", "weights_norm", "weights_scale"}) {
    model.ignore(fmt::format("expert_{}", key));
  }

  Value x = embed_tokens(plan, model);  // [tokens, width]
  for (const Layer& layer : model.layers(plan)) {
    if (layer.has("ssm_in")) {
      x = mamba2(plan, layer, x);
    } else if (layer.has("attn_output")) {
      x = self_attention(plan, layer, x, {read_heads(model)});
    } else {
      x = feed_forward(plan, layer, x);
    }
  }
  return output_head(plan, model, x);  // [outputs, vocabulary]
}

}  // namespace

Family nemotron_h() {
  return {
      .architectures = {{"nemotron_h", {"nemotron_h"}}, {"nemotron_h_moe", {}}},
      .forward = forward,
      .may_have_experts = true,
      .folder = {.wrapper = "backbone.",
                 .layers = "backbone.layers.",
                 .layer_list = "layers_block_type",
                 .weights = {{"backbone.embeddings", "token_embd"}, {"backbone.norm_f", "output_norm"}},
                 .layer_weights = {{"norm", "attn_norm"},
                                   {"mixer.q_proj", "attn_q"},
                                   {"mixer.k_proj", "attn_k"},
                                   {"mixer.v_proj", "attn_v"},
                                   {"mixer.o_proj", "attn_output"},
                                   {"mixer.in_proj", "ssm_in"},
                                   {"mixer.conv1d", "ssm_conv1d"},
                                   {"mixer.dt_bias", "ssm_dt.bias"},
                                   {"mixer.A_log", "ssm_a"},
                                   {"mixer.D", "ssm_d"},
                                   {"mixer.norm", "ssm_norm"},
                                   {"mixer.out_proj", "ssm_out"},
                                   {"mixer.up_proj", "ffn_up"},
                                   {"mixer.down_proj", "ffn_down"},
                                   {"mixer.gate", "ffn_gate_inp"},
                                   {"mixer.gate.e_score_correction_bias", "exp_probs_b.bias"},
                                   {"mixer.experts.#.up_proj", "ffn_up.#"},
                                   {"mixer.experts.#.down_proj", "ffn_down.#"},
                                   {"mixer.experts.up_proj", "ffn_up_exps.weight"},
                                   {"mixer.experts.down_proj", "ffn_down_exps.weight"},
                                   {"mixer.shared_experts.up_proj", "ffn_up_shexp"},
                                   {"mixer.shared_experts.down_proj", "ffn_down_shexp"},
                                   {"mixer.fc1_latent_proj", "ffn_latent_down"},
                                   {"mixer.fc2_latent_proj", "ffn_latent_up"}},
                 .settings = {{"layer_norm_epsilon", "attention.layer_norm_rms_epsilon"},
                              {"attention_head_dim", "attention.key_length"},
                              {"mamba_num_heads", "ssm.time_step_rank"},
                              {"n_groups", "ssm.group_count"},
                              {"ssm_state_size", "ssm.state_size"}},
                 .defaults = {{"layer_norm_epsilon", 1e-5}, {"head_dim", 128}}},
      .gguf = {.settings = {{"attention.layer_norm_epsilon", "attention.layer_norm_rms_epsilon"}}},
  };
}

}  // namespace sluice::models
