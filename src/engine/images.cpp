#include "engine/images.h"

#include <algorithm>
#include <memory>
#include <optional>
#include <utility>

#include "base/error.h"
#include "engine/request.h"
#include "models/vision/tower.h"
#include "text/tokenizer/tokenizer.h"

namespace sluice {
namespace {

Token row_token(const Tower& tower, const Tokenizer& tokenizer) {
  const std::optional<Token> token = tokenizer.find(tower.traits().row_token);
  require(token.has_value(), "the model's vocabulary lacks {}, which stands for images", tower.traits().row_token);
  return *token;
}

}  // namespace

ImageProcessor::ImageProcessor(const Tower& tower, const Tokenizer& tokenizer)
    : tower_(tower), token_(row_token(tower, tokenizer)) {}

std::string ImageProcessor::placeholder() const { return std::string(tower_.traits().placeholder); }

PreparedImage ImageProcessor::prepare(const Image& image) const {
  PreparedImage prepared = prepare_image(tower_, image);
  prepared.token = token_;
  return prepared;
}

void place_media(const PreparedImage& image, int& position, Request& request) {
  const std::vector<Token>& tokens = request.prompt;
  for (Media media : image.media) {
    const auto run = std::find(tokens.begin() + position, tokens.end(), image.token);
    require(tokens.end() - run >= media.count && std::count(run, run + media.count, image.token) == media.count,
            "the prompt lacks the run of {} tokens of id {} that stands for an image", media.count, image.token);
    media.first = static_cast<int>(run - tokens.begin());
    position = media.first + media.count;
    request.media.push_back(std::move(media));
  }
}

PreparedImage prepare_image(const Tower& tower, const Image& image) {
  require(image.width > 0 && image.height > 0, "the image is empty");
  Tiling tiling = tower.cut(image);
  PreparedImage prepared{.text = std::move(tiling.text)};
  prepared.bytes = prepared.text.size();
  const int size = tower.traits().token_size();
  for (Image& tile : tiling.tiles) {
    prepared.bytes += tile.rgb.size();
    Media& media = prepared.media.emplace_back();
    media.count = (tile.width / size) * (tile.height / size);
    // A folder's processor is in no file that the cache on disk knows the model by.
    media.digest = Fingerprint()
                       .add(tile.width)
                       .add_bytes(std::as_bytes(std::span(tower.traits().mean)))
                       .add_bytes(std::as_bytes(std::span(tower.traits().deviation)))
                       .add_bytes(std::as_bytes(std::span(tile.rgb)))
                       .digest();
    media.picture = std::make_shared<const Picture>(Picture{&tower, std::move(tile)});
  }
  return prepared;
}

}  // namespace sluice
