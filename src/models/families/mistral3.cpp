// Mistral Small 3, Ministral 3 and Devstral 2: Llama's layers. In the last two, queries grow with each multiple of the
// original context, which keeps attention sharp where YaRN has stretched it.

#include <limits>

#include "models/blocks.h"
#include "models/family.h"
#include "models/rope.h"

namespace sluice::models {
namespace {

Rope growing_rope(Reader& model, const Heads& heads) {
  // In this family GGUF's multiplier is transformers' mscale_all_dim, beside an mscale of 1.
  if (const auto multiplier = model.find<float>("rope.scaling.yarn_log_multiplier")) {
    model.set("rope.scaling.mscale", 1.0);
    model.set("rope.scaling.mscale_all_dim", double{*multiplier});
    model.ignore("rope.scaling.mscale");
    model.ignore("rope.scaling.mscale_all_dim");
  }
  model.ignore("rope.scaling.max_position_embeddings");
  Rope rope = read_rope(model, heads, reordered_pairing(model));
  rope.query_gain =
      model.get<float>(model.is_folder() ? "rope.scaling.llama_4_scaling_beta" : "attention.temperature_scale", 0);
  if (rope.query_gain != 0) {
    rope.query_period = model.count("rope.scaling.original_context_length", std::numeric_limits<int>::max());
  }
  return rope;
}

Value forward(PlanBuilder& plan, Reader& model) {
  const Heads heads = read_heads(model);
  const Rope rope = growing_rope(model, heads);
  const bool is_plain_mistral = model.config<std::string>("text_config.model_type", "") == "mistral";
  const std::vector<Retention> windows = sliding_windows(model, is_plain_mistral ? kUsualWindow : 0);

  Value x = embed_tokens(plan, model);  // [tokens, width]
  for (const Layer& layer : model.layers(plan)) {
    x = self_attention(plan, layer, x, {heads, rope, windows[layer.index]});
    x = gated_feed_forward(plan, layer, x);
  }
  return output_head(plan, model, x);  // [outputs, vocabulary]
}

}  // namespace

Family mistral3() {
  return {
      .architectures = {{"mistral3", {"mistral3", "ministral3"}}},
      .forward = forward,
      .folder = {.defaults = {{"rms_norm_eps", 1e-5, "ministral3"}}},
      // Ollama's.
      .gguf = {.settings = {{"rope.scaling.beta_fast", "rope.scaling.yarn_beta_fast"},
                            {"rope.scaling.beta_slow", "rope.scaling.yarn_beta_slow"},
                            {"rope.scaling.extrapolation_factor", "rope.scaling.yarn_ext_factor"},
                            {"rope.scaling_beta", "attention.temperature_scale"}}},
  };
}

}  // namespace sluice::models
