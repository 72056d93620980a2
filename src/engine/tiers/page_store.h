#pragma once

#include <unordered_map>

#include "cache/page_mover.h"
#include "engine/tiers/page_memory.h"

namespace sluice {

// The RAM tier: moves the cache's pages, and owns their copies on the host.
class PageStore final : public PageMover {
 public:
  // The memory must outlive it.
  explicit PageStore(PageMemory& memory) : memory_(memory) {}

  void copy(int pool, PageId from, PageId to) override { memory_.program().copy_page(pool, from, to); }
  std::optional<PageId> save(int pool, PageId from) override;
  void load(PageId host_page, PageId to) override { memory_.load(pages_.at(host_page), to); }
  void discard(PageId host_page) override;

  const PageMemory::Buffer& buffer_of(PageId host_page) const { return pages_.at(host_page); }

 private:
  PageMemory& memory_;
  std::unordered_map<PageId, PageMemory::Buffer> pages_;  // a page's id is that of its first chunk
};

}  // namespace sluice
