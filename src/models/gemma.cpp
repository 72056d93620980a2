#include "models/gemma.h"

#include <cmath>

#include "models/blocks.h"
#include "models/rope.h"

namespace sluice::models::gemma {

Rope global_rope(Reader& model, const Heads& heads) {
  return read_rope(model, heads, Rope::Pairing::HalfSplit, {.base = 1e6});
}

Value embed(PlanBuilder& plan, Reader& model) {
  const auto activation = model.get<std::string>("feed_forward_activation", "gelu_pytorch_tanh");
  if (activation != "gelu_pytorch_tanh") model.refuse("feed_forward_activation", "this family has gelu_pytorch_tanh");
  const Settings::Entries& settings = model.settings().entries();
  if (const auto found = settings.find("config.use_bidirectional_attention"); found != settings.end()) {
    require(found->second != Settings::Entry{true} && found->second != Settings::Entry{std::string("all")},
            "the model has use_bidirectional_attention; sluice runs causal models");
  }
  return embed_tokens(plan, model, std::sqrt(static_cast<float>(model.width())));
}

Renames layer_weights(Renames further) {
  further.insert(further.end(), {{"post_attention_layernorm", "post_attention_norm"},
                                 {"pre_feedforward_layernorm", "ffn_norm"},
                                 {"post_feedforward_layernorm", "post_ffw_norm"}});
  return further;
}

Value add_attention(PlanBuilder& plan, const Layer& layer, Value x, Value mixed) {
  const Value output = plan.linear({mixed}, {layer.projection("attn_output")});  // [tokens, width]
  return plan.combine(output, {.norm = layer.norm("post_attention_norm"), .residual = x});
}

Value feed_forward(PlanBuilder& plan, const Layer& layer, Value x) {
  layer.model().ignore("feed_forward_length");  // it may differ by layer
  const Input in = plan.norm(x, layer.norm("ffn_norm"));
  const Value hidden = plan.gated_linear(in, layer.matrix("ffn_gate"), layer.matrix("ffn_up"), kGelu);  // [tokens, any]
  return plan.linear({hidden}, {layer.projection("ffn_down")});  // [tokens, width]
}

Value head(PlanBuilder& plan, Reader& model, Value x) {
  const Value logits = output_head(plan, model, x);  // [outputs, vocabulary]
  const float softcap = model.positive_or_none("final_logit_softcapping");
  return softcap == 0 ? logits : plan.combine(logits, {.softcap = softcap});
}

}  // namespace sluice::models::gemma
