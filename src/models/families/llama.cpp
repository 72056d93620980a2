// Llama 1 to 3 (arXiv 2302.13971), SmolLM, SmolVLM, and Mistral (arXiv 2310.06825), which adds a sliding window.

#include "models/blocks.h"
#include "models/family.h"
#include "models/rope.h"

namespace sluice::models {
namespace {

Value forward(PlanBuilder& plan, Reader& model) {
  const Heads heads = read_heads(model);
  const Rope rope = read_rope(model, heads, reordered_pairing(model));
  const auto type = model.config<std::string>("model_type", "llama");
  const bool is_mistral = type == "mistral" || type == "ministral";
  const std::vector<Retention> windows =
      is_mistral ? sliding_windows(model, kUsualWindow) : switched_sliding_windows(model);

  Value x = embed_tokens(plan, model);  // [tokens, width]
  for (const Layer& layer : model.layers(plan)) {
    x = self_attention(plan, layer, x, {heads, rope, windows[layer.index]});
    x = gated_feed_forward(plan, layer, x);
  }
  return output_head(plan, model, x);  // [outputs, vocabulary]
}

}  // namespace

Family llama() {
  return {
      .architectures = {{"llama", {"llama", "mistral", "ministral", "idefics3", "smolvlm"}}},
      .forward = forward,
      .folder = {.wrapper = "text_model.", .unread = {"vision_model.", "connector."}},
  };
}

}  // namespace sluice::models
