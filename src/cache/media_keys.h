#pragma once

#include <map>
#include <utility>
#include <vector>

#include "cache/prefix.h"

namespace sluice {

// What the prefix tree has for a position: its token, or a negative number that stands for its media.
using Key = int32_t;

// Interns media, so that a key stays as small as a token. An entry lasts while anything holds its key.
class MediaKeys {
 public:
  // Media without an entry get a key that nothing in the tree has.
  std::vector<Key> keys_of(const Prefix& prefix) const;

  // Holds the key that it returns.
  Key intern(const Media& media);
  // These pass over tokens.
  void hold(std::span<const Key> keys);
  void release(std::span<const Key> keys);

  int size() const { return static_cast<int>(keys_.size()); }

 private:
  using Content = std::pair<Digest, int>;  // with its count of positions

  struct Entry {
    Content content;
    int holders = 0;
  };

  std::map<Content, Key> keys_;
  std::map<Key, Entry> entries_;
  std::vector<Key> spare_keys_;
};

}  // namespace sluice
