// LFM2 (arXiv 2511.23404): short gated convolutions between layers of Qwen3's attention, dense or with experts.

#include "models/blocks.h"
#include "models/experts.h"
#include "models/family.h"
#include "models/rope.h"

namespace sluice::models {
namespace {

// x + out(C * convolution(B * u)), where B, C and u are thirds of a projection of norm(x).
Value gated_convolution(PlanBuilder& plan, const Layer& layer, Value x) {
  constexpr Gating kProduct{Activation::Identity};
  const Input in = plan.norm(x, layer.norm("attn_norm"));
  const std::vector<Weight> thirds = split_rows(layer.matrix("shortconv.in_proj"), 3);
  const Value product = plan.gated_linear(in, thirds[0], thirds[2], kProduct);  // [tokens, width], as are all below
  const Value gate = plan.linear(in, {{thirds[1]}});
  const Value convolved = plan.short_convolution(product, read_taps(layer, "shortconv.conv", "shortconv.l_cache"),
                                                 {.activation = Activation::Identity});
  const Value mixed = plan.combine(convolved, {.gate = gate, .gating = kProduct});
  return plan.linear({mixed}, {layer.projection("shortconv.out_proj")}, {.residual = x});
}

Value forward(PlanBuilder& plan, Reader& model) {
  // A layer's weights give its kind. Configs give a feed-forward's length before a rule of their own shortens it.
  model.set("attention.sliding_window_pattern", {});
  model.set("feed_forward_length", {});
  model.ignore("leading_dense_block_count");
  model.ignore("expert_feed_forward_length");
  const Heads heads = read_heads(model);
  const Rope rope = read_rope(model, heads, Rope::Pairing::HalfSplit, {.base = 1e6});
  const std::vector<Retention> windows = switched_sliding_windows(model);
  Routing routing;
  if (model.get<int>("expert_count", 0) != 0) {
    routing = read_grouped_routing(model, true);
    routing.scoring = Routing::Scoring::Sigmoid;
  }

  Value x = embed_tokens(plan, model);  // [tokens, width]
  for (const Layer& layer : model.layers(plan)) {
    x = layer.has("shortconv.conv")
            ? gated_convolution(plan, layer, x)
            : self_attention(plan, layer, x, {heads, rope, windows[layer.index], head_norms(layer)});
    x = mixed_feed_forward(plan, layer, x, routing);
  }
  return output_head(plan, model, x);  // [outputs, vocabulary]
}

}  // namespace

Family lfm2() {
  return {
      .architectures = {{"lfm2", {"lfm2"}}, {"lfm2moe", {"lfm2_moe"}}},
      .forward = forward,
      .may_have_experts = true,
      .folder = {.weights = {{"model.embedding_norm", "output_norm"}},
                 .layer_weights = {{"operator_norm", "attn_norm"},
                                   {"ffn_norm", "ffn_norm"},
                                   {"self_attn.out_proj", "attn_output"},
                                   {"self_attn.q_layernorm", "attn_q_norm"},
                                   {"self_attn.k_layernorm", "attn_k_norm"},
                                   {"conv.in_proj", "shortconv.in_proj"},
                                   {"conv.conv", "shortconv.conv"},
                                   {"conv.out_proj", "shortconv.out_proj"},
                                   {"feed_forward.w1", "ffn_gate"},
                                   {"feed_forward.w3", "ffn_up"},
                                   {"feed_forward.w2", "ffn_down"},
                                   {"feed_forward.gate", "ffn_gate_inp"},
                                   {"feed_forward.expert_bias", "exp_probs_b.bias"},
                                   {"feed_forward.experts.#.w1", "ffn_gate.#"},
                                   {"feed_forward.experts.#.w3", "ffn_up.#"},
                                   {"feed_forward.experts.#.w2", "ffn_down.#"},
                                   {"feed_forward.experts.gate_up_proj", "ffn_gate_up_exps.weight"},
                                   {"feed_forward.experts.down_proj", "ffn_down_exps.weight"}},
                 .settings = {{"norm_eps", "attention.layer_norm_rms_epsilon"}},
                 .defaults = {{"norm_eps", 1e-5}}},
      // In spite of its name, it is the last norm.
      .gguf = {.weights = {{"token_embd_norm", "output_norm"}}},
  };
}

}  // namespace sluice::models
