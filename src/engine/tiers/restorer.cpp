#include "engine/tiers/restorer.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "base/log.h"

namespace sluice {

bool Restorer::delays(const Prefix& reusable, int length) {
  if (lacks_memory_) return false;
  if (is_busy()) return cache_.archive_has_more(reusable);
  const std::vector<Cache::Missing> missing = cache_.begin_restore(reusable, length);
  unread_.assign(missing.begin(), missing.end());
  // The largest take longest.
  std::ranges::stable_sort(unread_, std::greater{},
                           [&](const Cache::Missing& page) { return memory_.buffer_bytes(page.name.pool); });
  return is_busy();
}

bool Restorer::advance(bool may_wait) {
  constexpr auto kMoment = std::chrono::milliseconds(1);  // for which a new request may have to wait too
  if (!is_busy()) return false;
  std::unique_lock lock(mutex_);
  if (may_wait) arrived_.wait_for(lock, kMoment, [&] { return !finished_.empty(); });
  const std::vector<Read> finished = std::exchange(finished_, {});
  lock.unlock();

  for (const Read& read : finished) {
    if (read.is_right) {
      memory_.load(read.buffer, read.page.page);
    } else {
      failed_.push_back(read.page);
    }
    memory_.give_back(read.buffer);
    --reading_;
  }
  start_reads();
  if (is_busy()) return false;
  if (!failed_.empty()) log::debug("{} pages of a conversation on disk were gone or damaged", failed_.size());
  cache_.end_restore(std::exchange(failed_, {}));
  return true;
}

void Restorer::start_reads() {
  Program::Fence buffer_is_free;
  for (; !unread_.empty(); unread_.pop_front()) {
    const bool none_in_transit = memory_.used_bytes(PageMemory::Use::InTransit) == 0;
    const auto buffer = memory_.take(unread_.front().name.pool, PageMemory::Use::InTransit);
    if (!buffer) {
      if (!none_in_transit) return;
      log::warn("the host has no memory to read conversations from disk");
      lacks_memory_ = true;
      failed_.insert(failed_.end(), unread_.begin(), unread_.end());
      return unread_.clear();
    }
    if (!buffer_is_free) buffer_is_free = memory_.program().fence();
    readers_.add([this, read = Read{unread_.front(), *buffer}, buffer_is_free] { run(read, buffer_is_free); });
    ++reading_;
  }
}

void Restorer::run(Read read, const Program::Fence& buffer_is_free) {
  try {
    buffer_is_free();
    read.is_right = disk_.read(read.page.name, memory_.pieces(read.buffer));
  } catch (const std::exception&) {  // the device has failed, which the engine's thread learns for itself
  }
  const std::lock_guard lock(mutex_);
  finished_.push_back(std::move(read));
  arrived_.notify_one();
}

}  // namespace sluice
