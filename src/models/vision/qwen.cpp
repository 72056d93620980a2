// The tower of Qwen3-VL (arXiv 2511.21631), which Qwen3.5 and its successors share. An image keeps its size, within
// bounds. Its patches get interpolated position embeddings and two-axis RoPE, and a small network merges each square of
// them into a token. Qwen3-VL also merges the patches of some inner layers ("deepstack").

#include <algorithm>
#include <cmath>

#include "models/blocks.h"
#include "models/vision/blocks.h"
#include "models/vision/kinds.h"

namespace sluice::models::vision {
namespace {

constexpr float kEpsilon = 1e-6F;  // an mmproj file gives the text model's instead
constexpr int kMostAspect = 200;
constexpr int kCorners = 4;  // of the square of embeddings that a patch lies in

// An mmproj file does not say. The least is the processors', and the most is llama.cpp's.
constexpr ImageTokens kUsualTokens{64, 4096};
// Room is set aside for the largest image, so a folder's own limit holds only up to this, which is a 4K screen.
constexpr int kMostTokensUnasked = 8192;

FolderNames folder_names() {
  return {.modules = {"visual."},
          .weights = {{"patch_embed.proj", "v.patch_embd"},
                      {"pos_embed", "v.position_embd"},
                      {"blocks.#.norm1", "v.blk.#.ln1"},
                      {"blocks.#.attn.qkv", "v.blk.#.attn_qkv"},
                      {"blocks.#.attn.proj", "v.blk.#.attn_out"},
                      {"blocks.#.norm2", "v.blk.#.ln2"},
                      {"blocks.#.mlp.linear_fc1", "v.blk.#.ffn_up"},
                      {"blocks.#.mlp.linear_fc2", "v.blk.#.ffn_down"},
                      {"merger.norm", "v.post_ln"},
                      {"merger.linear_fc1", "mm.0"},
                      {"merger.linear_fc2", "mm.2"},
                      // A folder numbers these from 0, and an mmproj file by their layers.
                      {"deepstack_merger_list.#.norm", "v.deepstack.#.norm"},
                      {"deepstack_merger_list.#.linear_fc1", "v.deepstack.#.fc1"},
                      {"deepstack_merger_list.#.linear_fc2", "v.deepstack.#.fc2"}}};
}

// The first of the two embeddings that a patch lies between along one axis, and the share of the second.
struct Between {
  int first;
  float share;

  static Between of(int patch, int patches, int embeddings) {
    const double place = static_cast<double>(patch) * (embeddings - 1) / std::max(patches - 1, 1);
    const int first = std::min(static_cast<int>(place), embeddings - 2);
    return {first, static_cast<float>(place - first)};
  }
};

class Qwen final : public Tower {
 public:
  explicit Qwen(const Source& source)
      : reader_(source.checkpoint, folder_names()), filter_(reader_.filter(Filter::Bicubic)) {
    const int width = reader_.count({"embedding_length", "hidden_size"}, 1152);
    const int heads = reader_.count({"attention.head_count", "num_heads"}, 16, width);
    const float base = reader_.positive({.folder = "rope_parameters.rope_theta"}, 10000);
    encoder_ = {.layers = reader_.count({"block_count", "depth"}, 27, kMaxTowerLayers),
                .heads = {heads, heads, width / heads},
                .epsilon = kEpsilon,
                .activation = reader_.activation("hidden_act"),
                .rope = grid_rope(width / heads, base, Rope::Axis::Row, Rope::Axis::Column)};
    side_ = static_cast<int>(std::sqrt(reader_.matrix("v.position_embd").rows));
    require(side_ >= 2, "the image encoder has too few position embeddings");
    find_deepstack();

    traits_ = {.architectures = {"qwen3vl"},
               .placeholder = "<|vision_start|><|image_pad|><|vision_end|>",
               .row_token = "<|image_pad|>",
               .patch_size = reader_.count({"patch_size", "patch_size"}, 16, kMaxPatchSize),
               .merge = reader_.count({"spatial_merge_size", "spatial_merge_size"}, 2, kMaxMerge),
               .deepstack = static_cast<int>(deepstack_.size()),
               .has_axes = true,
               .extra_columns = kCorners};
    if (deepstack_.empty()) traits_.architectures.insert(traits_.architectures.end(), {"qwen35", "qwen4"});
    reader_.read_normalization(traits_, true);
    read_bounds(source.tokens);
  }

  Tiling cut(const Image& image) const override {
    const double width = image.width;
    const double height = image.height;
    require(std::max(width, height) <= kMostAspect * std::min(width, height),
            "the image is {} x {}, and the model takes none with one side over {} times the other", image.width,
            image.height, kMostAspect);
    const int unit = traits_.token_size();
    double columns = std::nearbyint(width / unit);
    double rows = std::nearbyint(height / unit);
    if (columns * rows * unit * unit > most_pixels_) {
      const double excess = std::sqrt(width * height / most_pixels_);
      columns = std::max(1.0, std::floor(width / excess / unit));
      rows = std::max(1.0, std::floor(height / excess / unit));
    } else if (columns * rows * unit * unit < least_pixels_) {
      const double lack = std::sqrt(least_pixels_ / (width * height));
      columns = std::ceil(width * lack / unit);
      rows = std::ceil(height * lack / unit);
    }
    Tiling tiling{
        fmt::format("<|vision_start|>{}<|vision_end|>", repeated(traits_.row_token, static_cast<int>(columns * rows)))};
    tiling.tiles.push_back(resize(image, static_cast<int>(columns) * unit, static_cast<int>(rows) * unit, filter_));
    return tiling;
  }

  void encode(PlanBuilder& plan) const override {
    TowerReader tower = reader_;
    const int group = traits_.merge * traits_.merge;
    const auto deliver = [&](Value merged, std::string_view first, std::string_view second, int part) {
      const Value hidden = plan.activate(plan.linear({merged}, {tower.projection(first)}), Activation::GeluErf);
      plan.deliver(plan.linear({hidden}, {tower.projection(second)}), part);  // [tokens, the text's width]
    };

    Value x = embed(plan, tower);  // [patches, width]
    int part = 0;
    for (int layer = 0; layer < encoder_.layers; ++layer) {
      x = encoder_layer(plan, tower, encoder_, layer, x);
      const auto found = std::ranges::find(deepstack_, layer);
      if (found == deepstack_.end()) continue;
      const std::string name = fmt::format("v.deepstack.{}.", tower.is_folder() ? found - deepstack_.begin() : layer);
      const Norm norm = tower.norm(name + "norm", kEpsilon, Norm::Kind::Layer);
      deliver(plan.combine(plan.merge(x, group), {.norm = norm}), name + "fc1", name + "fc2", ++part);
    }
    x = plan.combine(x, {.norm = tower.norm("v.post_ln", kEpsilon, Norm::Kind::Layer)});
    deliver(plan.merge(x, group), "mm.0", "mm.2", 0);
    tower.require_all_used();
  }

 private:
  // The token is the embedding at the top left, and the extra columns weigh the four corners.
  Token locate(Cell cell, Cell size, std::span<float> extra) const override {
    const Between down = Between::of(cell.row, size.row, side_);
    const Between across = Between::of(cell.column, size.column, side_);
    for (int corner = 0; corner < kCorners; ++corner) {
      extra[corner] =
          (corner / 2 == 0 ? 1 - down.share : down.share) * (corner % 2 == 0 ? 1 - across.share : across.share);
    }
    return down.first * side_ + across.first;
  }

  Value embed(PlanBuilder& plan, TowerReader& tower) const {
    const int columns = traits_.pixel_columns();
    Value x = plan.linear({plan.patches(0, columns)}, {patch_projection(plan, tower)});
    const Projection table{tower.matrix("v.position_embd")};
    for (int corner = 0; corner < kCorners; ++corner) {
      const Weight shifted = rows_of(table, corner / 2 * side_ + corner % 2, side_ * side_ - side_ - 1).weight;
      const Value share = plan.patches(columns + corner, 1);
      x = plan.combine(plan.embed(shifted), {.gate = share, .gating = {Activation::Identity}, .residual = x});
    }
    return x;
  }

  // A patch spans frames of a video, and an image is the same in all of them, so their weights add up.
  Projection patch_projection(PlanBuilder& plan, TowerReader& tower) const {
    const int columns = traits_.pixel_columns();
    const size_t area = columns / Image::kChannels;
    const int frames = tower.is_folder() ? tower.count({.folder = "temporal_patch_size"}, 2, 16) : 1;
    Projection projection = tower.flattened("v.patch_embd", frames * columns);  // [width, channel, frame, area]
    const std::vector<float> stored = tower.whole_values("v.patch_embd.weight");
    std::vector<float> sums(stored.size() / frames);
    if (!tower.is_folder()) sums = tower.whole_values("v.patch_embd.weight.1");
    require(sums.size() * frames == stored.size(), "the two frames of weight {} differ in size",
            projection.weight.name);
    for (size_t plane = 0; plane < stored.size() / area; ++plane) {
      for (size_t i = 0; i < area; ++i) sums[plane / frames * area + i] += stored[plane * area + i];
    }
    projection.weight.format = Format::F32;
    projection.weight.columns = columns;
    const std::span<const std::byte> bytes = std::as_bytes(std::span(sums));
    projection.weight = plan.own(projection.weight, {bytes.begin(), bytes.end()});
    return projection;
  }

  void find_deepstack() {
    if (reader_.is_folder() && reader_.has("v.deepstack.0.norm"))
      deepstack_ =
          reader_.settings().get<std::vector<int>>("config.vision_config.deepstack_visual_indexes", {8, 16, 24});
    for (int layer = 0; layer < encoder_.layers && !reader_.is_folder(); ++layer) {
      if (reader_.has(fmt::format("v.deepstack.{}.norm", layer))) deepstack_.push_back(layer);
    }
  }

  void read_bounds(ImageTokens asked) {
    const double area = static_cast<double>(traits_.token_size()) * traits_.token_size();
    const auto stated = [&](const char* bound, const char* edge, int usual) {
      const Settings& processor = reader_.processor();
      auto pixels = reader_.settings().find<int64_t>(fmt::format("clip.vision.image_{}", bound));
      if (!pixels) pixels = processor.find<int64_t>(bound);
      if (!pixels) pixels = processor.find<int64_t>(edge);
      return pixels ? std::max(1.0, static_cast<double>(*pixels)) : usual * area;
    };
    most_pixels_ = std::min(stated("max_pixels", "size.longest_edge", kUsualTokens.most), kMostTokensUnasked * area);
    most_pixels_ = asked.most > 0 ? asked.most * area : std::max(most_pixels_, asked.least * area);
    least_pixels_ = stated("min_pixels", "size.shortest_edge", kUsualTokens.least);
    least_pixels_ = asked.least > 0 ? asked.least * area : std::min(least_pixels_, most_pixels_);

    // Rounding can pass the limit: a small image's sides are rounded up, and a thin one keeps a whole row of tokens.
    const double least = least_pixels_ / area;
    const double most = most_pixels_ / area;
    const double rounded_up = least + std::sqrt(least * kMostAspect) + std::sqrt(least / kMostAspect) + 1;
    traits_.most_tokens = static_cast<int>(std::ceil(std::max({most, rounded_up, std::sqrt(most * kMostAspect)})));
  }

  TowerReader reader_;
  Filter filter_;
  Encoder encoder_;
  int side_ = 0;                // of the square of position embeddings
  std::vector<int> deepstack_;  // layers
  double least_pixels_ = 0;
  double most_pixels_ = 0;
};

}  // namespace

Kind qwen_kind() {
  return {"qwen3vl_merger",
          {"qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", "qwen4_exp", "qwen4", "qwen4_moe"},
          open_as<Qwen>};
}

}  // namespace sluice::models::vision
