// The part of the cache that makes room, on the device and on the host.

#include <algorithm>
#include <utility>

#include "cache/cache.h"

namespace sluice {

PageId Cache::allocate(int pool) {
  PagePool& pages = pools_[pool].pages;
  if (pages.free() == 0) {
    PrefixNode* node = pages.node(pages.longest_idle());
    if (pools_[pool].keeps_all()) {  // without this page, the node's others are of no use
      forget(*std::exchange(node, node->parent));
    } else {
      if (node->pages[pool].worth_saving) save(pool, *node);
      pages.unindex(std::exchange(node->pages[pool].device, kNoPage));
    }
    prune(node);
  }
  return pages.take();
}

void Cache::mark_for_saving(PrefixNode& node, std::span<const int> resume_points) const {
  for (size_t index = 0; index < pools_.size(); ++index) {
    const Pool& pool = pools_[index];
    if (pool.host_pages.size() == 0) continue;
    const auto needs_it = [&](int point) { return pool.resumes_from(node, point); };
    if (std::ranges::any_of(resume_points, needs_it)) node.pages[index].worth_saving = true;
  }
}

// The host gives up its longest idle page if it must. If it has none, nothing is saved.
void Cache::save(int pool, PrefixNode& node) {
  PagePool& host_pages = pools_[pool].host_pages;
  NodePage& page = node.pages[pool];
  if (page.host != kNoPage) {  // it is as good as saved now
    host_pages.hold(page.host);
    return host_pages.release(page.host);
  }
  const auto save_in_free_page = [&] {
    const PageId target = host_pages.take();
    if (mover_.save(pool, page.device, target)) host_pages.index(page.host = target, &node);
    host_pages.release(target);
  };
  if (host_pages.free() > 0) save_in_free_page();
  if (page.host != kNoPage || host_pages.idle() == 0) return;
  PrefixNode* loser = host_pages.node(host_pages.longest_idle());
  host_pages.unindex(std::exchange(loser->pages[pool].host, kNoPage));
  prune(loser);
  save_in_free_page();
}

void Cache::forget(PrefixNode& leaf) {
  for (size_t pool = 0; pool < pools_.size(); ++pool) {
    const NodePage& page = leaf.pages[pool];
    if (page.device != kNoPage) pools_[pool].pages.unindex(page.device);
    if (page.host != kNoPage) pools_[pool].host_pages.unindex(page.host);
  }
  tree_.remove(leaf);
}

// A node without pages, such as a root, stays only while it leads to one that has some.
void Cache::prune(PrefixNode* node) {
  while (node != nullptr && node->children.empty() && node->pins == 0 &&
         std::ranges::none_of(node->pages, &NodePage::exists)) {
    tree_.remove(*std::exchange(node, node->parent));
  }
}

}  // namespace sluice
