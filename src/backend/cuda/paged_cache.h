#pragma once

#include <vector>

#include "backend/backend.h"
#include "backend/cuda/arena.h"
#include "backend/cuda/device/runtime.h"
#include "backend/cuda/ops/kv.h"

namespace sluice::cuda {

// The device memory of a plan's cache slots.
class PagedCache {
 public:
  PagedCache(const Plan& plan, const Limits& limits, Arena& arena) {
    for (const CacheSlot& slot : plan.slots) {
      const int positions = plan.pools.at(slot.pool).rule == Retention::Rule::State ? 1 : kPageTokens;
      const int64_t head_bytes = positions * stored_bytes(slot.format, slot.width);
      const int64_t page_bytes = slot.heads * head_bytes;
      slots_.push_back({.cache = {.outer_stride = page_bytes,
                                  .head_stride = head_bytes,
                                  .size = slot.width,
                                  .quantized = traits(slot.format).block_weights > 1,
                                  .nibbles = slot.format == Format::Q4_0},
                        .pool = slot.pool});
    }
    stripes_.resize(plan.pools.size());
    for (int pool = 0; pool < std::ssize(plan.pools); ++pool) place_pool(pool, limits.pages.at(pool), arena);
  }

  const HeadCache& operator[](const CacheView& view) const { return slots_.at(view.slot).cache; }

  int64_t page_bytes(int pool) const;
  void copy_page(cudaStream_t stream, int pool, PageId from, PageId to) const;
  // To or from pinned memory.
  void transfer(cudaStream_t stream, PageId page, const PagePart& part, std::byte* host,
                cudaMemcpyKind direction) const;

 private:
  struct Slot {
    HeadCache cache;
    int pool;
  };

  // Slots of one pool and one size, evenly spaced, so that one call copies a page of them all. Outside the device a
  // page is its stripes end to end.
  struct Stripe {
    std::byte* data;
    int64_t bytes;  // of a page of one slot
    int64_t pitch;  // from one slot to the next
    int64_t slots;
  };

  void place_pool(int pool, int pages, Arena& arena);

  std::vector<Slot> slots_;
  std::vector<std::vector<Stripe>> stripes_;  // by pool
};

}  // namespace sluice::cuda
