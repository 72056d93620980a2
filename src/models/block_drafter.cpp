// The drafter's layers attend to the past through keys and values that they project from a mix of some of the model's
// layers. Those depend only on a prefix, so the text pass stores them. A block then passes through the layers, with
// its own keys and values past the last known position, where the text pass will overwrite them.

#include "models/block_drafter.h"

#include <algorithm>
#include <cstring>
#include <functional>

#include "models/blocks.h"
#include "models/drafting_head.h"
#include "models/rope.h"

namespace sluice::models {
namespace {

constexpr int kUsualBlockSize = 16;
constexpr int kMaxBlockSize = 1024;
constexpr int kMaxDrafterTaps = 64;
// Without a selector the best would do, but the others serve a request's guide, penalties and noise.
constexpr int kUsualCandidates = 16;

// What the drafter's layers have in common.
struct Shared {
  Heads heads;
  Rope rope;
  Gating gating;
  AttentionOptions attention;
  float value_scale = 1;
};

// In these settings 0 stands for none.
float factor(Reader& drafter, std::string_view key) {
  const float value = drafter.positive_or_none(key);
  return value != 0 ? value : 1;
}

Gating read_gating(Reader& drafter) {
  const auto name = drafter.get<std::string>("hidden_activation", "silu");
  if (name == "gelu" || name == "gelu_pytorch_tanh") return {Activation::Gelu};
  if (name == "swigluoai") return Gating::clamped_silu(1.702F, 7);
  if (name != "silu") drafter.refuse("hidden_activation", "a DFlash drafter has silu, gelu or swigluoai");
  return {};
}

Shared read_shared(Reader& drafter) {
  const bool is_causal = drafter.get<bool>("attention.causal", false);
  drafter.set("attention.causal", true);      // read_heads takes no other
  drafter.ignore("rope.dimension_sections");  // all of a head turns with the first axis
  const Heads heads = read_heads(drafter);
  return {.heads = heads,
          .rope = read_rope(drafter, heads, Rope::Pairing::HalfSplit, {.may_be_partial = true}),
          .gating = read_gating(drafter),
          .attention = {.scale = drafter.positive_or_none("attention.scale"),
                        .visibility = is_causal ? Visibility::Causal : Visibility::Run},
          .value_scale = factor(drafter, "attention.value_scale")};
}

void require_known_kind(Reader& drafter) {
  const std::string path = drafter.checkpoint().path().string();
  require(!drafter.top().has("markov_w1"), "{} is a DSpark drafter; sluice runs DFlash and DFlash2", path);
  for (const auto& [key, entry] : drafter.settings().entries())
    require(key.find("lilicorr.") == std::string::npos, "{} is a LiliCorr drafter; sluice runs DFlash and DFlash2",
            path);
}

// The file has no more of its model than this: the width, the layers that it reads, the tokenizer, and seldom a table.
void require_made_for(Reader& model, Reader& drafter, const std::vector<int>& taps) {
  const std::string path = drafter.checkpoint().path().string();
  require(drafter.width() == model.width() && taps.back() <= model.layer_count(),
          "the drafter {} was made for another model: one of width {} with at least {} layers, and not {} with {}",
          path, drafter.width(), taps.back(), model.width(), model.layer_count());
  const auto tokens_of = [](Reader& reader) {
    return reader.settings().get<std::vector<std::string_view>>("tokenizer.ggml.tokens", {});
  };
  const std::vector<std::string_view> ours = tokens_of(model);
  const std::vector<std::string_view> theirs = tokens_of(drafter);
  // Converters pad a vocabulary differently, and fine-tuning renames its last, special tokens.
  const size_t compared = std::min(ours.size(), theirs.size()) * 9 / 10;
  require(std::ssize(theirs) <= model.top().matrix("token_embd").rows &&
              std::equal(ours.begin(), ours.begin() + static_cast<ptrdiff_t>(compared), theirs.begin()),
          "the drafter {} was made for another model: their vocabularies differ", path);
  require_same_embeddings(model, drafter);
}

// How many of the model's layers come before each state that the drafter reads.
std::vector<int> read_taps(Reader& drafter) {
  auto taps = drafter.get<std::vector<int>>("target_layers");
  if (taps.empty() || taps.front() < 1 || std::ranges::adjacent_find(taps, std::greater_equal{}) != taps.end())
    drafter.refuse("target_layers", "it must list layers in ascending order, from 1 on");
  return taps;
}

// Projects, turns and stores keys and values. A layer without a matrix for its values normalises its keys' instead.
Queries store(PlanBuilder& plan, const Layer& layer, const Input& in, const Shared& shared, KvViews cache,
              bool has_queries) {
  Heads heads = shared.heads;
  HeadNorms norms = head_norms(layer);
  const Projection keys = head_projection(layer, "attn_k", heads.kv, heads.size);
  const Projection values = layer.has("attn_v") ? head_projection(layer, "attn_v", heads.kv, heads.size) : keys;
  if (!layer.has("attn_v")) norms.value = unweighted_norm(layer.model(), heads.size);
  // The op needs a query head for each KV head, so the keys stand in where nothing will attend.
  if (!has_queries) heads.queries = heads.kv;
  const Projection queries = has_queries ? head_projection(layer, "attn_q", heads.queries, heads.size) : keys;
  return plan.rope_and_store(plan.linear(in, {queries, keys, values}), heads, shared.rope, cache, std::move(norms));
}

// Each of the model's states is multiplied where it arises, since the next layer takes over its buffer.
void store_context(PlanBuilder& plan, Reader& drafter, const std::vector<int>& taps, const Shared& shared,
                   const std::vector<KvViews>& caches) {
  const int width = drafter.width();
  const Weight mixer = drafter.top().matrix("fc");
  require(mixer.rows == width && mixer.columns == std::ssize(taps) * width,
          "weight {} is {} x {}, but the drafter reads {} layers of {}", mixer.name, mixer.rows, mixer.columns,
          taps.size(), width);
  std::optional<Value> mixed;  // [tokens, width]
  for (int index = 0; index < std::ssize(taps); ++index) {
    plan.extend_layer(taps[index] - 1, [&](Value state) {
      const Weight columns = plan.columns_of(mixer, int64_t{index} * width, width);
      mixed = plan.linear({state}, {{columns}}, {.residual = mixed});
    });
  }
  plan.insert_before_selection([&] {
    const Input context = plan.norm(*mixed, drafter.top().norm("enc.output_norm"));
    for (int layer = 0; layer < std::ssize(caches); ++layer)
      store(plan, drafter.layer(layer), context, shared, caches[layer], /*has_queries=*/false);
  });
}

// x + norm(body(norm(x))), where the second norm may be absent. DFlash2 convolves before the body and after it, with
// taps that depend on the first norm's row. `body` takes an input, and a residual if it is to add one.
Value add_branch(PlanBuilder& plan, const Layer& layer, Value x, std::string_view name, std::string_view last_norm,
                 const std::function<Value(const Input&, std::optional<Value>)>& body) {
  const Norm first = layer.norm(fmt::format("{}_norm", name));
  const std::optional<Norm> last = layer.has(last_norm) ? std::optional(layer.norm(last_norm)) : std::nullopt;
  const std::string projection = fmt::format("{}_conv_proj", name);
  if (!layer.has(projection)) {
    if (!last) return body(plan.norm(x, first), x);
    return plan.combine(body(plan.norm(x, first), std::nullopt), {.norm = last, .residual = x});
  }

  Reader& drafter = layer.model();
  const int taps = drafter.count("conv_kernel_size", kMaxDrafterTaps);
  const int group = drafter.count("conv_group_size", drafter.width());
  const std::vector<float> bases = layer.values(fmt::format("{}_conv_base", name));  // [2, taps, width]
  const int64_t each = int64_t{taps} * drafter.width();
  require(std::ssize(bases) == 2 * each, "the convolutions of the drafter's layer {} do not have {} taps of {}",
          layer.index, taps, drafter.width());
  const Value normed = plan.combine(x, {.norm = first});                        // [tokens, width]
  const Value offsets = plan.linear({normed}, {layer.projection(projection)});  // [tokens, 2 * taps * width / group]
  const auto convolve = [&](Value in, int side) {
    return plan.block_convolution({.in = in,
                                   .offsets = offsets,
                                   .first_offset = side * taps * (drafter.width() / group),
                                   .group = group,
                                   .taps = {bases.begin() + side * each, bases.begin() + (side + 1) * each}});
  };
  return plan.combine(convolve(body({convolve(normed, 0)}, std::nullopt), 1), {.norm = last, .residual = x});
}

Value block_layer(PlanBuilder& plan, const Layer& layer, Value x, const Shared& shared, KvViews cache) {
  x = add_branch(plan, layer, x, "attn", "post_attention_norm", [&](const Input& in, std::optional<Value> residual) {
    AttentionOptions options = shared.attention;
    if (layer.has("attn_sinks")) options.sinks = layer.vector("attn_sinks");
    const Value mixed = plan.attention(store(plan, layer, in, shared, cache, /*has_queries=*/true), std::move(options));
    Weight output = layer.matrix("attn_output");
    output.scale *= shared.value_scale;
    return plan.linear({mixed}, {{output}}, {.residual = residual});  // [tokens, width]
  });
  x = add_branch(plan, layer, x, "ffn", "post_ffw_norm", [&](const Input& in, std::optional<Value> residual) {
    const Value hidden = plan.gated_linear(in, layer.matrix("ffn_gate"), layer.matrix("ffn_up"), shared.gating);
    return plan.linear({hidden}, {layer.projection("ffn_down")}, {.residual = residual});  // [tokens, width]
  });
  return layer.has("layer_output_scale") ? plan.combine(x, {.scale = layer.vector("layer_output_scale").front()}) : x;
}

// A drafter with a smaller output matrix of its own lists the token of each row.
std::vector<Token> read_tokens(Reader& drafter, const Weight& output, int vocabulary) {
  const Tensor* listed = drafter.take_bytes("d2t", "I64");
  require(output.rows == (listed != nullptr ? listed->rows * listed->columns : vocabulary),
          "the drafter's weight {} has {} rows, which is not one for each of its tokens", output.name, output.rows);
  if (listed == nullptr) return {};
  std::vector<int64_t> ids(output.rows);
  std::memcpy(ids.data(), listed->data, ids.size() * sizeof(int64_t));
  require(std::ranges::all_of(ids, [&](int64_t id) { return id >= 0 && id < vocabulary; }),
          "the drafter's d2t names a token outside the model's {}", vocabulary);
  return {ids.begin(), ids.end()};
}

BlockDrafting describe_blocks(Reader& drafter, const Weight& output, int vocabulary) {
  BlockDrafting blocks{.size = drafter.count("block_size", kMaxBlockSize, kUsualBlockSize),
                       .mask = drafter.settings().get<int>("tokenizer.ggml.mask_token_id"),
                       .candidates = static_cast<int>(std::min<int64_t>(kUsualCandidates, output.rows)),
                       .logit_scale = factor(drafter, "logit_scale"),
                       .softcap = drafter.positive_or_none("final_logit_softcapping"),
                       .tokens = read_tokens(drafter, output, vocabulary)};
  require(blocks.mask >= 0 && blocks.mask < vocabulary, "the drafter's mask token {} is outside the model's {}",
          blocks.mask, vocabulary);
  if (!has_selector(drafter)) return blocks;

  const Weights top = drafter.top();
  blocks.candidates = drafter.count("selector_top_k", Candidates::kMaxCount);
  blocks.selector = {top.matrix("selector_predecessor"), top.matrix("selector_successor")};
  const int64_t rank = top.matrix("selector_hidden").rows;
  drafter.expect("selector_rank", rank, "selector_hidden");
  for (const Weight& table : {blocks.selector->predecessors, blocks.selector->successors}) {
    require(table.rows == vocabulary && table.columns == rank, "weight {} is {} x {}, but the selector needs {} x {}",
            table.name, table.rows, table.columns, vocabulary, rank);
  }
  return blocks;
}

}  // namespace

bool has_selector(Reader& drafter) { return drafter.top().has("selector_hidden"); }

Plan finish_with_block_drafter(PlanBuilder plan, Value logits, Reader& model, Reader& drafter) {
  require_known_kind(drafter);
  const std::vector<int> taps = read_taps(drafter);
  require_made_for(model, drafter, taps);
  for (const char* key : {"feed_forward_length", "vocab_size"}) drafter.ignore(key);
  drafter.expect("target_hidden_size", model.width(), "the model");
  const Shared shared = read_shared(drafter);
  std::vector<KvViews> caches;
  for (const Retention& retention : sliding_windows(drafter)) caches.push_back(plan.kv_cache(shared.heads, retention));
  store_context(plan, drafter, taps, shared, caches);
  plan.begin_draft_pass(logits);

  const Weights top = drafter.top();
  const Weight table = (top.has("token_embd") ? top : model.top()).matrix("token_embd");
  const Weight output = top.has("output") ? top.matrix("output") : output_projection(model).weight;
  const BlockDrafting blocks = describe_blocks(drafter, output, plan.width(logits));
  Value x = plan.embed(table, factor(drafter, "embedding_scale"));  // [tokens, width]
  for (int index = 0; index < std::ssize(caches); ++index)
    x = block_layer(plan, drafter.layer(index), x, shared, caches[index]);
  const Input wanted = plan.norm(plan.select_rows(x), top.norm("output_norm"));  // [outputs, width]
  std::optional<Value> gate;                                                     // [outputs, rank]
  if (blocks.selector) gate = plan.linear(wanted, {{top.matrix("selector_hidden")}});
  const Value rows = plan.candidates(plan.linear(wanted, {{output}}), blocks.candidates, gate);
  drafter.require_all_used();

  Plan done = std::move(plan).finish_with_vectors(rows);
  done.blocks = blocks;
  return done;
}

}  // namespace sluice::models
