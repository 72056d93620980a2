// Gemma 4: an image is scaled to fill a budget of tokens, and keeps its shape. The encoder has Gemma's own layers with
// two-axis RoPE, and a token is the mean of a square of patches. A "unified" model has no layers at all: it projects
// each token's pixels, and leaves the rest to the text model.

#include <algorithm>
#include <cmath>

#include "models/vision/blocks.h"
#include "models/vision/kinds.h"

namespace sluice::models::vision {
namespace {

constexpr int kUsualTokens = 280;
constexpr int kMostTokens = 1 << 14;

// What the two kinds share: the processor.
class Gemma4Processor : public Tower {
 public:
  Tiling cut(const Image& image) const final {
    const int unit = traits_.token_size();
    const int budget = traits_.most_tokens;
    const double factor =
        std::sqrt(static_cast<double>(budget) * unit * unit / (static_cast<double>(image.width) * image.height));
    auto columns = static_cast<int>(factor * image.width / unit);
    auto rows = static_cast<int>(factor * image.height / unit);
    if (rows == 0 || columns == 0) {
      columns = std::clamp(image.width / image.height, 1, budget);
      rows = std::clamp(image.height / image.width, 1, budget);
    }
    Tiling tiling{fmt::format("<|image>{}<image|>", repeated(traits_.row_token, rows * columns))};
    tiling.tiles.push_back(resize(image, columns * unit, rows * unit, filter_));
    return tiling;
  }

 protected:
  Gemma4Processor(const Source& source, const FolderNames& names)
      : reader_(source.checkpoint, names),
        epsilon_(reader_.positive({"attention.layer_norm_epsilon", "rms_norm_eps"}, 1e-6F)),
        filter_(reader_.filter(Filter::Bicubic)) {
    const int own = std::clamp(reader_.processor().get("max_soft_tokens", kUsualTokens), 1, kMostTokens);
    traits_ = {.architectures = {"gemma4"},
               .placeholder = "<|image|>",
               .row_token = "<pad>",  // whose embeddings for each layer an image's rows take
               .most_tokens = source.tokens.most > 0 ? source.tokens.most : std::max(own, source.tokens.least),
               .channels_last = reader_.is_folder()};
    reader_.read_normalization(traits_, false);
  }

  // A folder says whether an image's tokens see each other. A GGUF file does not.
  static bool is_bidirectional(const Checkpoint& text_model, bool by_default) {
    constexpr std::string_view kKey = "config.use_bidirectional_attention";
    const Settings::Entries& entries = text_model.settings().entries();
    const auto found = entries.find(kKey);
    return found == entries.end() ? by_default : found->second == Settings::Entry{std::string("vision")};
  }

  // Each axis has a table: `step` rows lie between two of one table's, and `apart` between the two tables.
  Value add_positions(PlanBuilder& plan, Value x, const Weight& tables, int64_t step, int64_t apart) const {
    const int64_t needed = int64_t{traits_.most_tokens} * traits_.merge;
    require(needed <= tables.rows / 2, "the image encoder has positions for {} tokens; lower --image-max-tokens",
            tables.rows / 2 / traits_.merge);
    for (const Embed::Index index : {Embed::Index::Column, Embed::Index::Row}) {
      std::vector<int64_t> rows(needed);
      for (int64_t row = 0; row < needed; ++row) rows[row] = row * step + (index == Embed::Index::Row ? apart : 0);
      x = plan.add_embedding(x, gathered(plan, tables, rows), index);
    }
    return x;
  }

  void deliver(PlanBuilder& plan, TowerReader& tower, Value x) const {
    const Input in = plan.norm(x, {std::vector<float>(plan.width(x), 1), epsilon_});
    plan.deliver(plan.linear(in, {{tower.matrix("mm.input_projection")}}));  // [tokens, the text's width]
    tower.require_all_used();
  }

  TowerReader reader_;
  float epsilon_;

 private:
  Token locate(Cell /*cell*/, Cell /*size*/, std::span<float> /*extra*/) const final { return 0; }

  Filter filter_;
};

FolderNames encoder_names() {
  return {.modules = {"vision_tower.", "embed_vision."},
          .weights = {{"patch_embedder.input_proj", "v.patch_embd"},
                      {"patch_embedder.position_embedding_table", "v.position_embd.weight"},
                      {"encoder.layers.#.input_layernorm", "v.blk.#.ln1"},
                      {"encoder.layers.#.self_attn.q_norm", "v.blk.#.attn_q_norm"},
                      {"encoder.layers.#.self_attn.k_norm", "v.blk.#.attn_k_norm"},
                      {"encoder.layers.#.post_attention_layernorm", "v.blk.#.attn_post_norm"},
                      {"encoder.layers.#.pre_feedforward_layernorm", "v.blk.#.ln2"},
                      {"encoder.layers.#.post_feedforward_layernorm", "v.blk.#.ffn_post_norm"},
                      // Each product has its weight under one name, and its bounds under another.
                      {"encoder.layers.#.self_attn.q_proj.linear", "v.blk.#.attn_q"},
                      {"encoder.layers.#.self_attn.q_proj", "v.blk.#.attn_q"},
                      {"encoder.layers.#.self_attn.k_proj.linear", "v.blk.#.attn_k"},
                      {"encoder.layers.#.self_attn.k_proj", "v.blk.#.attn_k"},
                      {"encoder.layers.#.self_attn.v_proj.linear", "v.blk.#.attn_v"},
                      {"encoder.layers.#.self_attn.v_proj", "v.blk.#.attn_v"},
                      {"encoder.layers.#.self_attn.o_proj.linear", "v.blk.#.attn_out"},
                      {"encoder.layers.#.self_attn.o_proj", "v.blk.#.attn_out"},
                      {"encoder.layers.#.mlp.gate_proj.linear", "v.blk.#.ffn_gate"},
                      {"encoder.layers.#.mlp.gate_proj", "v.blk.#.ffn_gate"},
                      {"encoder.layers.#.mlp.up_proj.linear", "v.blk.#.ffn_up"},
                      {"encoder.layers.#.mlp.up_proj", "v.blk.#.ffn_up"},
                      {"encoder.layers.#.mlp.down_proj.linear", "v.blk.#.ffn_down"},
                      {"encoder.layers.#.mlp.down_proj", "v.blk.#.ffn_down"},
                      {"std_bias", "v.std_bias"},
                      {"std_scale", "v.std_scale"},
                      {"embed_vision.embedding_projection", "mm.input_projection"}}};
}

// A product. The small models were trained with bounds on what goes into each and on what comes out.
struct Clipped {
  Weight weight;
  Bounds in;
  Bounds out;

  static Clipped read(TowerReader& tower, const std::string& name) {
    const auto bound = [&](const char* which, float otherwise) {
      return tower.has_whole(name + which) ? tower.whole_values(name + which).front() : otherwise;
    };
    const Bounds open;
    return {tower.matrix(name),
            {bound(".input_min", open.lowest), bound(".input_max", open.highest)},
            {bound(".output_min", open.lowest), bound(".output_max", open.highest)}};
  }

  bool is_plain() const { return in == Bounds{} && out == Bounds{}; }
  Value unbounded(PlanBuilder& plan, Value x) const { return plan.linear({plan.clamp(x, in)}, {{weight}}); }
  Value operator()(PlanBuilder& plan, Value x) const { return plan.clamp(unbounded(plan, x), out); }
};

class Gemma4 final : public Gemma4Processor {
 public:
  explicit Gemma4(const Source& source) : Gemma4Processor(source, encoder_names()) {
    const auto size = static_cast<int>(reader_.matrix(in_layer(0, "attn_q_norm")).columns);
    const auto heads = [&](const char* name) {
      return static_cast<int>(reader_.matrix(in_layer(0, name)).rows / size);
    };
    const float base = reader_.positive({.folder = "rope_parameters.rope_theta"}, 100);
    encoder_ = {.layers = reader_.count({"block_count", "num_hidden_layers"}, 16, kMaxTowerLayers),
                .heads = {heads("attn_q"), heads("attn_k"), size},
                .activation = reader_.activation("hidden_activation"),
                .rope = grid_rope(size, base, Rope::Axis::Column, Rope::Axis::Row)};
    traits_.patch_size = reader_.count({"patch_size", "patch_size"}, 16, kMaxPatchSize);
    traits_.merge = reader_.count({"projector.scale_factor", "pooling_kernel_size"}, 3, kMaxMerge);
    // llama.cpp knows the two causal models, E2B and E4B, by their widths.
    const int64_t width = reader_.matrix("mm.input_projection").rows;
    traits_.bidirectional =
        is_bidirectional(source.text_model, !source.text_model.is_folder() && width != 1536 && width != 2560);
    for (int channel = 0; channel < Image::kChannels; ++channel) {  // the encoder takes 2 x - 1
      traits_.deviation[channel] /= 2;
      traits_.mean[channel] += traits_.deviation[channel];
    }
  }

  void encode(PlanBuilder& plan) const override {
    TowerReader tower = reader_;
    const int columns = traits_.pixel_columns();
    const Weight tables = tower.matrix("v.position_embd");  // [2, positions, width]
    Value x = plan.linear({plan.patches(0, columns)}, {tower.flattened("v.patch_embd", columns)});
    x = add_positions(plan, x, tables, 1, tables.rows / 2);  // [patches, width]
    for (int layer = 0; layer < encoder_.layers; ++layer) {
      x = plan.combine(attention(plan, tower, layer, x), {.norm = norm(tower, layer, "attn_post_norm"), .residual = x});
      const std::string scale = in_layer(layer, "out_scale.weight");  // which some mmproj files have
      x = plan.combine(feed_forward(plan, tower, layer, x),
                       {.norm = norm(tower, layer, "ffn_post_norm"),
                        .residual = x,
                        .scale = tower.has_whole(scale) ? tower.whole_values(scale).front() : 1});
    }
    x = plan.combine(x, {.scale = std::sqrt(static_cast<float>(plan.width(x)))});
    if (tower.has_whole("v.std_bias")) {  // as tables of one row, which every patch's token names
      x = plan.combine(plan.embed(tower.whole("v.std_bias"), -1), {.residual = x});
      x = plan.combine(x, {.gate = plan.embed(tower.whole("v.std_scale")), .gating = {Activation::Identity}});
    }
    deliver(plan, tower, pooled(plan, x, traits_.merge * traits_.merge));
  }

 private:
  Norm norm(TowerReader& tower, int layer, std::string_view name) const {
    return tower.norm(in_layer(layer, name), epsilon_, Norm::Kind::Rms);
  }

  // Each half of a stored head is split in two again for RoPE. Exchanging the middle quarters of queries and keys alike
  // makes that the usual split, and changes no score.
  std::vector<int64_t> rope_order(int heads) const {
    const int quarter = encoder_.heads.size / 4;
    std::vector<int64_t> order;
    for (int64_t head = 0; head < heads; ++head) {
      for (const int part : {0, 2, 1, 3}) {
        for (int i = 0; i < quarter; ++i) order.push_back((4 * head + part) * quarter + i);
      }
    }
    return order;
  }

  Norm head_norm(TowerReader& tower, int layer, std::string_view name) const {
    const Norm stored = norm(tower, layer, name);
    require(std::ssize(stored.weight) == encoder_.heads.size, "the image encoder's layers differ in their heads");
    Norm ordered{.epsilon = epsilon_};
    for (const int64_t column : rope_order(1)) ordered.weight.push_back(stored.weight[column]);
    return ordered;
  }

  Value attention(PlanBuilder& plan, TowerReader& tower, int layer, Value x) const {
    const Heads& heads = encoder_.heads;
    const auto read = [&](std::string_view name) { return Clipped::read(tower, in_layer(layer, name)); };
    std::array parts{read("attn_q"), read("attn_k"), read("attn_v")};
    parts[0].weight = gathered(plan, parts[0].weight, rope_order(heads.queries));
    parts[1].weight = gathered(plan, parts[1].weight, rope_order(heads.kv));
    Value qkv;  // [patches, (queries + 2 * kv) * size]
    if (std::ranges::all_of(parts, &Clipped::is_plain)) {
      qkv = plan.linear(plan.norm(x, norm(tower, layer, "ln1")),
                        {{parts[0].weight}, {parts[1].weight}, {parts[2].weight}});
    } else {
      const Value in = plan.combine(x, {.norm = norm(tower, layer, "ln1")});
      std::vector<std::pair<Value, Bounds>> results;
      for (const Clipped& part : parts) results.emplace_back(part.unbounded(plan, in), part.out);
      qkv = plan.join(results);
    }
    HeadNorms norms{head_norm(tower, layer, "attn_q_norm"), head_norm(tower, layer, "attn_k_norm"),
                    Norm{std::vector<float>(heads.size, 1), epsilon_}};
    return read("attn_out")(plan, attend(plan, qkv, encoder_, std::move(norms), 1));
  }

  Value feed_forward(PlanBuilder& plan, TowerReader& tower, int layer, Value x) const {
    const auto read = [&](std::string_view name) { return Clipped::read(tower, in_layer(layer, name)); };
    const Clipped gate = read("ffn_gate");
    const Clipped up = read("ffn_up");
    const Gating gating{encoder_.activation};
    if (gate.is_plain() && up.is_plain()) {
      const Input in = plan.norm(x, norm(tower, layer, "ln2"));
      return read("ffn_down")(plan, plan.gated_linear(in, gate.weight, up.weight, gating));
    }
    const Value in = plan.combine(x, {.norm = norm(tower, layer, "ln2")});
    const Value gates = gate(plan, in);  // [patches, feed_forward_length]
    return read("ffn_down")(plan, plan.combine(up(plan, in), {.gate = gates, .gating = gating}));
  }

  Encoder encoder_;
};

FolderNames unified_names() {
  return {.modules = {"vision_embedder.", "embed_vision."},
          .weights = {{"vision_embedder.patch_ln#", "v.patch_norm.#"},
                      {"vision_embedder.patch_dense", "v.patch_embd"},
                      {"vision_embedder.pos_embedding", "v.position_embd.weight"},
                      {"vision_embedder.pos_norm", "v.patch_norm.3"},
                      {"embed_vision.embedding_projection", "mm.input_projection"}}};
}

class Gemma4Unified final : public Gemma4Processor {
 public:
  explicit Gemma4Unified(const Source& source) : Gemma4Processor(source, unified_names()) {
    traits_.patch_size = static_cast<int>(std::sqrt(reader_.matrix("v.patch_norm.1").columns / Image::kChannels));
    require(traits_.patch_size >= 1 && traits_.patch_size <= kMaxPatchSize,
            "the image encoder's patches must be from 1 to {} pixels wide", kMaxPatchSize);
    traits_.bidirectional = is_bidirectional(source.text_model, true);
  }

  void encode(PlanBuilder& plan) const override {
    constexpr float kEpsilon = 1e-5F;  // torch's default
    TowerReader tower = reader_;
    const auto normed = [&](Value x, std::string_view name) {
      return plan.combine(x, {.norm = tower.norm(name, kEpsilon, Norm::Kind::Layer)});
    };
    const int columns = traits_.pixel_columns();
    Value x = normed(plan.patches(0, columns), "v.patch_norm.1");
    x = normed(plan.linear({x}, {tower.flattened("v.patch_embd", columns)}), "v.patch_norm.2");  // [tokens, width]
    // A folder's tables are [positions, 2, width], and an mmproj file's [2, positions, width].
    const Weight tables = tower.matrix("v.position_embd");
    x = tower.is_folder() ? add_positions(plan, x, tables, 2, 1) : add_positions(plan, x, tables, 1, tables.rows / 2);
    deliver(plan, tower, normed(x, "v.patch_norm.3"));
  }
};

}  // namespace

Kind gemma4_kind() { return {"gemma4v", {"gemma4"}, open_as<Gemma4>}; }

Kind gemma4_unified_kind() { return {"gemma4uv", {"gemma4_unified"}, open_as<Gemma4Unified>}; }

}  // namespace sluice::models::vision
