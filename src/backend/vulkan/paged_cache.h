#pragma once

#include "backend/backend.h"
#include "backend/vulkan/weights/store.h"

namespace sluice::vulkan {

// The plan's slots in device memory, as shaders/cache.glsl reads them.
class PagedCache {
 public:
  PagedCache(const Plan& plan, const Limits& limits, Arena& arena, WeightStore& constants);

  // The shaders' constant 1: 0, unless a slot is too large for one buffer.
  int segment_bytes() const { return static_cast<int>(segment_bytes_); }
  Address address(int slot) const { return slots_[slot].address; }
  // The shaders' number for a format. Throws if they have none.
  static uint32_t format_code(Format format);

  int64_t page_bytes(int pool) const;
  void copy_page(VkCommandBuffer commands, int pool, PageId from, PageId to) const;
  enum class Direction { ToHost, ToDevice };
  void transfer(VkCommandBuffer commands, PageId page, const PagePart& part, Place host, Direction direction) const;

 private:
  struct Slot {
    int pool = 0;
    int64_t page_bytes = 0;
    int64_t segment_pages = 0;
    std::vector<Place> segments;
    Address address = 0;

    Place page(PageId id) const { return segments[id / segment_pages] + id % segment_pages * page_bytes; }
  };

  int64_t segment_bytes_ = 0;
  std::vector<Slot> slots_;
};

}  // namespace sluice::vulkan
