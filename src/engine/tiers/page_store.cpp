#include "engine/tiers/page_store.h"

#include <utility>

namespace sluice {

std::optional<PageId> PageStore::save(int pool, PageId from) {
  std::optional<PageMemory::Buffer> buffer = memory_.take(pool, PageMemory::Use::Kept);
  if (!buffer) return std::nullopt;
  memory_.save(*buffer, from);
  const PageId page = buffer->chunks.front();
  pages_.emplace(page, std::move(*buffer));
  return page;
}

void PageStore::discard(PageId host_page) { memory_.give_back(pages_.extract(host_page).mapped()); }

}  // namespace sluice
