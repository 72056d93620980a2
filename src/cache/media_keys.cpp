#include "cache/media_keys.h"

#include <algorithm>
#include <limits>

namespace sluice {

std::vector<Key> MediaKeys::keys_of(const Prefix& prefix) const {
  constexpr Key kUnknown = std::numeric_limits<Key>::min();
  std::vector<Key> keys(prefix.tokens.begin(), prefix.tokens.end());
  const int length = static_cast<int>(keys.size());
  for (const Media& media : prefix.media) {
    if (media.first >= length) break;
    const auto known = keys_.find({media.digest, media.count});
    std::fill_n(keys.begin() + media.first, std::min(media.count, length - media.first),
                known == keys_.end() ? kUnknown : known->second);
  }
  return keys;
}

Key MediaKeys::intern(const Media& media) {
  const auto [place, is_new] = keys_.try_emplace({media.digest, media.count});
  if (is_new) {
    if (spare_keys_.empty()) spare_keys_.push_back(-size());
    place->second = spare_keys_.back();
    spare_keys_.pop_back();
    entries_[place->second].content = place->first;
  }
  ++entries_.at(place->second).holders;
  return place->second;
}

void MediaKeys::hold(std::span<const Key> keys) {
  for (const Key key : keys) {
    if (key < 0) ++entries_.at(key).holders;
  }
}

void MediaKeys::release(std::span<const Key> keys) {
  for (const Key key : keys) {
    if (key >= 0 || --entries_.at(key).holders > 0) continue;
    keys_.erase(entries_.at(key).content);
    entries_.erase(key);
    spare_keys_.push_back(key);
  }
}

}  // namespace sluice
