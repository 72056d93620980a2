#pragma once

#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "cache/media_keys.h"
#include "cache/page_mover.h"
#include "plan/retention.h"

namespace sluice {

// What becomes of a page that must leave the device.
enum class Worth : uint8_t {
  None,   // it is dropped
  Spare,  // only an edit would resume from it, so it goes to RAM while there is room
  Key,    // a next turn or a new conversation needs it, so it goes to RAM and to the archive
};

// Where a prompt's pages come from, nearest first.
enum class Tier : uint8_t { Device, Ram, Disk };

// Where a pool keeps a node's page: in either place, in both or nowhere.
struct NodePage {
  PageId device = kNoPage;
  PageId host = kNoPage;
  Worth worth = Worth::None;
  bool restored = false;            // it came from the archive, and no sequence has used it yet
  std::optional<Stamp> in_backlog;  // under this stamp, since the archive was too busy for it

  bool exists() const { return device != kNoPage || host != kNoPage; }
  bool is_within(Tier tier) const {
    if (restored && tier != Tier::Disk) return false;
    return tier == Tier::Device ? device != kNoPage : exists();
  }
};

// The keys of one page. Only a node with a whole page of them has children.
struct PrefixNode {
  int end() const { return begin + static_cast<int>(keys.size()); }

  PrefixNode* parent = nullptr;
  int begin = 0;  // the position of its first key
  std::vector<Key> keys;
  Digest digest{};                                    // that names its pages, if there is an archive
  std::vector<NodePage> pages;                        // one a pool
  std::vector<std::unique_ptr<PrefixNode>> children;  // sorted by their keys, of which none is a prefix of another
  int pins = 0;                                       // sequences that will add their next page below it
};

// A radix tree of the key lists that have been computed, with a page to an edge and a root for each owner.
class PrefixTree {
 public:
  struct Match {
    PrefixNode* node = nullptr;
    int length = 0;  // of the prefix that its keys share with those sought
  };

  PrefixTree() = default;
  PrefixTree(const PrefixTree&) = delete;
  PrefixTree& operator=(const PrefixTree&) = delete;
  ~PrefixTree();

  // Made if need be, and there until it is removed.
  PrefixNode& root(std::string_view owner);
  // Null if the owner has none.
  const PrefixNode* find_root(std::string_view owner) const;
  std::vector<const PrefixNode*> roots() const;
  int owners() const { return static_cast<int>(roots_.size()); }

  MediaKeys& media() { return media_; }
  const MediaKeys& media() const { return media_; }

  // The child that shares the most with `keys`, a page of them at most.
  static Match closest_child(const PrefixNode& parent, std::span<const Key> keys);
  PrefixNode& add(PrefixNode& parent, std::span<const Key> keys, size_t pools);
  void remove(const PrefixNode& leaf);  // which may be a root

 private:
  struct Root : PrefixNode {
    std::string_view owner;  // its key in `roots_`
  };

  std::map<std::string, Root, std::less<>> roots_;
  MediaKeys media_;
};

}  // namespace sluice
