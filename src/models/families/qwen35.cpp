// Qwen3-Next and Qwen3.5 to 3.8: Gated DeltaNet layers (arXiv 2412.06464) between layers of gated attention,
// dense or with experts.

#include "models/blocks.h"
#include "models/drafting_head.h"
#include "models/experts.h"
#include "models/family.h"
#include "models/qwen_blocks.h"
#include "models/rope.h"

namespace sluice::models {
namespace {

// What the layers have in common.
struct Shared {
  Heads heads;
  Rope rope;
  Routing routing;
};

Value gated_attention(PlanBuilder& plan, const Layer& layer, const Input& in, const Shared& shared, KvViews cache) {
  AttentionWeights weights = read_gated_attention(layer, shared.heads);
  const Value qkv = plan.linear(in, std::move(weights.qkv));     // [tokens, (queries + 2 * kv) * size]
  const Value gate = plan.linear(in, std::move(weights.gates));  // [tokens, queries * size]
  const Queries queries = plan.rope_and_store(qkv, shared.heads, shared.rope, cache, head_norms(layer));
  return plan.combine(plan.attention(queries), {.gate = gate, .gating = {Activation::Sigmoid}});
}

// A layer of either kind. Only attention has a cache to be given.
Value block(PlanBuilder& plan, const Layer& layer, Value x, const Shared& shared, std::optional<KvViews> cache) {
  const Input in = plan.norm(x, layer.norm("attn_norm"));
  const Value mixed = cache ? gated_attention(plan, layer, in, shared, *cache) : delta_net(plan, layer, in);
  x = plan.linear({mixed}, {layer.projection(cache ? "attn_output" : "ssm_out")}, {.residual = x});  // [tokens, width]
  return mixed_feed_forward(plan, layer, x, shared.routing, "post_attention_norm");
}

// The multi-token-prediction (MTP) head is one more block, whose row at a position takes the token there and the
// model's state at the position before. So its cache, too, depends only on a prefix, and the text pass fills it. Each
// draft then runs the whole block for one row, and gives the next draft its own state. Returns the drafts' logits.
Value with_prediction_head(PlanBuilder& plan, Reader& model, const Layer& head, Value x, const Shared& shared) {
  const int width = model.width();
  const Weight table = model.top().matrix("token_embd");
  const Projection output = output_projection(model);
  const auto head_input = [&](Value before) {  // [tokens, width]
    return plan.linear_of_joined(plan.norm(plan.embed(table), head.norm("nextn.enorm")),
                                 plan.norm(before, head.norm("nextn.hnorm")), head.matrix("nextn.eh_proj"));
  };
  const KvViews cache = plan.kv_cache(shared.heads);
  const int port = plan.port(width);

  const Value state = plan.combine(x, {.norm = model.top().norm("output_norm")});  // [tokens, width]
  const Input in = plan.norm(head_input(plan.previous_row(state)), head.norm("attn_norm"));
  plan.rope_and_store(plan.linear(in, read_gated_attention(head, shared.heads).qkv), shared.heads, shared.rope, cache,
                      head_norms(head));
  plan.emit(plan.select_rows(state), port);
  plan.begin_draft_pass(output_head(plan, model, x));

  const Value drafted =
      plan.select_rows(block(plan, head, head_input(plan.feed(port)), shared, cache));  // [outputs, width]
  const Norm norm =
      head.has("nextn.shared_head_norm") ? head.norm("nextn.shared_head_norm") : model.top().norm("output_norm");
  plan.emit(plan.combine(drafted, {.norm = norm}), port);
  const Value logits = plan.linear(plan.norm(drafted, norm), {output});  // [outputs, vocabulary]
  plan.allow_shortlists(logits);
  return logits;
}

Value forward(PlanBuilder& plan, Reader& model) {
  // A layer's weights give its kind, and text has the same position on each of RoPE's axes.
  for (const char* key : {"full_attention_interval", "attention.recurrent_layers", "attention.sliding_window_pattern",
                          "rope.dimension_sections", "rope.scaling.mrope_section", "rope.scaling.mrope_interleaved"}) {
    model.ignore(key);
  }
  const auto gate_type = model.config<std::string>("output_gate_type", "silu");
  require(gate_type == "silu" || gate_type == "swish", "the model's output_gate_type must be silu or swish");
  const Heads heads = read_heads(model);
  const Shared shared{heads, read_rope(model, heads, Rope::Pairing::HalfSplit, {.may_be_partial = true}),
                      model.get<int>("expert_count", 0) != 0 ? read_routing(model, true) : Routing{}};

  Value x = embed_tokens(plan, model);  // [tokens, width]
  for (const Layer& layer : model.layers(plan))
    x = block(plan, layer, x, shared, layer.has("ssm_conv1d") ? std::nullopt : std::optional(plan.kv_cache(heads)));
  if (model.head() != nullptr)
    return with_prediction_head(plan, model, prediction_layer(model, *model.head()), x, shared);
  return output_head(plan, model, x);  // [outputs, vocabulary]
}

}  // namespace

Family qwen35() {
  return {
      .architectures = {{"qwen35", {"qwen3_5", "qwen3_5_text"}},
                        {"qwen35moe", {"qwen3_5_moe", "qwen3_5_moe_text"}},
                        {"qwen3next", {"qwen3_next"}}},
      .forward = forward,
      .may_have_experts = true,
      .runs_drafting_head = true,
      .folder = qwen35_folder(),
      // Ollama's.
      .gguf = {.weights = {{"ssm_dt", "ssm_dt.bias"}},
               .settings = {{"mrope_sections", "rope.dimension_sections"},
                            {"rope.mrope_section", "rope.dimension_sections"},
                            {"rope.mrope_interleaved", "rope.scaling.mrope_interleaved"}}},
  };
}

}  // namespace sluice::models
