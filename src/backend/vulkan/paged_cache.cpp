#include "backend/vulkan/paged_cache.h"

#include <algorithm>

#include "base/error.h"

namespace sluice::vulkan {
namespace {

int64_t bytes_of_page(const Plan& plan, const CacheSlot& slot) {
  const int64_t elements = int64_t{slot.heads} * slot.width;
  if (plan.pools[slot.pool].rule == Retention::Rule::State) return 4 * elements;
  if (slot.format == Format::Q8_0) return kPageTokens * (elements + elements / 8);
  if (slot.format == Format::Q4_0) return kPageTokens * (elements / 2 + elements / 8);
  return kPageTokens * 2 * elements;
}

}  // namespace

PagedCache::PagedCache(const Plan& plan, const Limits& limits, Arena& arena, WeightStore& constants) {
  for (const CacheSlot& slot : plan.slots) {
    slots_.push_back({.pool = slot.pool, .page_bytes = bytes_of_page(plan, slot)});
    if (slots_.back().page_bytes * limits.pages[slot.pool] > arena.largest())
      segment_bytes_ = std::min<int64_t>(arena.largest(), 1 << 30);
  }
  for (Slot& slot : slots_) {
    const int64_t pages = std::max(limits.pages[slot.pool], 1);
    slot.segment_pages = segment_bytes_ == 0 ? pages : segment_bytes_ / slot.page_bytes;
    require(slot.segment_pages > 0, "a page of the cache is larger than the Vulkan device's buffers");
    std::vector<Address> addresses;
    for (int64_t first = 0; first < pages; first += slot.segment_pages) {
      slot.segments.push_back(arena.take(std::min(slot.segment_pages, pages - first) * slot.page_bytes));
      addresses.push_back(slot.segments.back().address);
    }
    slot.address = segment_bytes_ == 0 ? addresses.front() : constants.put(addresses);
  }
}

uint32_t PagedCache::format_code(Format format) {
  constexpr std::array kFormats{Format::F16, Format::BF16, Format::Q8_0, Format::Q4_0};
  const auto* found = std::ranges::find(kFormats, format);
  require(found != kFormats.end(), "the cache cannot be {}; use f16, bf16, q8_0 or q4_0", traits(format).name);
  return found - kFormats.begin();
}

int64_t PagedCache::page_bytes(int pool) const {
  int64_t bytes = 0;
  for (const Slot& slot : slots_) bytes += slot.pool == pool ? slot.page_bytes : 0;
  return bytes;
}

void PagedCache::copy_page(VkCommandBuffer commands, int pool, PageId from, PageId to) const {
  for (const Slot& slot : slots_) {
    if (slot.pool == pool && from != to) copy(commands, slot.page(from), slot.page(to), slot.page_bytes);
  }
}

void PagedCache::transfer(VkCommandBuffer commands, PageId page, const PagePart& part, Place host,
                          Direction direction) const {
  int64_t slot_begin = 0;
  for (const Slot& slot : slots_) {
    if (slot.pool != part.pool) continue;
    const int64_t begin = std::max(part.first, slot_begin);
    const int64_t end = std::min(part.first + part.bytes, slot_begin + slot.page_bytes);
    const Place on_device = slot.page(page) + (begin - slot_begin);
    const Place on_host = host + (begin - part.first);
    if (begin < end && direction == Direction::ToHost) copy(commands, on_device, on_host, end - begin);
    if (begin < end && direction == Direction::ToDevice) copy(commands, on_host, on_device, end - begin);
    slot_begin += slot.page_bytes;
  }
}

}  // namespace sluice::vulkan
