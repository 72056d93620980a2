// SmolLM3: Llama's layers, of which every fourth has no RoPE.

#include <limits>

#include "models/blocks.h"
#include "models/family.h"
#include "models/rope.h"

namespace sluice::models {
namespace {

constexpr int kUsualPeriod = 4;

Value forward(PlanBuilder& plan, Reader& model) {
  const Heads heads = read_heads(model);
  const Rope rope = read_rope(model, heads, reordered_pairing(model), {.base = 2e6});
  const auto pattern = model.layer_flags("attention.rope_pattern");
  const int period = model.count("attention.no_rope_period", std::numeric_limits<int>::max(), kUsualPeriod);
  const bool slides = model.config("use_sliding_window", !model.is_folder());
  const bool names_sliding_layers = model.mentions("attention.sliding_window_pattern");
  const std::vector<Retention> windows = sliding_windows(model);

  Value x = embed_tokens(plan, model);  // [tokens, width]
  for (const Layer& layer : model.layers(plan)) {
    const bool turns = pattern ? (*pattern)[layer.index] == 1 : (layer.index + 1) % period != 0;
    const Retention retention = slides && (names_sliding_layers || !turns) ? windows[layer.index] : Retention{};
    x = self_attention(plan, layer, x, {heads, turns ? rope : Rope{}, retention});
    x = gated_feed_forward(plan, layer, x);
  }
  return output_head(plan, model, x);  // [outputs, vocabulary]
}

}  // namespace

Family smollm3() {
  return {
      .architectures = {{"smollm3", {"smollm3"}}},
      .forward = forward,
      // In spite of its name, no_rope_layers has a 1 for each layer with RoPE.
      .folder = {.settings = {{"no_rope_layers", "attention.rope_pattern"},
                              {"no_rope_layer_interval", "attention.no_rope_period"}}},
  };
}

}  // namespace sluice::models
