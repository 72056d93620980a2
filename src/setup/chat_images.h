#pragma once

#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <semaphore>
#include <string_view>
#include <vector>

#include "cache/digest.h"
#include "engine/request.h"
#include "text/chat/codec.h"

namespace sluice {

class Model;
struct PreparedImage;

// Makes prompts of conversations that may have images. Each turn sends the earlier turns' images again, so it keeps
// the latest as the model's processor left them. Any number of threads may use it at once.
class ChatImages {
 public:
  static constexpr size_t kMaxImages = 256;                // in one conversation
  static constexpr int64_t kMaxPixels = int64_t{1} << 31;  // of them all

  // The model must outlive it.
  explicit ChatImages(const Model& model) : model_(model) {}

  bool can_see() const;

  // As ChatCodec::encode, and gives the request its prompt, media and boundaries. It reads the request's owner.
  ChatPrompt fill(Request& request, const ChatCodec& codec, const Conversation& conversation) const;
  // For a prompt that will not run, and so may be longer than the context.
  ChatPrompt measure(const ChatCodec& codec, const Conversation& conversation, std::string_view owner) const;

 private:
  using Prepared = std::shared_ptr<const PreparedImage>;
  using Recent = std::list<std::pair<Digest, Prepared>>;

  static constexpr size_t kKeptBytes = size_t{512} << 20;
  static constexpr int kDecoders = 4;  // the largest image takes about 600 MiB while it is decoded

  std::vector<const ImageFile*> checked_files(const Conversation& conversation) const;
  Prepared prepare(const ImageFile& file, std::string_view owner) const;
  Prepared recall(const Digest& digest) const;
  void keep(const Digest& digest, const Prepared& image) const;

  const Model& model_;
  mutable std::counting_semaphore<kDecoders> decoders_{kDecoders};
  mutable std::mutex mutex_;  // guards all below
  mutable Recent recent_;     // the latest first
  mutable std::map<Digest, Recent::iterator> places_;
  mutable size_t kept_bytes_ = 0;
};

}  // namespace sluice
