#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <set>
#include <vector>

#include "cache/page_folder.h"
#include "engine/options.h"
#include "engine/tiers/page_memory.h"
#include "engine/tiers/page_store.h"
#include "engine/tiers/workers.h"

namespace sluice {

// The archive on disk. A page is copied to the host in order with the steps, and a thread of its own then writes it.
class DiskTier final : public PageArchive {
 public:
  // The memory and the store must outlive it. It finishes its writes before it ends.
  DiskTier(PageMemory& memory, const PageStore& store, const EngineOptions& options);

  Digest identity() const override { return identity_; }
  bool has(const PageName& name) const override;
  bool keep(const PageName& name, PageSource from, Stamp stamp) override;

  // Any thread may call this. False if the page is gone or damaged, and then `has` no longer says that it is there.
  bool read(const PageName& name, std::span<const std::span<std::byte>> pieces);

  void finish_writes() { writer_.finish(); }

 private:
  using Clock = std::chrono::steady_clock;

  std::optional<PageMemory::Buffer> wait_for_buffer(int pool);
  void write(const PageName& name, std::span<const std::span<std::byte>> pieces, Stamp stamp,
             const Program::Fence& copied);
  void restamp(const PageName& name, Stamp stamp);

  PageMemory& memory_;
  const PageStore& store_;
  const Digest identity_;
  const std::function<void()> check_files_;
  const Clock::duration longest_wait_;
  PageFolder folder_;
  Clock::time_point waits_paid_at_;  // by when the engine's waits for the disk will have been made up for

  mutable std::mutex mutex_;  // guards all below but the writer
  std::condition_variable written_;
  std::set<PageName> known_;  // to be in the folder, unless a process has since deleted them
  std::set<PageName> unwritten_;
  std::set<PageName> unreadable_;  // and yet not deleted
  Clock::time_point resting_until_;
  bool failing_ = false;
  Workers writer_{1};
};

}  // namespace sluice
