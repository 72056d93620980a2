#include "models/vision/blocks.h"

#include <cmath>
#include <utility>

namespace sluice::models::vision {
namespace {

FolderNames with_siglip(FolderNames names) {
  names.weights.insert(names.weights.end(), {{"embeddings.patch_embedding", "v.patch_embd"},
                                             {"embeddings.position_embedding", "v.position_embd"},
                                             {"encoder.layers.#.layer_norm1", "v.blk.#.ln1"},
                                             {"encoder.layers.#.self_attn.q_proj", "v.blk.#.attn_q"},
                                             {"encoder.layers.#.self_attn.k_proj", "v.blk.#.attn_k"},
                                             {"encoder.layers.#.self_attn.v_proj", "v.blk.#.attn_v"},
                                             {"encoder.layers.#.self_attn.out_proj", "v.blk.#.attn_out"},
                                             {"encoder.layers.#.layer_norm2", "v.blk.#.ln2"},
                                             {"encoder.layers.#.mlp.fc1", "v.blk.#.ffn_up"},
                                             {"encoder.layers.#.mlp.fc2", "v.blk.#.ffn_down"},
                                             {"post_layernorm", "v.post_ln"}});
  names.unread.emplace_back("head.");  // it pools a whole image, for search
  return names;
}

}  // namespace

std::string in_layer(int layer, std::string_view name) { return fmt::format("v.blk.{}.{}", layer, name); }

std::string repeated(std::string_view text, int count) {
  std::string all;
  for (int i = 0; i < count; ++i) all += text;
  return all;
}

Rope grid_rope(int head_size, float base, Rope::Axis first, Rope::Axis second) {
  require(head_size % 4 == 0, "the image encoder's heads of {} cannot turn by two axes", head_size);
  const int pairs = head_size / 4;
  Rope rope;
  for (const Rope::Axis axis : {first, second}) {
    for (int pair = 0; pair < pairs; ++pair) {
      rope.frequencies.push_back(static_cast<float>(std::pow(base, -static_cast<double>(pair) / pairs)));
      rope.axes.push_back(axis);
    }
  }
  return rope;
}

Weight gathered(PlanBuilder& plan, const Weight& weight, const std::vector<int64_t>& rows) {
  std::vector<std::byte> bytes;
  bytes.reserve(rows.size() * weight.row_bytes());
  for (const int64_t row : rows) {
    require(row < weight.rows, "weight {} has {} rows, which is too few for its layer", weight.name, weight.rows);
    bytes.insert(bytes.end(), weight.row(row), weight.row(row + 1));
  }
  Weight copy = weight;
  copy.rows = std::ssize(rows);
  return plan.own(std::move(copy), std::move(bytes));
}

Value attend(PlanBuilder& plan, Value qkv, const Encoder& encoder, HeadNorms norms, float scale) {
  const KvViews cache = plan.tile_cache(encoder.heads);
  const Queries queries = plan.rope_and_store(qkv, encoder.heads, encoder.rope, cache, std::move(norms));
  return plan.attention(queries, {.scale = scale, .visibility = Visibility::Run});
}

Value encoder_layer(PlanBuilder& plan, TowerReader& tower, const Encoder& encoder, int layer, Value x) {
  const auto projection = [&](std::string_view name) { return tower.projection(in_layer(layer, name)); };
  const auto normed = [&](std::string_view name) {
    return plan.norm(x, tower.norm(in_layer(layer, name), encoder.epsilon, Norm::Kind::Layer));
  };
  std::vector<Projection> parts;
  if (tower.has(in_layer(layer, "attn_qkv"))) {
    parts = {projection("attn_qkv")};
  } else {
    parts = {projection("attn_q"), projection("attn_k"), projection("attn_v")};
  }
  const Value qkv = plan.linear(normed("ln1"), std::move(parts));  // [patches, 3 * width]
  x = plan.linear({attend(plan, qkv, encoder)}, {projection("attn_out")}, {.residual = x});

  Projection up = projection("ffn_up");
  Projection down = projection("ffn_down");
  // The converter once gave each the other's name, and published files still have that.
  if (up.weight.columns != plan.width(x)) std::swap(up, down);
  const Value hidden = plan.activate(plan.linear(normed("ln2"), {std::move(up)}), encoder.activation);
  return plan.linear({hidden}, {std::move(down)}, {.residual = x});  // [patches, width]
}

Value pooled(PlanBuilder& plan, Value x, int patches) {
  const int width = plan.width(x);
  const Value merged = plan.merge(x, patches);  // [tokens, patches * width]
  std::optional<Value> sum;
  for (int patch = 0; patch < patches; ++patch) {
    const float scale = patch == patches - 1 ? 1 / static_cast<float>(patches) : 1;
    sum = plan.combine(merged, {.first_column = patch * width, .residual = sum, .scale = scale}, width);
  }
  return sum.value();
}

Siglip::Siglip(const Checkpoint& checkpoint, FolderNames names, Usual usual)
    : reader_(checkpoint, with_siglip(std::move(names))),
      tile_size_(reader_.count({"image_size", "image_size"}, 224, 1 << 12)) {
  const int width = reader_.count({"embedding_length", "hidden_size"}, usual.width);
  const int heads = reader_.count({"attention.head_count", "num_attention_heads"}, usual.heads, width);
  encoder_ = {.layers = reader_.count({"block_count", "num_hidden_layers"}, 12, kMaxTowerLayers),
              .heads = {heads, heads, width / heads},
              .epsilon = reader_.positive({"attention.layer_norm_epsilon", "layer_norm_eps"}, 1e-6F),
              .activation = reader_.activation("hidden_act")};
  traits_.patch_size = reader_.count({"patch_size", "patch_size"}, usual.patch_size, kMaxPatchSize);
  reader_.read_normalization(traits_, true);
}

void Siglip::set_merge(int merge) {
  const int patches = tile_size_ / traits_.patch_size;
  require(merge >= 1 && merge <= kMaxMerge && patches >= merge && patches % merge == 0,
          "the image encoder's {} patches a side cannot merge in groups of {}", patches, merge);
  traits_.merge = merge;
  traits_.most_tokens = (patches / merge) * (patches / merge);
}

Value Siglip::encode_patches(PlanBuilder& plan, TowerReader& tower) const {
  const int columns = traits_.pixel_columns();
  const Weight positions = tower.matrix("v.position_embd");
  require(positions.rows == int64_t{traits_.most_tokens} * traits_.merge * traits_.merge,
          "weight {} has {} rows, which is not one for each patch", positions.name, positions.rows);
  Value x = plan.linear({plan.patches(0, columns)}, {tower.flattened("v.patch_embd", columns)});
  x = plan.add_embedding(x, positions, Embed::Index::Token);
  for (int layer = 0; layer < encoder_.layers; ++layer) x = encoder_layer(plan, tower, encoder_, layer, x);
  return plan.combine(x, {.norm = tower.norm("v.post_ln", encoder_.epsilon, Norm::Kind::Layer)});
}

}  // namespace sluice::models::vision
