#include "backend/cuda/paged_cache.h"

#include <algorithm>
#include <limits>
#include <map>

namespace sluice::cuda {
namespace {

constexpr int64_t kMaxPitch = std::numeric_limits<int32_t>::max();  // of a two-dimensional copy

struct Rows {
  std::byte* data;
  int64_t pitch;
};

void copy_rows(cudaStream_t stream, Rows from, Rows to, int64_t bytes, int64_t rows, cudaMemcpyKind direction) {
  check(rows == 1 ? cudaMemcpyAsync(to.data, from.data, bytes, direction, stream)
                  : cudaMemcpy2DAsync(to.data, to.pitch, from.data, from.pitch, bytes, rows, direction, stream),
        "copying a cache page");
}

}  // namespace

void PagedCache::place_pool(int pool, int pages, Arena& arena) {
  std::map<int64_t, std::vector<HeadCache*>> by_size;
  for (Slot& slot : slots_) {
    if (slot.pool == pool) by_size[slot.cache.outer_stride].push_back(&slot.cache);
  }
  for (const auto& [bytes, caches] : by_size) {
    const int64_t pitch = round_up(pages * bytes, Arena::kAlignment);
    for (HeadCache* cache : caches) {
      cache->data = arena.take(pitch);
      if (cache == caches.front() || pitch > kMaxPitch) stripes_[pool].push_back({cache->data, bytes, pitch, 0});
      ++stripes_[pool].back().slots;
    }
  }
}

int64_t PagedCache::page_bytes(int pool) const {
  int64_t bytes = 0;
  for (const Stripe& stripe : stripes_.at(pool)) bytes += stripe.slots * stripe.bytes;
  return bytes;
}

void PagedCache::copy_page(cudaStream_t stream, int pool, PageId from, PageId to) const {
  for (const auto& [data, bytes, pitch, slots] : stripes_.at(pool)) {
    copy_rows(stream, {data + from * bytes, pitch}, {data + to * bytes, pitch}, bytes, slots, cudaMemcpyDeviceToDevice);
  }
}

// A part may begin and end within a slot, so a stripe takes up to three copies.
void PagedCache::transfer(cudaStream_t stream, PageId page, const PagePart& part, std::byte* host,
                          cudaMemcpyKind direction) const {
  const bool saving = direction == cudaMemcpyDeviceToHost;
  int64_t stripe_begin = 0;
  for (const auto& [data, bytes, pitch, slots] : stripes_.at(part.pool)) {
    const int64_t end = std::min(part.first + part.bytes - stripe_begin, slots * bytes);
    for (int64_t at = std::max<int64_t>(part.first - stripe_begin, 0); at < end;) {
      const int64_t width = std::min(bytes - at % bytes, end - at);
      const int64_t rows = width == bytes ? (end - at) / bytes : 1;
      const Rows on_device{data + at / bytes * pitch + page * bytes + at % bytes, pitch};
      const Rows on_host{host + (stripe_begin + at - part.first), bytes};
      copy_rows(stream, saving ? on_device : on_host, saving ? on_host : on_device, width, rows, direction);
      at += width * rows;
    }
    stripe_begin += slots * bytes;
  }
}

}  // namespace sluice::cuda
