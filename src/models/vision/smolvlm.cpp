// SmolVLM (arXiv 2504.05299) and Idefics3: an image is scaled to a fixed size and cut into tiles, which the whole image
// follows as one more. A token is one projection of a square of SigLIP's patches.

#include <algorithm>
#include <cmath>

#include "base/arithmetic.h"
#include "base/log.h"
#include "models/vision/blocks.h"
#include "models/vision/kinds.h"

namespace sluice::models::vision {
namespace {

constexpr int kLongestSide = 4096;  // whatever the settings say
constexpr std::string_view kAround = "<fake_token_around_image>";

// An image's size, by its longer side and its shorter.
struct Sides {
  int longer;
  int shorter;
};

// The shorter side that goes with `longer`, rounded down by the very divisions that the processor makes.
int shorter_for(int longer, const Image& image) {
  const double aspect = static_cast<double>(image.width) / image.height;
  return static_cast<int>(image.width >= image.height ? longer / aspect : longer * aspect);
}

class SmolVlm final : public Siglip {
 public:
  explicit SmolVlm(const Source& source)
      : Siglip(source.checkpoint,
               {.modules = {"vision_model.", "connector."},
                .weights = {{"connector.modality_projection.proj", "mm.model.fc"}}},
               {.width = 1152, .heads = 16, .patch_size = 32}),
        filter_(reader_.filter(Filter::Lanczos)),
        splits_(reader_.processor().get("do_image_splitting", true)) {
    const Settings& settings = reader_.settings();
    traits_.architectures = {"llama"};
    traits_.placeholder = traits_.row_token = "<image>";
    set_merge(settings.get(reader_.is_folder() ? "config.scale_factor" : "clip.vision.projector.scale_factor", 2));
    require(reader_.processor().get("max_image_size.longest_edge", tile_size_) == tile_size_,
            "the image processor's max_image_size must be the encoder's image_size, {}", tile_size_);
    longest_ = settings.get("clip.vision.preproc_image_size", 4 * tile_size_);
    longest_ = std::clamp(reader_.processor().get("size.longest_edge", longest_), 1, kLongestSide);
    if (source.tokens.least > 0) log::info("--image-min-tokens has no effect: the model scales all images to one size");
    if (source.tokens.most == 0) return;
    const int tiles = std::max(1, source.tokens.most / traits_.most_tokens - 1);  // besides the whole image
    longest_ = std::min(longest_, static_cast<int>(std::sqrt(tiles)) * tile_size_);
  }

  Tiling cut(const Image& image) const override {
    const std::string rows = repeated(traits_.row_token, traits_.most_tokens);
    Image scaled = with_sides(image, {longest_, std::max(1, round_up(shorter_for(longest_, image), 2))});
    Tiling tiling;
    if (splits_) {
      const int longer = round_up(std::max(scaled.width, scaled.height), tile_size_);
      scaled = with_sides(scaled, {longer, round_up(std::max(1, shorter_for(longer, scaled)), tile_size_)});
    }
    if (splits_ && std::max(scaled.width, scaled.height) > tile_size_) {
      for (int row = 0; row < scaled.height / tile_size_; ++row) {
        for (int column = 0; column < scaled.width / tile_size_; ++column) {
          tiling.tiles.push_back(crop(scaled, column * tile_size_, row * tile_size_, tile_size_, tile_size_));
          tiling.text += fmt::format("{}<row_{}_col_{}>{}", kAround, row + 1, column + 1, rows);
        }
        tiling.text += "\n";
      }
      tiling.text += "\n";
    }
    tiling.tiles.push_back(resize(scaled, tile_size_, tile_size_, filter_));
    tiling.text += fmt::format("{}<global-img>{}{}", kAround, rows, kAround);
    return tiling;
  }

  void encode(PlanBuilder& plan) const override {
    TowerReader tower = reader_;
    const Value merged = plan.merge(encode_patches(plan, tower), traits_.merge * traits_.merge);
    plan.deliver(plan.linear({merged}, {tower.projection("mm.model.fc")}));  // [tokens, the text's width]
    tower.require_all_used();
  }

 private:
  Image with_sides(const Image& image, Sides sides) const {
    if (image.width >= image.height) return resize(image, sides.longer, sides.shorter, filter_);
    return resize(image, sides.shorter, sides.longer, filter_);
  }

  Filter filter_;
  bool splits_;
  int longest_ = 0;
};

}  // namespace

Kind smolvlm_kind() { return {"idefics3", {"idefics3", "smolvlm"}, open_as<SmolVlm>}; }

}  // namespace sluice::models::vision
