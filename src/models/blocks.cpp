#include "models/blocks.h"

#include <algorithm>
#include <cstring>
#include <functional>

#include "models/vision/tower.h"

namespace sluice::models {
namespace {

constexpr std::string_view kPattern = "attention.sliding_window_pattern";
constexpr int kMaxTaps = 64;

// A GGUF file may give the pattern as the distance between its layers of full attention.
bool has_period(const Reader& model) {
  const Settings::Entries& entries = model.settings().entries();
  const auto found = entries.find(fmt::format("{}.{}", model.architecture(), kPattern));
  return found != entries.end() && std::holds_alternative<int64_t>(found->second);
}

std::vector<Retention> windows_where(Reader& model, int default_window,
                                     const std::function<bool(int)>& slides_by_default) {
  constexpr std::string_view kWindow = "attention.sliding_window";
  const int window = model.mentions(kWindow) ? model.get<int>(kWindow, 0) : default_window;
  if (window < 0) model.refuse(kWindow, "it must not be negative");

  std::vector<Retention> retentions(model.layer_count());
  const auto pattern = has_period(model) ? std::nullopt : model.layer_flags(kPattern);
  for (int layer = 0; layer < std::ssize(retentions); ++layer) {
    const bool slides = pattern ? (*pattern)[layer] == 1 : slides_by_default(layer);
    if (slides && window > 0) retentions[layer] = {Retention::Rule::Window, std::min(window, kMaxContext)};
  }
  return retentions;
}

}  // namespace

Projection head_projection(const Layer& layer, std::string_view name, int heads, int size) {
  Projection projection = layer.projection(name);
  require(projection.weight.rows == int64_t{heads} * size, "weight {} has {} rows, which is not {} heads of size {}",
          projection.weight.name, projection.weight.rows, heads, size);
  return projection;
}

Heads read_heads(Reader& model) {
  const int queries = model.count("attention.head_count", kMaxHeads);
  const int kv = model.count("attention.head_count_kv", queries, queries);
  const int size = model.count("attention.key_length", kMaxHeadSize, model.width() / queries);
  model.expect("attention.value_length", size, "the keys' length");
  require_causal(model);
  return {queries, kv, size};
}

void require_causal(Reader& model) {
  if (!model.get<bool>("attention.causal", true)) model.refuse("attention.causal", "sluice runs causal models");
}

std::vector<Retention> sliding_windows(Reader& model, int default_window, int first_layer) {
  if (has_period(model)) return periodic_sliding_windows(model, 1);
  return windows_where(model, default_window, [&](int layer) { return layer >= first_layer; });
}

std::vector<Retention> periodic_sliding_windows(Reader& model, int period) {
  period = has_period(model) ? model.get<int>(kPattern) : model.config("sliding_window_pattern", period);
  require(period > 0, "the model's sliding_window_pattern is {}; it must be above 0", period);
  return windows_where(model, 0, [&](int layer) { return (layer + 1) % period != 0; });
}

std::vector<Retention> switched_sliding_windows(Reader& model) {
  if (!model.is_folder()) return sliding_windows(model);
  constexpr int kUsualFullLayers = 28;
  std::vector<Retention> retentions =
      sliding_windows(model, kUsualWindow, model.config("max_window_layers", kUsualFullLayers));
  if (!model.config("use_sliding_window", false)) std::ranges::fill(retentions, Retention{});
  return retentions;
}

Value embed_tokens(PlanBuilder& plan, Reader& model, float scale) {
  Weight table = model.top().matrix("token_embd");
  model.expect("embedding_length", table.columns, table.name);
  // A GGUF file's vocab_size may leave out padding, so its list of tokens is what must fit.
  if (model.is_folder()) model.expect("vocab_size", table.rows, table.name);
  model.ignore("vocab_size");
  const auto tokens = model.settings().get<std::vector<std::string_view>>("tokenizer.ggml.tokens", {});
  // Ollama lists the tokens that stand for images too, which have no rows.
  require(std::ssize(tokens) <= table.rows || is_from_ollama(model.checkpoint()),
          "the vocabulary has {} tokens, but weight {} has {} rows", tokens.size(), table.name, table.rows);
  const Value x = plan.embed(std::move(table), scale);
  return model.tower() != nullptr ? plan.splice(x) : x;
}

Visibility image_visibility(const Reader& model) {
  return model.tower() != nullptr && model.tower()->traits().bidirectional ? Visibility::Image : Visibility::Causal;
}

std::vector<Projection> qkv_projections(const Layer& layer, const Heads& heads) {
  if (layer.has("attn_qkv")) {
    const Projection fused = head_projection(layer, "attn_qkv", heads.queries + 2 * heads.kv, heads.size);
    const int64_t queries = int64_t{heads.queries} * heads.size;
    const int64_t keys = int64_t{heads.kv} * heads.size;
    return {rows_of(fused, 0, queries), rows_of(fused, queries, keys), rows_of(fused, queries + keys, keys)};
  }
  return {head_projection(layer, "attn_q", heads.queries, heads.size),
          head_projection(layer, "attn_k", heads.kv, heads.size),
          head_projection(layer, "attn_v", heads.kv, heads.size)};
}

Projection rows_of(const Projection& whole, int64_t first, int64_t count) {
  const auto& [weight, bias] = whole;
  require(first >= 0 && count > 0 && first + count <= weight.rows, "weight {} has {} rows, but its layer needs {}",
          weight.name, weight.rows, first + count);
  require(bias.empty() || std::ssize(bias) == weight.rows, "weight {} has {} rows, but its bias has {}", weight.name,
          weight.rows, bias.size());
  Projection part{weight};
  part.weight.rows = count;
  part.weight.data = weight.row(first);
  if (!bias.empty()) part.bias.assign(bias.begin() + first, bias.begin() + first + count);
  return part;
}

std::vector<Weight> split_rows(const Weight& weight, int parts) {
  require(weight.rows % parts == 0, "weight {} has {} rows, which is not {} equal parts", weight.name, weight.rows,
          parts);
  std::vector<Weight> split(parts, weight);
  for (int part = 0; part < parts; ++part) {
    split[part].rows = weight.rows / parts;
    split[part].data = weight.row(part * split[part].rows);
  }
  return split;
}

Weight transposed(PlanBuilder& plan, const Weight& weight, int first, int step) {
  const bool quantized = traits(weight.format).block_weights > 1;
  const Weight result{.name = weight.name,
                      .format = quantized ? Format::F32 : weight.format,
                      .rows = weight.columns / step,
                      .columns = weight.rows,
                      .scale = weight.scale};
  const int64_t size = stored_bytes(result.format, 1);
  std::vector<std::byte> bytes(result.bytes());
  std::vector<float> decoded(weight.columns);
  for (int64_t row = 0; row < weight.rows; ++row) {
    if (quantized) decode(weight.format, weight.row(row), decoded);
    const std::byte* from = quantized ? reinterpret_cast<const std::byte*>(decoded.data()) : weight.row(row);
    for (int64_t i = 0; i < result.rows; ++i)
      std::memcpy(&bytes[(i * result.columns + row) * size], from + (first + i * step) * size, size);
  }
  return plan.own(result, std::move(bytes));
}

void require_silu(Reader& model) {
  const auto activation = model.get<std::string>("feed_forward_activation", "silu");
  if (activation != "silu" && activation != "swish") model.refuse("feed_forward_activation", "sluice implements silu");
}

Value self_attention(PlanBuilder& plan, const Layer& layer, Value x, AttentionLayer attention) {
  auto& [heads, rope, retention, norms, scale] = attention;
  const Input in = plan.norm(x, layer.norm("attn_norm"));
  const Value qkv = plan.linear(in, qkv_projections(layer, heads));  // [tokens, (queries + 2 * kv) * size]
  const KvViews cache = plan.kv_cache(heads, retention);
  const Queries queries = plan.rope_and_store(qkv, heads, std::move(rope), cache, std::move(norms));
  const Value mixed = plan.attention(queries, {.scale = scale});                    // [tokens, queries * size]
  return plan.linear({mixed}, {layer.projection("attn_output")}, {.residual = x});  // [tokens, width]
}

HeadNorms head_norms(const Layer& layer) {
  return {.query = layer.norm("attn_q_norm"), .key = layer.norm("attn_k_norm")};
}

Norm unweighted_norm(Reader& model, int size) { return {std::vector<float>(size, 1), model.epsilon()}; }

Rope::Pairing reordered_pairing(const Reader& model) {
  return model.is_folder() ? Rope::Pairing::HalfSplit : Rope::Pairing::Adjacent;
}

std::vector<std::vector<float>> read_taps(const Layer& layer, std::string_view name, std::string_view count_key) {
  const Weight stored = layer.matrix(name);  // [channels, taps]
  require(stored.columns <= kMaxTaps, "weight {} has {} taps; the limit is {}", stored.name, stored.columns, kMaxTaps);
  layer.model().expect(count_key, stored.columns, stored.name);
  const std::vector<float> values = layer.values(fmt::format("{}.weight", name));
  std::vector<std::vector<float>> taps(stored.columns);
  for (size_t i = 0; i < values.size(); ++i) taps[i % taps.size()].push_back(stored.scale * values[i]);
  return taps;
}

Value gated_feed_forward(PlanBuilder& plan, const Layer& layer, Value x, std::string_view norm) {
  return gated_feed_forward(plan, layer, plan.norm(x, layer.norm(norm)), x);
}

Value gated_feed_forward(PlanBuilder& plan, const Layer& layer, const Input& in, std::optional<Value> residual) {
  Reader& model = layer.model();
  require_silu(model);
  const Weight gate = layer.matrix("ffn_gate");
  model.expect("feed_forward_length", gate.rows, gate.name);
  const Value hidden = plan.gated_linear(in, gate, layer.matrix("ffn_up"));  // [tokens, feed_forward_length]
  return plan.linear({hidden}, {layer.projection("ffn_down")}, {.residual = residual});  // [tokens, width]
}

Value output_head(PlanBuilder& plan, Reader& model, Value x) {
  return output_head(plan, model, x, model.top().norm("output_norm"));
}

Projection output_projection(Reader& model) {
  const Weights top = model.top();
  const bool tied = !top.has("output") && model.config("tie_word_embeddings", true);
  const Weight table = top.matrix("token_embd");
  Projection head = tied ? Projection{table} : top.projection("output");
  require(head.weight.rows == table.rows, "weight {} has {} rows, but {} has {}", head.weight.name, head.weight.rows,
          table.name, table.rows);
  return head;
}

Value output_head(PlanBuilder& plan, Reader& model, Value x, Norm norm) {
  const Value wanted = plan.select_rows(x);                                            // [outputs, width]
  return plan.linear(plan.norm(wanted, std::move(norm)), {output_projection(model)});  // [outputs, vocabulary]
}

}  // namespace sluice::models
