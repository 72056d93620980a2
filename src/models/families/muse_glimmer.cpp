// Muse Glimmer: three sliding layers with RoPE to each global one without, a gate on the attention's heads, and a norm
// on both sides of every block.

#include "models/blocks.h"
#include "models/family.h"
#include "models/rope.h"

namespace sluice::models {
namespace {

constexpr int kGlobalPeriod = 4;

// Where a config does not list its layers, transformers counts back from the last, which is global.
bool is_usually_global(Reader& model, int layer) { return (model.layer_count() - 1 - layer) % kGlobalPeriod == 0; }

std::vector<Retention> read_windows(Reader& model) {
  if (!model.is_folder()) return periodic_sliding_windows(model, kGlobalPeriod);
  std::vector<Retention> windows = sliding_windows(model);
  if (model.mentions("attention.sliding_window_pattern")) return windows;
  for (int layer = 0; layer < std::ssize(windows); ++layer) {
    if (is_usually_global(model, layer)) windows[layer] = {};
  }
  return windows;
}

// layer_rope_theta is only a switch: transformers turns every layer by the model's one base.
bool has_rope(const Layer& layer, Retention retention) {
  Reader& model = layer.model();
  if (!model.is_folder()) return retention.window > 0;
  const auto whole_bases = model.config<std::vector<int>>("layer_rope_theta", {});
  if (layer.index < std::ssize(whole_bases)) return whole_bases[layer.index] != 0;
  const float usual = is_usually_global(model, layer.index) ? 0 : 1;
  return model.config(fmt::format("layer_rope_theta.{}", layer.index), usual) != 0;
}

// They have no learned weights. A GGUF file holds the query's constant factor in their place.
HeadNorms constant_head_norms(const Layer& layer, int size) {
  Reader& model = layer.model();
  if (!model.is_folder()) return head_norms(layer);
  const float factor = model.config("qk_scale_factor", 3.87F);
  return {.query = Norm{std::vector(size, factor), model.epsilon()}, .key = unweighted_norm(model, size)};
}

// x + norm(update)
Value add_normed(PlanBuilder& plan, const Layer& layer, Value x, Value update, std::string_view name) {
  Norm norm = layer.norm(name);
  norm.epsilon = layer.model().config("post_norm_eps", 1e-8F);
  return plan.combine(update, {.norm = std::move(norm), .residual = x});
}

Value forward(PlanBuilder& plan, Reader& model) {
  require_silu(model);
  model.ignore("feed_forward_length");
  const Heads heads = read_heads(model);
  const Rope rope = read_rope(model, heads, reordered_pairing(model));
  const std::vector<Retention> windows = read_windows(model);

  Value x =
      plan.combine(embed_tokens(plan, model), {.norm = unweighted_norm(model, model.width())});  // [tokens, width]
  for (const Layer& layer : model.layers(plan)) {
    const Retention retention = windows[layer.index];
    const Input in = plan.norm(x, layer.norm("attn_norm"));
    const Value qkv = plan.linear(in, qkv_projections(layer, heads));     // [tokens, (queries + 2 * kv) * size]
    const Value gate = plan.linear(in, {layer.projection("attn_gate")});  // [tokens, queries * size]
    const Queries queries =
        plan.rope_and_store(qkv, heads, has_rope(layer, retention) ? rope : Rope{}, plan.kv_cache(heads, retention),
                            constant_head_norms(layer, heads.size));
    const Value mixed = plan.combine(plan.attention(queries), {.gate = gate, .gating = {Activation::Sigmoid}});
    x = add_normed(plan, layer, x, plan.linear({mixed}, {layer.projection("attn_output")}), "post_attention_norm");

    const Value hidden = plan.gated_linear(plan.norm(x, layer.norm("ffn_norm")), layer.matrix("ffn_gate"),
                                           layer.matrix("ffn_up"));  // [tokens, feed_forward_length]
    x = add_normed(plan, layer, x, plan.linear({hidden}, {layer.projection("ffn_down")}), "post_ffw_norm");
  }
  // It is the one norm that folders store as it is.
  const Value logits = output_head(plan, model, x, {model.top().vector("output_norm"), model.epsilon()});
  return plan.combine(logits, {.scale = model.positive("logit_scale"),
                               .softcap = model.positive_or_none("final_logit_softcapping")});  // [outputs, vocabulary]
}

}  // namespace

Family muse_glimmer() {
  return {
      .architectures = {{"muse-glimmer", {"muse_glimmer", "muse_glimmer_text"}}},
      .forward = forward,
      .folder = {.layer_weights = {{"self_attn.gate_proj", "attn_gate"},
                                   {"post_attention_layernorm", "post_attention_norm"},
                                   {"pre_feedforward_layernorm", "ffn_norm"},
                                   {"post_feedforward_layernorm", "post_ffw_norm"}},
                 .unread = {"vision_adapter.", "vision_projection."},
                 .settings = {{"output_multiplier", "logit_scale"}},
                 .defaults = {{"head_dim", 128},
                              {"rms_norm_eps", 1e-5},
                              {"sliding_window", 2048},
                              {"final_logit_softcapping", 20.0},
                              {"output_multiplier", 0.19611613513818404}},
                 .stores_norms_less_one = true},
  };
}

}  // namespace sluice::models
