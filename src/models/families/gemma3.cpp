// Gemma 3 (arXiv 2503.19786): five sliding layers to each global one, and a norm on both sides of every block.

#include <cmath>

#include "models/blocks.h"
#include "models/family.h"
#include "models/gemma.h"
#include "models/rope.h"

namespace sluice::models {
namespace {

// The published sizes, by their layers.
constexpr int kLayers1B = 26;
constexpr int kLayers4B = 34;
constexpr int kLayers12B = 48;
constexpr int kLayers27B = 62;

// Ollama's converter leaves out two settings and invents a third, and Ollama puts them right when it loads the file.
void correct_ollama_settings(Reader& model) {
  const int layers = model.layer_count();
  if (!model.mentions("attention.layer_norm_rms_epsilon")) model.set("attention.layer_norm_rms_epsilon", 1e-6);
  if (layers == kLayers1B) model.set("final_logit_softcapping", 0.0);
  const bool is_stretched = layers == kLayers4B || layers == kLayers12B || layers == kLayers27B;
  if (is_stretched && !model.mentions("rope.scaling.factor")) model.set("rope.scaling.factor", 8.0);
}

float attention_scale(Reader& model, const Heads& heads) {
  // GGUF files do not carry the setting. It is the head size in all but the 27B model.
  const int implied = model.layer_count() == kLayers27B ? model.width() / heads.queries : heads.size;
  const float divisor = model.config("query_pre_attn_scalar", static_cast<float>(implied));
  require(divisor > 0, "the model's query_pre_attn_scalar is {}; it must be above 0", divisor);
  return 1 / std::sqrt(divisor);
}

Value forward(PlanBuilder& plan, Reader& model) {
  if (is_from_ollama(model.checkpoint())) correct_ollama_settings(model);
  const Heads heads = read_heads(model);
  const Rope global = gemma::global_rope(model, heads);
  const Rope sliding = read_sliding_rope(model, heads);
  const std::vector<Retention> windows = periodic_sliding_windows(model, gemma::kGlobalPeriod);
  const float scale = attention_scale(model, heads);

  Value x = gemma::embed(plan, model);  // [tokens, width]
  for (const Layer& layer : model.layers(plan)) {
    const Retention retention = windows[layer.index];
    const Input in = plan.norm(x, layer.norm("attn_norm"));
    const Value qkv = plan.linear(in, qkv_projections(layer, heads));  // [tokens, (queries + 2 * kv) * size]
    const Queries queries = plan.rope_and_store(qkv, heads, retention.window > 0 ? sliding : global,
                                                plan.kv_cache(heads, retention), head_norms(layer));
    const Value mixed = plan.attention(queries, {.scale = scale, .visibility = image_visibility(model)});
    x = gemma::add_attention(plan, layer, x, mixed);  // [tokens, width]
    x = plan.combine(gemma::feed_forward(plan, layer, x), {.norm = layer.norm("post_ffw_norm"), .residual = x});
  }
  return gemma::head(plan, model, x);  // [outputs, vocabulary]
}

}  // namespace

Family gemma3() {
  return {
      .architectures = {{"gemma3", {"gemma3", "gemma3_text"}}},
      .forward = forward,
      .folder = {.layer_weights = gemma::layer_weights(),
                 .settings = {{"rope_local_base_freq", "rope.freq_base_swa"}},
                 .defaults = {{"num_attention_heads", 8},
                              {"num_key_value_heads", 4},
                              {"head_dim", 256},
                              {"max_position_embeddings", 131072},
                              {"sliding_window", 4096},
                              {"query_pre_attn_scalar", 256}},
                 .stores_norms_less_one = true},
      .gguf = {.settings = {{"rope.global.freq_base", "rope.freq_base"},
                            {"rope.local.freq_base", "rope.freq_base_swa"}}},
  };
}

}  // namespace sluice::models
