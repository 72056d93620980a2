// Qwen2 and Qwen2.5 (arXiv 2407.10671): Llama's layers, with biases on Q, K and V.

#include "models/blocks.h"
#include "models/family.h"
#include "models/rope.h"

namespace sluice::models {

namespace {

Value forward(PlanBuilder& plan, Reader& model) {
  const Heads heads = read_heads(model);
  const Rope rope = read_rope(model, heads, Rope::Pairing::HalfSplit);
  const std::vector<Retention> windows = switched_sliding_windows(model);

  Value x = embed_tokens(plan, model);  // [tokens, width]
  for (const Layer& layer : model.layers(plan)) {
    x = self_attention(plan, layer, x, {heads, rope, windows[layer.index]});
    x = gated_feed_forward(plan, layer, x);
  }
  return output_head(plan, model, x);  // [outputs, vocabulary]
}

}  // namespace

Family qwen2() { return {.architectures = {{"qwen2", {"qwen2"}}}, .forward = forward}; }

}  // namespace sluice::models
