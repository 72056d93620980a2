#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "cache/cache.h"
#include "engine/options.h"
#include "engine/tiers/disk_tier.h"
#include "engine/tiers/page_memory.h"
#include "engine/tiers/page_store.h"
#include "engine/tiers/restorer.h"

namespace sluice {

// A program's cache, with the tiers in RAM and on disk behind it.
class TieredCache {
 public:
  // The program must outlive it, or be left by `detach`.
  TieredCache(Program& program, const Workload& model, const EngineOptions& options);

  Cache& cache() { return cache_; }

  // Asked before a sequence that reuses the cache is opened: whether it should wait for pages from the disk.
  bool delays(const Prefix& reusable, int length);
  bool is_restoring() const { return restorer_ && restorer_->is_busy(); }

  // Called between steps. It returns whether a restore has ended, and so a waiting sequence may start.
  bool advance_restore(bool may_wait) { return restorer_ && restorer_->advance(may_wait); }
  // Called when no step is in flight. It sends the disk a page that it was too busy for, or waits a moment.
  void catch_up();
  // Starts pinning memory for what the next request may push off the device, so that no stream will wait for that.
  void prepare_memory();

  int64_t ram_bytes() const { return memory_.used_bytes(PageMemory::Use::Kept); }
  int64_t ram_limit() const { return host_bytes_.empty() ? 0 : memory_.kept_limit_bytes(); }

  // With no sequence open: moves the device's pages to RAM, and lets go of the program.
  void detach();
  // Goes on with another program of the same workload.
  void attach(Program& program) { memory_.attach(program); }

 private:
  PageMemory memory_;
  PageStore store_;
  std::unique_ptr<DiskTier> disk_;
  std::vector<int64_t> host_bytes_;  // as Cache::Shape has them
  Cache cache_;
  std::optional<Restorer> restorer_;
  std::vector<int> burst_pages_;  // by pool: how many one request may want at once
  bool is_reused_ = false;
};

}  // namespace sluice
