#include "engine/image_encoder.h"

#include <algorithm>
#include <numeric>

#include "engine/images.h"

namespace sluice {
namespace {

constexpr size_t kMostKeptBytes = 256 << 20;  // six screenshots of a 27B's

}  // namespace

void check_pictures(const Request& request, const ImageShape& shape, const Limits& limits) {
  for (const Media& media : request.media) {
    if (!media.picture) continue;
    require(shape.most_rows > 0, "the model takes no images");
    const Image& pixels = media.picture->pixels;
    const int size = media.picture->tower->traits().token_size();
    require(media.count == (pixels.width / size) * (pixels.height / size) && media.count <= shape.most_rows,
            "the image at position {} does not have the {} tokens that the prompt gives it", media.first, media.count);
    require(media.first + media.count <= request.generated_from, "an image cannot be computed as generated tokens are");
    const bool is_scored = request.on_logits && request.logits_from < media.first + media.count;
    require(!is_scored || !shape.bidirectional || media.count <= limits.outputs - limits.sequences,
            "the model was not loaded with room to score the tokens of an image");
  }
}

ImageEncoder::ImageEncoder(Program& program, const Workload& model)
    : program_(program),
      prompt_rows_(model.limits.prompt_rows),
      row_width_(model.plan->image.row_width),
      page_tables_(model.plan->pools.size()) {
  if (model.plan->kept_pools().size() == page_tables_.size()) return;  // the pass has no attention, or there is none
  pages_.resize(model.limits.pages.back());
  std::iota(pages_.begin(), pages_.end(), 0);
  page_tables_.back() = pages_;
}

PromptImages::Tile* ImageEncoder::next_missing(Sequence& sequence) {
  for (PromptImages::Tile& tile : sequence.images.within(sequence.fed, sequence.fed + prompt_rows_)) {
    if (!tile.rows) tile.rows = find(sequence.request, tile.media.digest);
    if (!tile.rows) return &tile;
  }
  return nullptr;
}

void ImageEncoder::encode(const Sequence& sequence, PromptImages::Tile& tile) {
  const Picture& picture = *tile.media.picture;
  picture.tower->lay_out(picture.pixels, patches_);
  const Span span{.count = static_cast<int>(patches_.tokens.size()), .rows = patches_.rows, .cells = patches_.cells};
  const Run run{.tokens = patches_.tokens, .page_tables = page_tables_, .spans = {&span, 1}};
  program_.submit({.role = Role::Prompt, .runs = {run}, .pass = Pass::Kind::Image});
  // The first touch of so much memory can take as long as a GPU takes to encode, so the two go on at once.
  const auto rows = std::make_shared<std::vector<float>>(static_cast<size_t>(tile.media.count) * row_width_);
  std::ranges::copy(program_.collect().front().vector, rows->begin());
  tile.rows = rows;
  keep(sequence.request, tile);
}

EncodedRows ImageEncoder::find(const Request& request, const Digest& digest) {
  const auto found = std::ranges::find_if(
      kept_, [&](const Kept& kept) { return kept.digest == digest && kept.owner == request.owner; });
  if (found == kept_.end() || !request.reuse_cache) return nullptr;
  kept_.splice(kept_.begin(), kept_, found);
  return found->rows;
}

void ImageEncoder::keep(const Request& request, const PromptImages::Tile& tile) {
  if (!request.reuse_cache) return;
  kept_.push_front({request.owner, tile.media.digest, tile.rows});
  kept_bytes_ += tile.rows->size() * sizeof(float);
  while (kept_bytes_ > kMostKeptBytes && kept_.size() > 1) {
    kept_bytes_ -= kept_.back().rows->size() * sizeof(float);
    kept_.pop_back();
  }
}

}  // namespace sluice
