// The part of the cache that makes room, on the device and on the host.

#include <algorithm>
#include <utility>

#include "cache/cache.h"

namespace sluice {
namespace {

// A conversation's first resume points serve others with its system message, and its last serve its own next turn.
constexpr int kKeyPointsAtEachEnd = 2;

}  // namespace

PageId Cache::allocate(int pool) {
  while (pools_[pool].pages.free() == 0) evict(pool, pools_[pool].pages.longest_idle());
  return pools_[pool].pages.take();
}

void Cache::vacate_device() {
  for (int pool = 0; pool < std::ssize(pools_); ++pool) {
    while (pools_[pool].pages.idle() > 0) evict(pool, pools_[pool].pages.longest_idle());
  }
}

// Takes a page out of the tree. If the host must make room first, it does only that, since the page itself may go with
// what is given up.
void Cache::evict(int pool, PageId on_device) {
  PagePool& pages = pools_[pool].pages;
  PrefixNode& node = *pages.node(on_device);
  NodePage& page = node.pages[pool];
  const int64_t bytes = pools_[pool].host_bytes;
  if (page.host != kNoPage) {
    host_pages_.set_worth(page.host, page.worth);  // it is as good as saved now
  } else if (page.worth != Worth::None && bytes > 0) {
    if (const std::optional<PageId> saved = mover_.save(pool, page.device)) {
      page.host = *saved;
      host_pages_.add(page.host, {.node = &node, .pool = pool, .worth = page.worth, .bytes = bytes});
    } else if (const HostPages::Entry* victim = host_pages_.victim(page.worth, bytes)) {
      return evict_from_host(victim->pool, *victim->node);
    }
  }
  pages.unindex(std::exchange(page.device, kNoPage));
  drop_if_useless(pool, node);
}

void Cache::evict_from_host(int pool, PrefixNode& node) {
  host_pages_.remove(std::exchange(node.pages[pool].host, kNoPage));
  drop_if_useless(pool, node);
}

// Without a page that keeps all positions, the node's others are of no use, and nor is any node below it.
void Cache::drop_if_useless(int pool, PrefixNode& node) {
  if (!pools_[pool].keeps_all() || node.pages[pool].exists()) return prune(&node);
  PrefixNode* const parent = node.parent;
  for (PrefixNode* next = &node; next != parent;) {
    while (!next->children.empty()) next = next->children.back().get();
    forget(*std::exchange(next, next->parent));
  }
  prune(parent);
}

void Cache::set_worth(NodePage& page, Worth worth) {
  if (std::exchange(page.worth, worth) != worth && page.host != kNoPage) host_pages_.set_worth(page.host, worth);
}

void Cache::mark_for_saving(PrefixNode& node, std::span<const int> resume_points) {
  const int count = static_cast<int>(resume_points.size());
  for (size_t index = 0; index < pools_.size(); ++index) {
    const Pool& pool = pools_[index];
    NodePage& page = node.pages[index];
    for (int point = 0; point < count && page.worth != Worth::Key; ++point) {
      if (!pool.keeps_all() && !pool.resumes_from(node, resume_points[point])) continue;
      const bool is_key = point < kKeyPointsAtEachEnd || point >= count - kKeyPointsAtEachEnd;
      set_worth(page, is_key ? Worth::Key : Worth::Spare);
    }
  }
}

// Where a conversation has gone on, the ends of its earlier turns are needed only for edits.
void Cache::demote_passed_points(const OpenSequence& open, PrefixNode& node) {
  for (int pool = 0; pool < std::ssize(pools_); ++pool) {
    if (pools_[pool].keeps_all() || node.pages[pool].worth != Worth::Key) continue;
    if (pools_[pool].resumes_from(node, open.committed)) continue;
    set_worth(node.pages[pool], Worth::Spare);
    archive_page(open, node, pool);
  }
}

void Cache::forget(PrefixNode& leaf) {
  for (int pool = 0; pool < std::ssize(leaf.pages); ++pool) {
    leave_backlog(leaf, pool);
    const NodePage& page = leaf.pages[pool];
    if (page.device != kNoPage) pools_[pool].pages.unindex(page.device);
    if (page.host != kNoPage) host_pages_.remove(page.host);
  }
  tree_.remove(leaf);
}

// A node without pages, such as a root, stays only while it leads to one that has some.
void Cache::prune(PrefixNode* node) {
  while (node != nullptr && node->children.empty() && node->pins == 0 &&
         std::ranges::none_of(node->pages, &NodePage::exists)) {
    forget(*std::exchange(node, node->parent));
  }
}

}  // namespace sluice
