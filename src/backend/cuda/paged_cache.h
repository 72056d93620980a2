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
      slots_.push_back({.cache = {.data = arena.take(limits.pages.at(slot.pool) * page_bytes),
                                  .outer_stride = page_bytes,
                                  .head_stride = head_bytes,
                                  .size = slot.width,
                                  .quantized = traits(slot.format).block_weights > 1,
                                  .nibbles = slot.format == Format::Q4_0},
                        .pool = slot.pool});
    }
  }

  const HeadCache& operator[](const CacheView& view) const { return slots_.at(view.slot).cache; }

  void copy_page(cudaStream_t stream, int pool, PageId from, PageId to) const {
    for (const Slot& slot : slots_) {
      if (slot.pool != pool) continue;
      const int64_t bytes = slot.cache.outer_stride;
      check(cudaMemcpyAsync(slot.cache.data + to * bytes, slot.cache.data + from * bytes, bytes,
                            cudaMemcpyDeviceToDevice, stream),
            "copying a cache page");
    }
  }

  int64_t page_bytes(int pool) const {
    int64_t bytes = 0;
    for (const Slot& slot : slots_) bytes += slot.pool == pool ? slot.cache.outer_stride : 0;
    return bytes;
  }

  // To or from page_bytes of pinned memory, where the slots lie one after another.
  void transfer_page(cudaStream_t stream, int pool, PageId page, std::byte* host, cudaMemcpyKind direction) const {
    const bool saving = direction == cudaMemcpyDeviceToHost;
    for (const Slot& slot : slots_) {
      if (slot.pool != pool) continue;
      const int64_t bytes = slot.cache.outer_stride;
      std::byte* device = slot.cache.data + page * bytes;
      check(cudaMemcpyAsync(saving ? host : device, saving ? device : host, bytes, direction, stream),
            "copying a cache page to or from the host");
      host += bytes;
    }
  }

 private:
  struct Slot {
    HeadCache cache;
    int pool;
  };
  std::vector<Slot> slots_;
};

}  // namespace sluice::cuda
