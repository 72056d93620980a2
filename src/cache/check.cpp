// The cache's integrity check.

#include <algorithm>

#include "base/arithmetic.h"
#include "base/error.h"
#include "cache/cache.h"

namespace sluice {

void Cache::check() const {
  for (size_t index = 0; index < pools_.size(); ++index) {
    const PagePool& pages = pools_[index].pages;
    pages.check();
    std::vector<int> holders(pages.size());
    for (const OpenSequence& open : sequences_) {
      if (open.node == nullptr) continue;
      for (const PageId page : open.holdings[index].table) {
        if (page != kNoPage) ++holders.at(page);
      }
    }
    for (PageId page = 0; page < pages.size(); ++page) {
      require(holders[page] == pages.holders(page), "page {} of pool {} has {} holders but counts {}", page, index,
              holders[page], pages.holders(page));
    }
  }
  for (const OpenSequence& open : std::span(sequences_).first(sequences_.size() - 1)) {
    if (open.node != nullptr) check_sequence(open);
  }
  check_tree();
}

void Cache::check_sequence(const OpenSequence& open) const {
  require(open.step_ends.front() == open.committed && std::ranges::is_sorted(open.step_ends),
          "a sequence's steps are out of order");
  for (size_t index = 0; index < pools_.size(); ++index) {
    const Pool& pool = pools_[index];
    const std::vector<PageId>& table = open.holdings[index].table;
    if (pool.is_state()) {
      require(table.size() == open.step_ends.size(), "a sequence lacks the state of a step");
      continue;
    }
    require(std::ssize(table) >= ceil_div(open.step_ends.back(), kPageTokens), "a sequence lacks pages for a step");
    for (int page = 0; page < std::ssize(table); ++page) {
      require((table[page] == kNoPage) == (page < pool.first_page(open.committed)),
              "a sequence's pages in pool {} are not those of its window", index);
      require(page < open.committed / kPageTokens || pool.pages.holders(table[page]) == 1,
              "a sequence would write page {} of pool {}, which it shares", table[page], index);
    }
  }
}

void Cache::check_tree() const {
  std::vector<int> in_tree(pools_.size());
  int on_host = 0;
  for (std::vector<const PrefixNode*> unvisited = tree_.roots(); !unvisited.empty();) {
    const PrefixNode& node = *unvisited.back();
    unvisited.pop_back();
    require(node.pins == std::ranges::count(sequences_, &node, &OpenSequence::node), "a node's pins are miscounted");
    const PrefixNode* before = nullptr;
    for (const auto& child : node.children) {
      require(child->parent == &node && child->begin == node.end(), "a node has the wrong parent");
      if (before != nullptr) {
        const auto [left, right] = std::ranges::mismatch(before->keys, child->keys);
        require(left != before->keys.end() && right != child->keys.end() && *left < *right,
                "a node's children are out of order, or one begins with another");
      }
      unvisited.push_back(before = child.get());
    }
    if (node.parent == nullptr) {
      require(!node.children.empty() || node.pins > 0, "the root of an owner with nothing cached was not pruned");
      continue;
    }

    require(node.children.empty() || node.keys.size() == kPageTokens, "part of a page has children");
    bool useful = !node.children.empty() || node.pins > 0;
    for (size_t pool = 0; pool < pools_.size(); ++pool) {
      const NodePage& page = node.pages[pool];
      require(page.device == kNoPage || pools_[pool].pages.node(page.device) == &node,
              "a node and pool {} disagree about its page", pool);
      if (page.host != kNoPage) {
        const HostPages::Entry& entry = host_pages_.at(page.host);
        require(entry.node == &node && entry.worth == page.worth && !entry.held,
                "a node and the host disagree about its page of pool {}", pool);
        ++on_host;
      }
      if (pools_[pool].keeps_all()) {
        require((page.device == kNoPage) != (page.host == kNoPage), "a page of pool {} is not in just one place", pool);
        require(page.device == kNoPage || node.begin == 0 || node.parent->pages[pool].device != kNoPage,
                "a page of pool {} left the device before one that follows it", pool);
      }
      useful = useful || page.exists();
      in_tree[pool] += static_cast<int>(page.device != kNoPage);
    }
    require(useful, "a node without pages was not pruned");
  }
  require(on_host == host_pages_.size(), "the host has a page whose node is gone");
  for (size_t pool = 0; pool < pools_.size(); ++pool) {
    const PagePool& pages = pools_[pool].pages;
    for (PageId page = 0; page < pages.size(); ++page) in_tree[pool] -= static_cast<int>(pages.node(page) != nullptr);
    require(in_tree[pool] == 0, "pool {} has a page whose node is gone", pool);
  }
}

}  // namespace sluice
