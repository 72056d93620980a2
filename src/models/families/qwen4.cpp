// Qwen3.8-Flash-Next and Qwen4: the layers of Qwen3.5 on several residual streams (hyper-connections), with attention
// to chosen blocks, and embeddings of the latest n-grams.

#include <algorithm>

#include "models/blocks.h"
#include "models/drafting_head.h"
#include "models/experts.h"
#include "models/family.h"
#include "models/qwen_blocks.h"
#include "models/rope.h"

namespace sluice::models {
namespace {

constexpr int kMaxStreams = 16;
constexpr int kMaxBlock = 64;
constexpr int kMaxChosenTokens = 1 << 16;

// What the layers have in common.
struct Shared {
  int streams = 0;
  Heads heads;
  Rope rope;
  Routing routing;
  Activation delta_gate = Activation::Sigmoid;
};

Value norm_streams(PlanBuilder& plan, const Weights& weights, std::string_view name, Value x, int streams) {
  Norm norm = weights.norm(name);
  weights.model().expect("hyper_connection.count", std::ssize(norm.weight) / weights.model().width(), name);
  norm.groups = streams;
  return plan.norm(x, std::move(norm)).value;
}

// What a block reads, and how much of its result each stream takes.
struct Connection {
  Value in;                    // [tokens, width]
  std::optional<Value> gates;  // [tokens, streams]
};

enum class Writes { No, Yes };

Connection connect(PlanBuilder& plan, const Weights& weights, const std::string& name, Value x, int streams,
                   Writes writes) {
  const Weight up = weights.matrix(name + "_up");
  weights.model().expect("hyper_connection.low_rank", up.columns, up.name);
  const auto divided = [streams](Projection projection) {
    projection.weight.scale /= static_cast<float>(streams);
    return projection;
  };
  const bool is_merged = weights.has(name + "_down_inject");
  const Projection down = divided({weights.matrix(name + (is_merged ? "_down_inject" : "_down"))});
  require(!is_merged || down.weight.rows == up.columns + streams,
          "weight {} has {} rows, and not a rank of {} and {} streams", down.weight.name, down.weight.rows, up.columns,
          streams);

  const Value normed = norm_streams(plan, weights, name + "_norm", x, streams);  // [tokens, streams * width]
  Connection connection;
  if (writes == Writes::Yes) {
    connection.gates = plan.linear(
        {normed}, {is_merged ? rows_of(down, up.columns, streams) : divided({weights.matrix(name + "_inject")})});
  }
  const Value low =
      plan.linear({normed}, {is_merged ? rows_of(down, 0, up.columns) : down}, {.activation = Activation::Silu});
  connection.in = plan.mix_streams(normed, plan.linear({low}, {{up}}), streams);
  return connection;
}

Value add_to_streams(PlanBuilder& plan, Value x, const Connection& connection, Value result, int streams) {
  return plan.spread_streams(result, streams, {.gates = connection.gates, .gain = 2, .residual = x});
}

// Of several tokens that end a text, transformers takes the first.
int ngram_boundary(Reader& model) {
  if (!model.is_folder()) return model.get<int>("ple.eos_token_id");
  const Settings& settings = model.settings();
  const char* key =
      settings.contains("config.text_config.eos_token_id") ? "config.text_config.eos_token_id" : "config.eos_token_id";
  const auto found = settings.entries().find(key);
  const auto* list = found != settings.entries().end() ? std::get_if<std::vector<int64_t>>(&found->second) : nullptr;
  return list != nullptr && !list->empty() ? settings.get<std::vector<int>>(key).front() : settings.get<int>(key);
}

// A GGUF file has one hash and one table, and a folder has them for each layer that reads n-grams.
NgramHash read_hash(const Layer& layer) {
  Reader& model = layer.model();
  const std::string prefix = model.is_folder() ? fmt::format("blk.{}.ple.", layer.index) : "ple.";
  const auto numbers = [&](const char* key) { return model.get<std::vector<int64_t>>(prefix + key); };
  const std::vector<int64_t> multipliers = numbers("layer_multipliers");
  const std::vector<int64_t> offsets = numbers("head_offsets");
  const std::vector<int64_t> sizes = numbers("head_vocab_sizes");
  if (sizes.size() != offsets.size())
    model.refuse(prefix + "head_vocab_sizes", "it must be as long as the heads' offsets");
  NgramHash hash{.multipliers = {multipliers.begin(), multipliers.end()}, .boundary = ngram_boundary(model)};
  for (size_t head = 0; head < sizes.size(); ++head) hash.heads.push_back({offsets[head], sizes[head]});
  model.expect("ple.ngram_size", hash.order(), "the multipliers");
  model.expect("ple.heads_per_ngram", std::ssize(sizes) / std::max(1, hash.order() - 1), "the heads' offsets");
  return hash;
}

std::vector<Weight> read_table(const Layer& layer) {
  constexpr std::string_view kName = "per_layer_token_embd";
  Reader& model = layer.model();
  std::vector<Weight> table;
  for (int shard = 0; layer.has(fmt::format("{}.{}", kName, shard)); ++shard)
    table.push_back(layer.matrix(fmt::format("{}.{}", kName, shard)));
  if (table.empty()) {
    require(model.is_folder() || model.top().has(kName),
            "the model lacks its table of n-grams, {}; sluice needs a file that was converted without --no-ple", kName);
    table.push_back(model.is_folder() ? layer.matrix(kName) : model.top().matrix(kName));
  } else if (const std::vector<float> scales = layer.scales(kName); !scales.empty()) {
    require(scales.size() == 1, "the table {} has {} scales, and not one", table.front().name, scales.size());
    for (Weight& shard : table) shard.scale = scales.front();
  }
  model.expect("embedding_length_per_layer_input", table.front().columns, table.front().name);
  return table;
}

// The taps are `dilation` positions apart.
std::vector<std::vector<float>> dilated(const std::vector<std::vector<float>>& taps, size_t dilation) {
  std::vector spaced((taps.size() - 1) * dilation + 1, std::vector<float>(taps.front().size()));
  for (size_t tap = 0; tap < taps.size(); ++tap) spaced[tap * dilation] = taps[tap];
  return spaced;
}

// Each stream takes the n-grams' value as far as it matches their key.
Value add_ngrams(PlanBuilder& plan, const Layer& layer, Value x, int streams) {
  const NgramHash hash = read_hash(layer);
  const Value rows = plan.ngram_embed(hash, read_table(layer));              // [tokens, heads * columns]
  const Value key = plan.linear({rows}, {layer.projection("ple_key")});      // [tokens, streams * width]
  const Value value = plan.linear({rows}, {layer.projection("ple_value")});  // [tokens, width]
  const Value normed_key = norm_streams(plan, layer, "ple_norm_key", key, streams);
  const Value match = plan.match_streams(normed_key, norm_streams(plan, layer, "ple_norm_query", x, streams), streams);
  const Value taken = plan.spread_streams(value, streams, {.gates = match});  // [tokens, streams * width]
  const Value convolved =
      plan.short_convolution(norm_streams(plan, layer, "ple_norm_conv", taken, streams),
                             dilated(read_taps(layer, "ple_conv1d", "ple.conv_kernel"), hash.order()));
  return plan.combine(convolved, {.residual = plan.combine(taken, {.residual = x})});
}

struct SparseCache {
  KvViews views;
  Indexer indexer;
  int chosen_blocks = 0;
};

SparseCache sparse_cache(PlanBuilder& plan, Reader& model, const Heads& heads) {
  const int block = model.count("attention.compress_ratios", kMaxBlock);
  const int tokens = model.count("attention.indexer.top_k", kMaxChosenTokens);
  if (tokens % block != 0) model.refuse("attention.indexer.top_k", fmt::format("it must be whole blocks of {}", block));
  return {plan.kv_cache(heads),
          plan.indexer(model.count("attention.indexer.head_count", kMaxHeads),
                       model.count("attention.indexer.key_length", kMaxHeadSize), block),
          tokens / block};
}

// The queries, and then the key.
std::vector<Projection> read_indexer(const Layer& layer) {
  if (layer.has("indexer.qk_proj")) return {layer.projection("indexer.qk_proj")};
  return {layer.projection("indexer.q_proj"), layer.projection("indexer.k_proj")};
}

Value store_block_keys(PlanBuilder& plan, const Layer& layer, Value indexed, const Shared& shared,
                       const SparseCache& cache) {
  return plan.store_block_keys(indexed, cache.indexer, layer.norm("indexer.q_norm"), layer.norm("indexer.k_norm"),
                               shared.rope);
}

Value sparse_attention(PlanBuilder& plan, const Layer& layer, Value in, const Shared& shared,
                       const SparseCache& cache) {
  AttentionWeights weights = read_gated_attention(layer, shared.heads);
  const Value qkv = plan.linear({in}, std::move(weights.qkv));     // [tokens, (queries + 2 * kv) * size]
  const Value gate = plan.linear({in}, std::move(weights.gates));  // [tokens, queries * size]
  const Value indexed = plan.linear({in}, read_indexer(layer));    // [tokens, (indexer's heads + 1) * its size]
  const Queries queries = plan.rope_and_store(qkv, shared.heads, shared.rope, cache.views, head_norms(layer));
  const ChosenBlocks blocks =
      plan.select_blocks(store_block_keys(plan, layer, indexed, shared, cache), cache.indexer, cache.chosen_blocks);
  return plan.combine(plan.attention(queries, {.blocks = blocks}), {.gate = gate, .gating = {Activation::Sigmoid}});
}

// A layer of either kind. Only attention has a cache to be given.
Value block(PlanBuilder& plan, const Layer& layer, Value x, const Shared& shared,
            const std::optional<SparseCache>& cache) {
  const Connection first = connect(plan, layer, "hc_attn", x, shared.streams, Writes::Yes);
  const Value mixed = cache ? sparse_attention(plan, layer, first.in, shared, *cache)
                            : delta_net(plan, layer, {first.in}, shared.delta_gate);
  const Value attended =
      plan.linear({mixed}, {layer.projection(cache ? "attn_output" : "ssm_out")});  // [tokens, width]
  x = add_to_streams(plan, x, first, attended, shared.streams);
  const Connection second = connect(plan, layer, "hc_ffn", x, shared.streams, Writes::Yes);
  const Value fed = mixed_feed_forward(plan, layer, {second.in}, shared.routing, std::nullopt);  // [tokens, width]
  return add_to_streams(plan, x, second, fed, shared.streams);
}

// [outputs, vocabulary]. The last mix of the streams stands in for a norm.
Value logits_of(PlanBuilder& plan, Reader& model, const Weights& mixer, const std::string& name, Value x, int streams) {
  return plan.linear({connect(plan, mixer, name, x, streams, Writes::No).in}, {output_projection(model)});
}

// The streams that a drafting head starts from: the token's projected embedding, plus each projected stream `before`.
Value head_input(PlanBuilder& plan, Reader& model, const Layer& head, Value before, int streams) {
  const int width = model.width();
  const auto half = [&](const char* name, int first) {
    if (head.has(name)) return head.matrix(name);
    const Weight both = head.matrix("nextn.eh_proj");
    require(both.columns == int64_t{2} * width, "weight {} has {} columns, and not twice {}", both.name, both.columns,
            width);
    return plan.columns_of(both, first, width);
  };
  const Input token = plan.norm(plan.embed(model.top().matrix("token_embd")), head.norm("nextn.enorm"));
  const Value embedded = plan.linear(token, {{half("nextn.e_proj", 0)}});  // [tokens, width]
  const Value states = plan.head_linear(norm_streams(plan, head, "nextn.hnorm", before, streams),
                                        std::vector(streams, half("nextn.h_proj", width)));
  return plan.spread_streams(embedded, streams, {.residual = states});  // [tokens, streams * width]
}

// As in qwen35.cpp, but the state that passes to the head is all of the streams, before their last mix.
Value with_prediction_head(PlanBuilder& plan, Reader& model, const Layer& head, Value x, const Shared& shared) {
  const int streams = shared.streams;
  const SparseCache cache = sparse_cache(plan, model, shared.heads);
  const int port = plan.port(plan.width(x));

  const Value start = head_input(plan, model, head, plan.previous_row(x), streams);
  const Value in = connect(plan, head, "hc_attn", start, streams, Writes::No).in;
  const Value qkv = plan.linear({in}, read_gated_attention(head, shared.heads).qkv);
  const Value indexed = plan.linear({in}, read_indexer(head));
  plan.rope_and_store(qkv, shared.heads, shared.rope, cache.views, head_norms(head));
  store_block_keys(plan, head, indexed, shared, cache);
  const Value state = plan.select_rows(x);  // [outputs, streams * width]
  plan.emit(state, port);
  plan.begin_draft_pass(logits_of(plan, model, model.top(), "output_hc", state, streams));

  const Value drafted =
      plan.select_rows(block(plan, head, head_input(plan, model, head, plan.feed(port), streams), shared, cache));
  plan.emit(drafted, port);
  const Value logits = logits_of(plan, model, head, "nextn.hc_head", drafted, streams);
  plan.allow_shortlists(logits);
  return logits;
}

// GGUF has no key for it, and the published model's is the sigmoid.
Activation read_delta_gate(const Reader& model) {
  const auto type = model.config<std::string>("output_gate_type", model.is_folder() ? "silu" : "sigmoid");
  require(type == "sigmoid" || type == "silu", "the model's output_gate_type must be sigmoid or silu");
  return type == "sigmoid" ? Activation::Sigmoid : Activation::Silu;
}

Value forward(PlanBuilder& plan, Reader& model) {
  // A layer's weights give its kind, and text has the same position on each of RoPE's axes.
  for (const char* key : {"full_attention_interval", "attention.recurrent_layers", "attention.sliding_window_pattern",
                          "ple.layers", "ple.image_token_id", "rope.dimension_sections", "rope.scaling.mrope_section",
                          "rope.scaling.mrope_interleaved"}) {
    model.ignore(key);
  }
  const Heads heads = read_heads(model);
  const Shared shared{model.count("hyper_connection.count", kMaxStreams), heads,
                      read_rope(model, heads, Rope::Pairing::HalfSplit, {.may_be_partial = true}),
                      model.get<int>("expert_count", 0) != 0 ? read_routing(model, true) : Routing{},
                      read_delta_gate(model)};
  if (shared.streams == 1) model.refuse("hyper_connection.count", "there must be several streams to mix");

  Value x = plan.spread_streams(embed_tokens(plan, model), shared.streams);  // [tokens, streams * width]
  for (const Layer& layer : model.layers(plan)) {
    if (layer.has("ple_key")) x = add_ngrams(plan, layer, x, shared.streams);
    x = block(plan, layer, x, shared,
              layer.has("ssm_conv1d") ? std::nullopt : std::optional(sparse_cache(plan, model, heads)));
  }
  if (model.head() != nullptr)
    return with_prediction_head(plan, model, prediction_layer(model, *model.head()), x, shared);
  return logits_of(plan, model, model.top(), "output_hc", plan.select_rows(x), shared.streams);
}

FolderLayout folder() {
  FolderLayout layout = qwen35_folder();
  layout.weights = {{"hyper_connection_mixer.hc_norm", "output_hc_norm"},
                    {"hyper_connection_mixer.input_mix_weight_down", "output_hc_down"},
                    {"hyper_connection_mixer.input_mix_weight_up", "output_hc_up"}};
  layout.layer_weights.insert(layout.layer_weights.end(),
                              {{"attn_hyper_connection.hc_norm", "hc_attn_norm"},
                               {"attn_hyper_connection.input_mix_weight_down", "hc_attn_down"},
                               {"attn_hyper_connection.input_mix_weight_up", "hc_attn_up"},
                               {"attn_hyper_connection.block_inject_weight", "hc_attn_inject"},
                               {"mlp_hyper_connection.hc_norm", "hc_ffn_norm"},
                               {"mlp_hyper_connection.input_mix_weight_down", "hc_ffn_down"},
                               {"mlp_hyper_connection.input_mix_weight_up", "hc_ffn_up"},
                               {"mlp_hyper_connection.block_inject_weight", "hc_ffn_inject"},
                               {"self_attn.indexer.index_qk_proj", "indexer.qk_proj"},
                               {"self_attn.indexer.q_layernorm", "indexer.q_norm"},
                               {"self_attn.indexer.k_layernorm", "indexer.k_norm"},
                               {"ple.key_proj", "ple_key"},
                               {"ple.value_proj", "ple_value"},
                               {"ple.norm_key", "ple_norm_key"},
                               {"ple.norm_query", "ple_norm_query"},
                               {"ple.norm_conv", "ple_norm_conv"},
                               {"ple.conv1d", "ple_conv1d"},
                               {"ple.ple_embedding.ngram_embedding", "per_layer_token_embd"},
                               {"ple.ple_embedding.ngram_embedding.shard_#", "per_layer_token_embd.#"},
                               {"ple.ple_embedding.ngram_embedding.weight_scale", "per_layer_token_embd.scale"},
                               {"ple.ple_embedding.layer_multipliers", "ple.layer_multipliers"},
                               {"ple.ple_embedding.ngram_heads_offsets", "ple.head_offsets"},
                               {"ple.ple_embedding.ngram_heads_vocab_sizes", "ple.head_vocab_sizes"},
                               {"mtp.fc_embedding", "nextn.e_proj"},
                               {"mtp.fc_hidden", "nextn.h_proj"},
                               {"mtp.hyper_connection_mixer.hc_norm", "nextn.hc_head_norm"},
                               {"mtp.hyper_connection_mixer.input_mix_weight_down", "nextn.hc_head_down"},
                               {"mtp.hyper_connection_mixer.input_mix_weight_up", "nextn.hc_head_up"}});
  layout.settings.insert(layout.settings.end(), {{"hc_count", "hyper_connection.count"},
                                                 {"indexer_n_heads", "attention.indexer.head_count"},
                                                 {"indexer_head_dim", "attention.indexer.key_length"},
                                                 {"indexer_budget", "attention.indexer.top_k"},
                                                 {"indexer_compress_ratio", "attention.compress_ratios"}});
  layout.defaults = {{"head_dim", 256},
                     {"hc_count", 4},
                     {"indexer_head_dim", 256},
                     {"indexer_budget", 2048},
                     {"indexer_compress_ratio", 4}};
  return layout;
}

}  // namespace

Family qwen4() {
  return {
      .architectures = {{"qwen4exp",
                         {"qwen4_exp", "qwen4_exp_text", "qwen4", "qwen4_text", "qwen4_moe", "qwen4_moe_text"}}},
      .forward = forward,
      .may_have_experts = true,
      .runs_drafting_head = true,
      .folder = folder(),
  };
}

}  // namespace sluice::models
