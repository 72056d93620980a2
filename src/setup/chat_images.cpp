#include "setup/chat_images.h"

#include <string>

#include "engine/images.h"
#include "engine/model.h"
#include "image/decode.h"

namespace sluice {
namespace {

struct Release {
  void operator()(auto* semaphore) const { semaphore->release(); }
};

}  // namespace

bool ChatImages::can_see() const { return model_.image_processor() != nullptr; }

ChatPrompt ChatImages::fill(Request& request, const ChatCodec& codec, const Conversation& conversation) const {
  const std::vector<const ImageFile*> files = checked_files(conversation);
  const int context = model_.memory().model.limits.positions;
  std::vector<Prepared> images;
  std::vector<std::string_view> spellings;
  int64_t positions = 0;
  for (const ImageFile* file : files) {
    // The rest would only take time and memory, so their size is estimated.
    if (positions > context) throw PromptTooLong(positions * std::ssize(files) / std::ssize(images), context);
    const PreparedImage& image = *images.emplace_back(prepare(*file, request.owner));
    spellings.push_back(image.text);
    for (const Media& media : image.media) positions += media.count;
  }

  ChatPrompt prompt = codec.encode(conversation, spellings);
  request.prompt = prompt.tokens;
  request.boundaries = prompt.boundaries;
  request.media.clear();
  int position = 0;
  for (const size_t index : prompt.images) place_media(*images[index], position, request);
  return prompt;
}

ChatPrompt ChatImages::measure(const ChatCodec& codec, const Conversation& conversation, std::string_view owner) const {
  std::vector<std::string> spellings;
  for (const ImageFile* file : checked_files(conversation)) spellings.push_back(prepare(*file, owner)->text);
  return codec.encode(conversation, std::vector<std::string_view>(spellings.begin(), spellings.end()));
}

// Reads headers alone, so that no refusal which they can give waits for other images to be decoded.
std::vector<const ImageFile*> ChatImages::checked_files(const Conversation& conversation) const {
  std::vector<const ImageFile*> files;
  for (const ChatMessage& message : conversation.messages) {
    for (const ChatImage& image : message.images) files.push_back(image.file.get());
  }
  if (files.empty()) return files;
  require(can_see(), "{} cannot be shown to this model: it has no image encoder (--mmproj gives one)", files[0]->name);
  require(files.size() <= kMaxImages, "the conversation has {} images, and the limit is {}", files.size(), kMaxImages);
  int64_t pixels = 0;
  for (const ImageFile* file : files) pixels += count_pixels(file->bytes, file->name);
  require(pixels <= kMaxPixels, "the conversation's images have {} pixels in all, and the limit is {}", pixels,
          kMaxPixels);
  return files;
}

// Owners share nothing, or the time of a reply would tell one what another had sent.
ChatImages::Prepared ChatImages::prepare(const ImageFile& file, std::string_view owner) const {
  const Digest digest = Fingerprint().add_text(owner).add_text(file.bytes).digest();
  if (Prepared known = recall(digest)) return known;

  decoders_.acquire();
  const std::unique_ptr<decltype(decoders_), Release> turn(&decoders_);
  const Image pixels = decode_image(file.bytes, file.name);
  try {
    Prepared image = std::make_shared<const PreparedImage>(model_.image_processor()->prepare(pixels));
    keep(digest, image);
    return image;
  } catch (const Error& error) {
    fail("{}: {}", file.name, error.what());
  }
}

ChatImages::Prepared ChatImages::recall(const Digest& digest) const {
  const std::lock_guard lock(mutex_);
  const auto place = places_.find(digest);
  if (place == places_.end()) return nullptr;
  recent_.splice(recent_.begin(), recent_, place->second);
  return recent_.front().second;
}

void ChatImages::keep(const Digest& digest, const Prepared& image) const {
  const std::lock_guard lock(mutex_);
  if (places_.contains(digest)) return;  // another thread was quicker
  places_[digest] = recent_.emplace(recent_.begin(), digest, image);
  kept_bytes_ += image->bytes;
  while (kept_bytes_ > kKeptBytes) {
    kept_bytes_ -= recent_.back().second->bytes;
    places_.erase(recent_.back().first);
    recent_.pop_back();
  }
}

}  // namespace sluice
