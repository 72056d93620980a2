#pragma once

#include <bit>
#include <cstdint>
#include <limits>
#include <vector>

#include "base/error.h"

namespace sluice {

// Finds an entry of an array by its key, at eight bytes an entry. The keys stay in the array: a lookup is given a key's
// hash, and a test of whether entry i has that key.
class HashIndex {
 public:
  static constexpr int kAbsent = -1;

  explicit HashIndex(size_t entries = 0) {
    require(entries < std::numeric_limits<int>::max(), "the tokenizer has {} tokens or merges, which is too many",
            entries);
    slots_.resize(2 * entries + 1);
    entry_mask_ = std::bit_ceil(static_cast<uint32_t>(entries + 1)) - 1;
  }

  int find(uint64_t hash, const auto& has_key) const { return entry_in(slots_[slot_for(hash, has_key)]); }

  // Takes the place of any entry with the same key.
  void set(uint64_t hash, const auto& has_key, int entry) { slots_[slot_for(hash, has_key)] = tag(hash) | (entry + 1); }

 private:
  uint32_t tag(uint64_t hash) const { return static_cast<uint32_t>(hash) & ~entry_mask_; }
  int entry_in(uint32_t slot) const { return static_cast<int>(slot & entry_mask_) - 1; }

  size_t slot_for(uint64_t hash, const auto& has_key) const {
    for (size_t at = (hash >> 32) * slots_.size() >> 32;; at = at + 1 == slots_.size() ? 0 : at + 1) {
      const uint32_t slot = slots_[at];
      if (slot == 0 || (tag(slot) == tag(hash) && has_key(entry_in(slot)))) return at;
    }
  }

  // Open addressing, at most half full. A slot has its entry plus one, and in the bits left over a part of its hash,
  // so that a lookup seldom reads another key's entry.
  std::vector<uint32_t> slots_;
  uint32_t entry_mask_;
};

}  // namespace sluice
