#include "models/vision/tower.h"

#include <algorithm>

#include "checkpoint/printable.h"
#include "models/vision/kinds.h"

namespace sluice {
namespace {

using models::vision::Kind;

std::vector<Kind> all_kinds() {
  namespace vision = models::vision;
  return {vision::qwen_kind(), vision::gemma3_kind(), vision::gemma4_kind(), vision::gemma4_unified_kind(),
          vision::smolvlm_kind()};
}

// What each value of each channel becomes.
using Levels = std::array<std::array<float, 256>, Image::kChannels>;

Levels levels_of(const Tower::Traits& traits) {
  Levels levels;
  for (int channel = 0; channel < Image::kChannels; ++channel) {
    for (int value = 0; value < 256; ++value)
      levels[channel][value] = static_cast<float>((value / 255.0 - traits.mean[channel]) / traits.deviation[channel]);
  }
  return levels;
}

void copy_patch(const Tower::Traits& traits, const Levels& levels, const Image& tile, Cell cell, float* to) {
  const int size = traits.patch_size;
  const int pixel_step = traits.channels_last ? Image::kChannels : 1;
  const int channel_step = traits.channels_last ? 1 : size * size;
  for (int y = 0; y < size; ++y) {
    const uint8_t* from = tile.row(cell.row * size + y) + ptrdiff_t{cell.column} * size * Image::kChannels;
    for (int x = 0; x < size; ++x, from += Image::kChannels, to += pixel_step) {
      to[0] = levels[0][from[0]];
      to[channel_step] = levels[1][from[1]];
      to[ptrdiff_t{2} * channel_step] = levels[2][from[2]];
    }
  }
}

}  // namespace

void check_image_tokens(ImageTokens tokens) {
  constexpr int kMostTokens = 1 << 14;
  require(tokens.least >= 0 && tokens.most >= 0 && std::max(tokens.least, tokens.most) <= kMostTokens,
          "--image-min-tokens and --image-max-tokens must be from 1 to {}", kMostTokens);
  require(tokens.most == 0 || tokens.least <= tokens.most, "--image-min-tokens {} is above --image-max-tokens {}",
          tokens.least, tokens.most);
}

std::unique_ptr<Tower> Tower::open(const Checkpoint& checkpoint, ImageTokens tokens, const Checkpoint& text_model) {
  const Settings& settings = checkpoint.settings();
  const auto open_kind = [&](const Kind& kind) {
    std::unique_ptr<Tower> tower = kind.open({checkpoint, tokens, text_model});
    tower->traits_.checkpoint = &checkpoint;
    return tower;
  };
  if (checkpoint.is_folder()) {
    const auto type = settings.get<std::string>("config.model_type", "");
    for (const Kind& kind : all_kinds()) {
      if (std::ranges::count(kind.model_types, type) > 0) return open_kind(kind);
    }
    return nullptr;
  }
  const auto type =
      settings.get("clip.vision.projector_type", settings.get<std::string>("clip.projector_type", std::string()));
  require(!type.empty(), "{} is not an mmproj file with an image encoder", checkpoint.path().string());
  std::string known;
  for (const Kind& kind : all_kinds()) {
    if (kind.projector_type == type) return open_kind(kind);
    known += fmt::format("{}{}", known.empty() ? "" : ", ", kind.projector_type);
  }
  fail("{} has an image encoder of the type \"{}\"; sluice runs {}", checkpoint.path().string(), printable(type),
       known);
}

void Tower::lay_out(const Image& tile, Patches& patches) const {
  const int merge = traits_.merge;
  const Cell size{tile.height / traits_.patch_size, tile.width / traits_.patch_size};
  const int count = size.row * size.column;
  const size_t width = traits_.pixel_columns() + traits_.extra_columns;
  const Levels levels = levels_of(traits_);
  patches.rows.resize(count * width);
  patches.cells.resize(count);
  patches.tokens.resize(count);
  for (int index = 0; index < count; ++index) {
    const int token = index / (merge * merge);
    const int within = index % (merge * merge);
    const Cell cell{token / (size.column / merge) * merge + within / merge,
                    token % (size.column / merge) * merge + within % merge};
    const std::span row = std::span(patches.rows).subspan(index * width, width);
    copy_patch(traits_, levels, tile, cell, row.data());
    patches.cells[index] = cell;
    patches.tokens[index] = locate(cell, size, row.last(traits_.extra_columns));
  }
}

}  // namespace sluice
