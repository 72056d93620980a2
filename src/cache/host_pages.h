#pragma once

#include <list>
#include <unordered_map>

#include "cache/page_mover.h"
#include "cache/prefix_tree.h"

namespace sluice {

// The pages of all pools that are in RAM, and which of them makes way for the next.
class HostPages {
 public:
  struct Entry {
    PrefixNode* node = nullptr;  // null once it has left the tree
    int pool = 0;
    Worth worth = Worth::None;
    int64_t bytes = 0;
    bool held = false;
    std::list<PageId>::iterator place;  // in its queue, unless it is held
  };

  explicit HostPages(PageMover& mover) : mover_(mover) {}

  void add(PageId page, const Entry& entry);
  // A held page is not given up, and keeps its data until it is released even if it is removed.
  void hold(PageId page);
  void release(PageId page);
  void remove(PageId page);
  void set_worth(PageId page, Worth worth);

  // The page to give up for a new one of this worth and size, or null if the new one should go instead. It is the
  // longest idle of its worth. Spare pages go first while they have more than a quarter of the bytes.
  const Entry* victim(Worth worth, int64_t bytes) const;

  const Entry& at(PageId page) const { return entries_.at(page); }
  int size() const { return static_cast<int>(entries_.size()); }

 private:
  struct Queue {
    std::list<PageId> pages;  // longest idle first
    int64_t bytes = 0;
  };

  Queue& queue_of(const Entry& entry) { return entry.worth == Worth::Key ? key_ : spare_; }

  PageMover& mover_;
  std::unordered_map<PageId, Entry> entries_;
  Queue spare_;
  Queue key_;
};

}  // namespace sluice
