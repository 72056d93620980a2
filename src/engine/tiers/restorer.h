#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <vector>

#include "cache/cache.h"
#include "engine/tiers/disk_tier.h"

namespace sluice {

// Brings one conversation at a time from the disk to the device, while other sequences go on. Threads read and check
// its pages, and the engine's thread queues the copy of each as it arrives.
class Restorer {
 public:
  // All three must outlive it.
  Restorer(Cache& cache, PageMemory& memory, DiskTier& disk) : cache_(cache), memory_(memory), disk_(disk) {}

  // Whether a sequence should wait, because the disk has more of its prompt. It starts on that if it is free.
  bool delays(const Prefix& reusable, int length);

  bool is_busy() const { return !unread_.empty() || reading_ > 0; }
  // Takes in what has been read, or with `may_wait` what is read within a moment. Returns whether the restore ended.
  bool advance(bool may_wait);

 private:
  struct Read {
    Cache::Missing page;
    PageMemory::Buffer buffer;
    bool is_right = false;
  };

  static constexpr int kReaders = 16;  // an SSD reaches its speed only with several reads at once

  void start_reads();
  void run(Read read, const Program::Fence& buffer_is_free);

  Cache& cache_;
  PageMemory& memory_;
  DiskTier& disk_;
  std::deque<Cache::Missing> unread_;
  int reading_ = 0;
  std::vector<Cache::Missing> failed_;
  bool lacks_memory_ = false;

  std::mutex mutex_;
  std::condition_variable arrived_;
  std::vector<Read> finished_;  // under the mutex
  Workers readers_{kReaders};
};

}  // namespace sluice
