// Gemma 3 (arXiv 2503.19786): an image is stretched to one square, and a token is the mean of some of SigLIP's patches.

#include <algorithm>
#include <cmath>

#include "base/log.h"
#include "models/blocks.h"
#include "models/vision/blocks.h"
#include "models/vision/kinds.h"

namespace sluice::models::vision {
namespace {

class Gemma3 final : public Siglip {
 public:
  explicit Gemma3(const Source& source)
      : Siglip(source.checkpoint,
               {.modules = {"vision_tower.", "multi_modal_projector."},
                .weights = {{"multi_modal_projector.mm_input_projection_weight", "mm.input_projection.weight"},
                            {"multi_modal_projector.mm_soft_emb_norm", "mm.soft_emb_norm"}}},
               {.width = 768, .heads = 12, .patch_size = 16}),
        filter_(reader_.filter(Filter::Bilinear)) {
    traits_.architectures = {"gemma3"};
    traits_.placeholder = "<start_of_image>";
    traits_.row_token = "<pad>";  // many GGUF files lack <image_soft_token>, and its embedding is never used
    traits_.bidirectional = true;
    const Settings& settings = reader_.settings();
    const auto side = static_cast<int>(std::sqrt(std::max(1, settings.get("config.mm_tokens_per_image", 256))));
    set_merge(reader_.is_folder() ? tile_size_ / traits_.patch_size / side
                                  : settings.get("clip.vision.projector.scale_factor", 4));
    require(!reader_.processor().get("do_pan_and_scan", false),
            "the image processor has do_pan_and_scan on, which sluice does not implement");
    if (source.tokens.least > 0 || source.tokens.most > 0) {
      log::info("--image-min-tokens and --image-max-tokens have no effect: the model makes {} of every image",
                traits_.most_tokens);
    }
  }

  Tiling cut(const Image& image) const override {
    return {fmt::format("\n\n<start_of_image>{}<end_of_image>\n\n", repeated(traits_.row_token, traits_.most_tokens)),
            {resize(image, tile_size_, tile_size_, filter_)}};
  }

  void encode(PlanBuilder& plan) const override {
    TowerReader tower = reader_;
    const Value x = pooled(plan, encode_patches(plan, tower), traits_.merge * traits_.merge);  // [tokens, width]
    Norm norm = tower.norm("mm.soft_emb_norm", encoder_.epsilon, Norm::Kind::Rms);
    if (tower.is_folder()) {
      for (float& weight : norm.weight) weight += 1;
    }
    plan.deliver(plan.linear(plan.norm(x, std::move(norm)), {{transposed(plan, tower.matrix("mm.input_projection"))}}));
    tower.require_all_used();
  }

 private:
  Filter filter_;
};

}  // namespace

Kind gemma3_kind() { return {"gemma3", {"gemma3"}, open_as<Gemma3>}; }

}  // namespace sluice::models::vision
