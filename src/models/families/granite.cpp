// Dense Granite 3 and 4: Llama's layers, with factors on the embeddings, the scores, each block's output and the
// logits.

#include "models/blocks.h"
#include "models/family.h"
#include "models/rope.h"

namespace sluice::models {
namespace {

Value forward(PlanBuilder& plan, Reader& model) {
  // The converter of hybrid models writes these for dense ones too.
  for (const char* key : {"ssm.conv_kernel", "ssm.state_size", "ssm.group_count", "ssm.inner_size",
                          "ssm.time_step_rank", "expert_shared_feed_forward_length", "deepstack_mapping"}) {
    model.ignore(key);
  }
  const Heads heads = read_heads(model);
  const Rope rope = read_rope(model, heads, reordered_pairing(model));
  const bool has_rope = model.get<bool>("rope.scaling.finetuned", true);  // which is this family's switch
  const float score_scale = model.positive_or_none("attention.scale");

  // The stream is kept divided by the blocks' factor, so that they add to it as Llama's do. Only RMS norms read it, and
  // those give the same result if their epsilon is divided by the factor's square.
  const float block_scale = model.positive("residual_scale", 1);
  model.set("attention.layer_norm_rms_epsilon", double{model.epsilon() / (block_scale * block_scale)});

  Value x = embed_tokens(plan, model, model.positive("embedding_scale", 1) / block_scale);  // [tokens, width]
  for (const Layer& layer : model.layers(plan)) {
    x = self_attention(plan, layer, x, {.heads = heads, .rope = has_rope ? rope : Rope{}, .scale = score_scale});
    x = gated_feed_forward(plan, layer, x);
  }
  Norm norm = model.top().norm("output_norm");
  const float divisor = model.positive("logit_scale", 1);
  for (float& weight : norm.weight) weight /= divisor;
  return output_head(plan, model, x, std::move(norm));  // [outputs, vocabulary]
}

}  // namespace

Family granite() {
  return {
      .architectures = {{"granite", {"granite"}}},
      .forward = forward,
      .folder = {.settings = {{"attention_multiplier", "attention.scale"},
                              {"embedding_multiplier", "embedding_scale"},
                              {"residual_multiplier", "residual_scale"},
                              {"logits_scaling", "logit_scale"}},
                 .defaults = {{"attention_multiplier", 1.0}}},
  };
}

}  // namespace sluice::models
