#pragma once

#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <span>
#include <vector>

#include "backend/backend.h"
#include "engine/tiers/workers.h"

namespace sluice {

// The host's room for pages. Pinning memory is slow, so it comes in large blocks, from a thread of its own, and is
// kept. Blocks are cut into equal chunks, and a page takes any of those, so pools of every size share one budget.
class PageMemory {
 public:
  enum class Use { Kept, InTransit };  // in the RAM tier, or on its way to or from the disk

  // Room for one page.
  struct Buffer {
    int pool = 0;
    Use use = Use::Kept;
    std::vector<int> chunks;
  };

  // Pages in transit get a share of the budget, and at least enough for the largest page even where that is more.
  PageMemory(Program& program, int pools, int64_t budget, bool has_transit);
  ~PageMemory() { stop_growing(); }

  // What a page of the pool takes here.
  int64_t buffer_bytes(int pool) const { return chunks_of(pool) * chunk_bytes_; }
  int64_t kept_limit_bytes() const;
  int64_t used_bytes(Use use) const;

  // Starts making memory ready, so that this much more can be kept without a wait.
  void prepare(int64_t bytes);

  // None if the use has had its share, and nothing was given back within `patience`.
  std::optional<Buffer> take(int pool, Use use, std::chrono::nanoseconds patience = {});
  // Any thread may call this. Copies of the buffer may still be queued.
  void give_back(const Buffer& buffer);

  void save(const Buffer& buffer, PageId from);
  void load(const Buffer& buffer, PageId to);
  // Between two buffers of one pool. It waits for the device.
  void copy(const Buffer& from, const Buffer& to);
  // The page's bytes, which the host may touch only after a fence.
  std::vector<std::span<std::byte>> pieces(const Buffer& buffer) const;
  Program& program() const { return *program_; }

  // Moves what is kept to plain memory, so that the program may end; and back, for another of the same workload.
  void detach();
  void attach(Program& program);

 private:
  struct Share {
    int64_t limit = 0;  // in chunks
    int64_t used = 0;
  };

  struct Block {
    std::unique_ptr<HostBlock> pinned;
    int64_t bytes = 0;
    std::vector<std::byte> parked;  // while it is detached, unless none of it is in use
  };

  int64_t chunks_of(int pool) const;
  Share& share(Use use) { return use == Use::Kept ? kept_ : in_transit_; }
  const Share& share(Use use) const { return use == Use::Kept ? kept_ : in_transit_; }
  std::vector<std::pair<HostBlock*, PagePart>> parts(const Buffer& buffer) const;
  void grow_to(int64_t chunks);
  void grow();
  void stop_growing();

  Program* program_;
  std::vector<int64_t> page_bytes_;  // by pool
  int64_t chunk_bytes_;
  int block_chunks_;

  mutable std::mutex mutex_;  // guards all below
  std::condition_variable changed_;
  Share kept_;
  Share in_transit_;
  std::vector<Block> blocks_;
  std::set<int> free_;    // the lowest go first, so that a page's chunks tend to be neighbours
  int64_t capacity_ = 0;  // in chunks, as are the next two
  int64_t made_ = 0;
  int64_t wanted_ = 0;
  bool growing_ = false;
  Workers grower_{1};
};

}  // namespace sluice
