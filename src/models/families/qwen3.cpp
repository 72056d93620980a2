// Qwen3 (arXiv 2505.09388): each query and key head is normalised before RoPE. Any layer may have experts.

#include <algorithm>

#include "models/blocks.h"
#include "models/experts.h"
#include "models/family.h"
#include "models/rope.h"
#include "models/vision/tower.h"

namespace sluice::models {
namespace {

// transformers windows all of a mixture's layers or none.
std::vector<Retention> read_windows(Reader& model, bool is_mixture) {
  if (!is_mixture || !model.is_folder()) return switched_sliding_windows(model);
  std::vector<Retention> windows = sliding_windows(model, kUsualWindow);
  if (!model.config("use_sliding_window", false)) std::ranges::fill(windows, Retention{});
  return windows;
}

// Qwen3-Embedding's vector is the last token's row. Qwen3-Reranker's GGUF files keep the rows of "yes" and "no" from
// the output matrix.
Value pooled_head(PlanBuilder& plan, Reader& model, Value x) {
  const Weights top = model.top();
  const EmbeddingInfo& embedding = model.embedding().value();
  top.ignore("output");
  const Value last = plan.select_rows(x);  // [outputs, width]
  if (!embedding.reranks()) {
    require(embedding.pooling == Pooling::Last, "a causal model pools by its last token, and not by {}",
            pooling_name(embedding.pooling));
    return plan.combine(last, {.norm = top.norm("output_norm")});
  }
  require(!embedding.pair_template.empty() && top.has("cls.output") && top.matrix("cls.output").rows == 2,
          "to rerank, Qwen3 needs the GGUF file that llama.cpp's converter makes of Qwen3-Reranker");
  model.ignore("classifier.output_labels");
  return plan.linear(plan.norm(last, top.norm("output_norm")), {top.projection("cls.output")});  // [outputs, 2]
}

Value forward(PlanBuilder& plan, Reader& model) {
  // These are for images. Text has the same position on each of RoPE's axes.
  for (const char* key : {"rope.dimension_sections", "rope.scaling.mrope_section", "rope.scaling.mrope_interleaved",
                          "n_deepstack_layers"}) {
    if (model.architecture().starts_with("qwen3vl")) model.ignore(key);
  }
  const Heads heads = read_heads(model);
  const Rope rope = read_rope(model, heads, Rope::Pairing::HalfSplit);
  const bool is_mixture = model.architecture().ends_with("moe");
  const std::vector<Retention> windows = read_windows(model, is_mixture);
  // transformers renormalizes Qwen3's only if told to. llama.cpp always does, so its files do not say.
  const bool renormalizes = !model.is_folder() || model.architecture() == "qwen3vlmoe";
  const Routing routing = is_mixture ? read_routing(model, renormalizes) : Routing{};

  const int deepstack = model.tower() != nullptr ? model.tower()->traits().deepstack : 0;
  if (model.tower() != nullptr) model.expect("n_deepstack_layers", deepstack, "the image encoder");

  Value x = embed_tokens(plan, model);  // [tokens, width]
  for (const Layer& layer : model.layers(plan)) {
    x = self_attention(plan, layer, x, {heads, rope, windows[layer.index], head_norms(layer)});
    x = is_mixture ? mixed_feed_forward(plan, layer, x, routing) : gated_feed_forward(plan, layer, x);
    if (layer.index < deepstack) x = plan.splice(x, layer.index + 1);
  }
  if (model.embedding()) return pooled_head(plan, model, x);
  return output_head(plan, model, x);  // [outputs, vocabulary]
}

}  // namespace

Family qwen3() {
  return {
      .architectures = {{"qwen3", {"qwen3"}},
                        {"qwen3moe", {"qwen3_moe"}},
                        {"qwen3vl", {"qwen3_vl", "qwen3_vl_text"}},
                        {"qwen3vlmoe", {"qwen3_vl_moe", "qwen3_vl_moe_text"}}},
      .forward = forward,
      .may_have_experts = true,
      .may_embed = true,
  };
}

}  // namespace sluice::models
