// DeepSeek V2 and V3 (arXiv 2405.04434, 2412.19437): latent attention, and shared experts beside the routed ones.
// GLM-4.7-Flash and Kimi K2 have the same layers.
// The matrices that would expand the latent into keys and values are applied to each head's query and result instead.

#include <algorithm>
#include <cmath>

#include "models/blocks.h"
#include "models/experts.h"
#include "models/family.h"
#include "models/rope.h"

namespace sluice::models {
namespace {

Routing routing_of(Reader& model) {
  // transformers' V2 scores its groups only if told to, and its later models renormalize unless told not to.
  const bool is_v2_folder = model.config<std::string>("model_type", "") == "deepseek_v2";
  if (is_v2_folder && model.config<std::string>("topk_method", "greedy") == "greedy")
    model.set("expert_group_count", 1);
  return read_grouped_routing(model, model.is_folder() && !is_v2_folder);
}

// YaRN's sharpening of the scores, which this family applies to the whole head and not just to the part that turns.
float yarn_sharpening(Reader& model) {
  const float per_log =
      model.get("rope.scaling.yarn_log_multiplier", 0.1F * model.get<float>("rope.scaling.mscale_all_dim", 0));
  const float root = 1 + per_log * std::log(std::max(model.get<float>("rope.scaling.factor", 1), 1.0F));
  return root * root;
}

// transformers gives these their own epsilon.
Norm latent_norm(const Layer& layer, std::string_view name) {
  Norm norm = layer.norm(name);
  if (layer.model().is_folder()) norm.epsilon = 1e-6F;
  return norm;
}

struct Expansions {
  std::vector<Weight> keys;  // transposed
  std::vector<Weight> values;
};

// Folders and older GGUF files have one matrix, with each head's key rows and then its value rows.
Expansions read_expansions(PlanBuilder& plan, const Layer& layer, int heads, int64_t key_size) {
  if (!layer.has("attn_kv_b") || layer.has("attn_k_b")) {
    layer.ignore("attn_kv_b");
    return {split_rows(layer.matrix("attn_k_b"), heads), split_rows(layer.matrix("attn_v_b"), heads)};
  }
  Expansions expansions;
  for (const Weight& head : split_rows(layer.matrix("attn_kv_b"), heads)) {
    require(key_size > 0 && key_size < head.rows, "weight {} has {} rows a head, for keys of {} and values", head.name,
            head.rows, key_size);
    expansions.keys.push_back(transposed(plan, rows_of({head}, 0, key_size).weight));
    expansions.values.push_back(rows_of({head}, key_size, head.rows - key_size).weight);
  }
  return expansions;
}

// [tokens, heads * (key size + rotated)]
Value queries_of(PlanBuilder& plan, const Layer& layer, const Input& in) {
  if (!layer.has("attn_q_a")) return plan.linear(in, {layer.projection("attn_q")});
  const Value narrow = plan.linear(in, {layer.projection("attn_q_a")});  // [tokens, q_lora_rank]
  return plan.linear(plan.norm(narrow, latent_norm(layer, "attn_q_a_norm")), {layer.projection("attn_q_b")});
}

Value latent_attention(PlanBuilder& plan, const Layer& layer, const Input& in, int heads, const Rope& rope) {
  const Value latent = plan.linear(in, {layer.projection("attn_kv_a_mqa")});  // [tokens, rank + rotated]
  const Value queries = queries_of(plan, layer, in);
  const int size = plan.width(queries) / heads;
  auto [keys, values] = read_expansions(plan, layer, heads, size - 2 * std::ssize(rope.frequencies));
  const Value absorbed = plan.head_linear(queries, std::move(keys));  // [tokens, heads * (rank + rotated)]
  const Queries turned = plan.rope_and_store_latent(absorbed, latent, latent_norm(layer, "attn_kv_a_norm"), rope);
  const float scale = yarn_sharpening(layer.model()) / std::sqrt(static_cast<float>(size));
  const Value mixed = plan.attention(turned, {.scale = scale});  // [tokens, heads * rank]
  return plan.head_linear(mixed, std::move(values));             // [tokens, heads * value size]
}

Value forward(PlanBuilder& plan, Reader& model) {
  require_causal(model);
  // The weights' shapes give all of these, whose meaning differs between versions of GGUF files.
  for (const char* key : {"head_count_kv", "key_length", "value_length", "key_length_mla", "value_length_mla",
                          "q_lora_rank", "kv_lora_rank"})
    model.ignore(fmt::format("attention.{}", key));
  model.ignore("leading_dense_block_count");
  model.ignore("expert_feed_forward_length");
  const int heads = model.count("attention.head_count", kMaxHeads);
  const bool adjacent = model.config("rope_interleave", true);
  Rope rope = read_rope(model, {.size = model.count("rope.dimension_count", kMaxHeadSize)},
                        adjacent ? Rope::Pairing::Adjacent : Rope::Pairing::HalfSplit);
  if (model.mentions("rope.scaling.yarn_log_multiplier")) rope.magnitude = 1;  // the scores take all of it
  const Routing routing = routing_of(model);

  Value x = embed_tokens(plan, model);  // [tokens, width]
  for (const Layer& layer : model.layers(plan)) {
    const Value mixed = latent_attention(plan, layer, plan.norm(x, layer.norm("attn_norm")), heads, rope);
    x = plan.linear({mixed}, {layer.projection("attn_output")}, {.residual = x});  // [tokens, width]
    x = mixed_feed_forward(plan, layer, x, routing);
  }
  return output_head(plan, model, x);  // [outputs, vocabulary]
}

}  // namespace

Family deepseek2() {
  return {
      .architectures = {{"deepseek2", {"deepseek_v2", "deepseek_v3", "glm4_moe_lite", "kimi_k2"}}},
      .forward = forward,
      .may_have_experts = true,
      .folder = {.layer_weights = {{"self_attn.q_a_proj", "attn_q_a"},
                                   {"self_attn.q_a_layernorm", "attn_q_a_norm"},
                                   {"self_attn.q_b_proj", "attn_q_b"},
                                   {"self_attn.kv_a_proj_with_mqa", "attn_kv_a_mqa"},
                                   {"self_attn.kv_a_layernorm", "attn_kv_a_norm"},
                                   {"self_attn.kv_b_proj", "attn_kv_b"},
                                   {"mlp.gate.e_score_correction_bias", "exp_probs_b.bias"},
                                   {"mlp.shared_experts.gate_proj", "ffn_gate_shexp"},
                                   {"mlp.shared_experts.up_proj", "ffn_up_shexp"},
                                   {"mlp.shared_experts.down_proj", "ffn_down_shexp"}},
                 .settings = {{"qk_rope_head_dim", "rope.dimension_count"}},
                 .defaults = {{"n_group", 8, "deepseek_v3"},
                              {"topk_group", 4, "deepseek_v3"},
                              {"routed_scaling_factor", 2.5, "deepseek_v3"},
                              {"routed_scaling_factor", 1.8, "glm4_moe_lite"},
                              {"rms_norm_eps", 1e-5, "glm4_moe_lite"}}},
  };
}

}  // namespace sluice::models
