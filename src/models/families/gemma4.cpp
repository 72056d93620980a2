// Gemma 4: Gemma 3's layout, in which sliding and global layers have their own heads. A model may also have last layers
// that share earlier ones' caches, keys that serve as values, an embedding for each layer, and experts. Its drafting
// head, the assistant, is a file of its own: a few narrow layers, which all share the model's caches.

#include <algorithm>
#include <cmath>
#include <map>
#include <numbers>
#include <utility>

#include "models/blocks.h"
#include "models/experts.h"
#include "models/family.h"
#include "models/gemma.h"
#include "models/rope.h"

namespace sluice::models {
namespace {

constexpr std::string_view kAssistant = "gemma4-assistant";

// The latest cache of each kind of layer, by its window.
using Caches = std::map<int, Queries>;

// Files and versions give each kind of layer's KV heads in different ways, so they are read from the weights.
int kv_heads_of(const Layer& layer, const Heads& heads) {
  const int64_t count = layer.has("attn_qkv") ? (layer.matrix("attn_qkv").rows / heads.size - heads.queries) / 2
                                              : layer.matrix("attn_k").rows / heads.size;
  return static_cast<int>(std::clamp<int64_t>(count, 1, kMaxHeads));
}

std::vector<Projection> projections_of(const Layer& layer, const Heads& heads, bool is_global) {
  const bool has_values = layer.has("attn_v") || layer.has("attn_qkv");
  if (!is_global || !layer.model().config("attention_k_eq_v", !has_values)) return qkv_projections(layer, heads);
  const Projection key = head_projection(layer, "attn_k", heads.kv, heads.size);
  return {head_projection(layer, "attn_q", heads.queries, heads.size), key, key};
}

// [tokens, queries * size]
Queries queries_of(PlanBuilder& plan, const Layer& layer, Value x, Retention retention, bool shares, Caches& caches) {
  Reader& model = layer.model();
  Norm query_norm = layer.norm("attn_q_norm");
  Heads heads{.queries = model.count("attention.head_count", kMaxHeads),
              .size = static_cast<int>(query_norm.weight.size())};
  const Rope rope = retention.window > 0 ? read_sliding_rope(model, heads) : gemma::global_rope(model, heads);
  const Input in = plan.norm(x, layer.norm("attn_norm"));
  if (shares) {
    const auto earlier = caches.find(retention.window);
    if (earlier == caches.end())
      model.refuse("attention.shared_kv_layers", "a layer has no cache of its kind to share");
    for (const char* unused : {"attn_k", "attn_v", "attn_k_norm"}) layer.ignore(unused);
    heads.kv = earlier->second.heads.kv;
    const Projection query = layer.has("attn_qkv") ? qkv_projections(layer, heads).front()
                                                   : head_projection(layer, "attn_q", heads.queries, heads.size);
    return plan.rope_queries(plan.linear(in, {query}), heads, rope, earlier->second.cache, std::move(query_norm));
  }
  heads.kv = kv_heads_of(layer, heads);
  const bool is_global = retention.window == 0;
  const Value qkv = plan.linear(in, projections_of(layer, heads, is_global));  // [tokens, (queries + 2 * kv) * size]
  HeadNorms norms{std::move(query_norm), layer.norm("attn_k_norm"), unweighted_norm(model, heads.size)};
  caches[retention.window] = plan.rope_and_store(qkv, heads, rope, plan.kv_cache(heads, retention), std::move(norms));
  return caches[retention.window];
}

// norm(the dense layer) + norm(the experts)
Value with_experts(PlanBuilder& plan, const Layer& layer, Value x, Value dense) {
  Reader& model = layer.model();
  Norm router_norm{layer.values("ffn_gate_inp.scale"), model.epsilon()};
  for (float& weight : router_norm.weight) weight /= std::sqrt(static_cast<float>(model.width()));
  Routing routing = read_routing(model, true);
  routing.expert_scales = layer.scales("ffn_down_exps");
  const Value routes = choose_experts(plan, layer, plan.norm(x, std::move(router_norm)), std::move(routing));
  auto [gate, up, down] = read_experts(plan, layer);
  if (layer.has("ffn_down_exps")) {
    for (Weight& matrix : down.matrices) matrix.scale = 1;  // the routes' weights have it already
  }
  const Value mixed = plan.experts(plan.norm(x, layer.norm("pre_ffw_norm_2")), routes, std::move(gate), std::move(up),
                                   std::move(down), {.gating = gemma::kGelu});
  return plan.combine(mixed, {.norm = layer.norm("post_ffw_norm_2"),
                              .residual = plan.combine(dense, {.norm = layer.norm("post_ffw_norm_1")})});
}

// [tokens, layers * size]: the token's own embedding for each layer, and a projection of its main one.
Value per_layer_inputs(PlanBuilder& plan, Reader& model, Value x, int size) {
  const Weights top = model.top();
  Norm norm = top.norm("per_layer_proj_norm");
  norm.epsilon *= static_cast<float>(model.width());  // as if its input were divided by sqrt(width)
  const Value looked_up = plan.embed(top.matrix("per_layer_token_embd"), std::sqrt(static_cast<float>(size)));
  const Value projected = plan.linear({x}, {{top.matrix("per_layer_model_proj")}});
  return plan.combine(projected,
                      {.norm = std::move(norm), .residual = looked_up, .scale = 1 / std::numbers::sqrt2_v<float>});
}

std::vector<Retention> windows_of(Reader& model) {
  std::vector<Retention> windows = periodic_sliding_windows(model, gemma::kGlobalPeriod);
  if (model.is_folder()) windows.back() = {};  // transformers insists
  return windows;
}

// The rest of a layer after its attention. `inputs` is [rows, layers * input_size], for a model that has them.
Value add_feed_forward(PlanBuilder& plan, const Layer& layer, Value x, Value inputs = {}, int input_size = 0) {
  Value update = gemma::feed_forward(plan, layer, x);
  if (has_experts(layer)) update = with_experts(plan, layer, x, update);
  Norm norm = layer.norm("post_ffw_norm");
  if (input_size > 0) {
    x = plan.combine(update, {.norm = std::exchange(norm, layer.norm("post_norm")), .residual = x});
    const Value gate = plan.linear({x}, {{layer.matrix("inp_gate")}});  // [rows, input_size]
    const Value own = plan.combine(
        inputs, {.first_column = layer.index * input_size, .gate = gate, .gating = gemma::kGelu}, input_size);
    update = plan.linear({own}, {{layer.matrix("proj")}});  // [rows, width]
  }
  const float scale = layer.has("layer_output_scale") ? layer.vector("layer_output_scale").front() : 1;
  return plan.combine(update, {.norm = std::move(norm), .residual = x, .scale = scale});
}

// Ends the text pass, whose last rows are `x`, and adds the assistant's. Each of its steps takes a token and the state
// before it, and gives the next of both.
Value with_assistant(PlanBuilder& plan, Reader& model, Value x, Caches& caches) {
  Reader& head = *model.head();
  const std::string path = head.checkpoint().path().string();
  require(head.architecture() == kAssistant, "{} is not a Gemma 4 assistant", path);
  const Weight widen = head.top().matrix("nextn.post_projection");
  require(widen.rows == model.width() && head.top().matrix("token_embd").rows == model.top().matrix("token_embd").rows,
          "the drafting head {} was made for another model: one of width {}, and with {} tokens", path, widen.rows,
          head.top().matrix("token_embd").rows);
  head.set("nextn_predict_layers", int64_t{0});  // a GGUF file counts every layer there

  const int port = plan.port(model.width());
  plan.emit(plan.combine(x, {.norm = model.top().norm("output_norm")}), port);
  plan.begin_draft_pass(gemma::head(plan, model, x));

  const Value embedded = gemma::embed(plan, model);
  x = plan.linear_of_joined({embedded}, {plan.feed(port)}, head.top().matrix("nextn.pre_projection"));
  const std::vector<Retention> windows = windows_of(head);
  for (int index = 0; index < head.layer_count(); ++index) {
    const Layer layer = head.layer(index);
    const Queries queries = queries_of(plan, layer, x, windows[index], /*shares=*/true, caches);
    x = add_feed_forward(plan, layer, gemma::add_attention(plan, layer, x, plan.attention(queries, {.scale = 1})));
  }
  x = plan.select_rows(x);  // [outputs, the head's width]
  plan.emit(plan.linear(plan.norm(x, head.top().norm("output_norm")), {{widen}}), port);
  return output_head(plan, head, x);
}

Value forward(PlanBuilder& plan, Reader& model) {
  require_causal(model);
  for (const char* key : {"head_count_kv", "key_length", "value_length", "key_length_swa", "value_length_swa"})
    model.ignore(fmt::format("attention.{}", key));
  const std::vector<Retention> windows = windows_of(model);
  const int64_t first_sharing = int64_t{model.layer_count()} - model.get<int>("attention.shared_kv_layers", 0);
  const int input_size = model.get<int>("embedding_length_per_layer_input", 0) == 0
                             ? 0
                             : model.count("embedding_length_per_layer_input", kMaxHeadSize);

  // Once nothing more is cached, only the outputs go on, unless an image's rows must still see each other.
  const Visibility in_windows = image_visibility(model);
  const int64_t layers_with_all_rows =
      in_windows == Visibility::Causal ? std::min<int64_t>(first_sharing, model.layer_count()) : model.layer_count();

  Value x = gemma::embed(plan, model);  // [tokens, width]
  Value inputs = input_size > 0 ? per_layer_inputs(plan, model, x, input_size) : Value{};
  Caches caches;
  for (const Layer& layer : model.layers(plan)) {
    const Queries queries = queries_of(plan, layer, x, windows[layer.index], layer.index >= first_sharing, caches);
    const Visibility visibility = windows[layer.index].window > 0 ? in_windows : Visibility::Causal;
    x = gemma::add_attention(plan, layer, x, plan.attention(queries, {.scale = 1, .visibility = visibility}));
    if (layer.index + 1 >= layers_with_all_rows) {
      x = plan.select_rows(x);  // [outputs, width] from here on
      if (input_size > 0) inputs = plan.select_rows(inputs);
    }
    x = add_feed_forward(plan, layer, x, inputs, input_size);
  }
  if (model.head() != nullptr) return with_assistant(plan, model, x, caches);
  return gemma::head(plan, model, x);  // [outputs, vocabulary]
}

}  // namespace

Family gemma4() {
  return {
      .architectures = {{"gemma4", {"gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text"}},
                        {kAssistant, {"gemma4_assistant", "gemma4_unified_assistant"}, /*is_head=*/true}},
      .forward = forward,
      .may_have_experts = true,
      .runs_drafting_head = true,
      .folder = {.weights = {{"model.embed_tokens_per_layer", "per_layer_token_embd"},
                             {"model.per_layer_model_projection", "per_layer_model_proj"},
                             {"model.per_layer_projection_norm", "per_layer_proj_norm"},
                             {"pre_projection", "nextn.pre_projection"},
                             {"post_projection", "nextn.post_projection"}},
                 .layer_weights = gemma::layer_weights({
                     {"post_feedforward_layernorm_1", "post_ffw_norm_1"},
                     {"post_feedforward_layernorm_2", "post_ffw_norm_2"},
                     {"pre_feedforward_layernorm_2", "pre_ffw_norm_2"},
                     {"per_layer_input_gate", "inp_gate"},
                     {"per_layer_projection", "proj"},
                     {"post_per_layer_input_norm", "post_norm"},
                     {"layer_scalar", "layer_output_scale.weight"},
                     {"router.proj", "ffn_gate_inp"},
                     {"router.scale", "ffn_gate_inp.scale"},
                     {"router.per_expert_scale", "ffn_down_exps.scale"},
                     {"experts.gate_up_proj", "ffn_gate_up_exps.weight"},
                     {"experts.down_proj", "ffn_down_exps.weight"},
                     {"experts.#.gate_proj", "ffn_gate.#"},
                     {"experts.#.up_proj", "ffn_up.#"},
                     {"experts.#.down_proj", "ffn_down.#"},
                 }),
                 .unread = {"embed_vision.", "vision_embedder.", "audio_tower.", "embed_audio."},
                 .settings = {{"top_k_experts", "expert_used_count"},
                              {"hidden_size_per_layer_input", "embedding_length_per_layer_input"},
                              {"num_kv_shared_layers", "attention.shared_kv_layers"}}},
  };
}

}  // namespace sluice::models
