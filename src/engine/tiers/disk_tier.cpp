#include "engine/tiers/disk_tier.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "base/os/signals.h"

namespace sluice {
namespace {

using namespace std::chrono_literals;

// When the disk falls behind, pages wait in the cache's backlog. With no RAM to hold them they might not last, so then
// the engine waits for the disk, but in the long run for only 1/50 of its time.
constexpr int kTimePerWait = 50;

constexpr auto kRestAfterFailure = 10s;
constexpr size_t kMaxQueuedStamps = 1 << 16;
constexpr size_t kMaxKnownPages = 1 << 20;

}  // namespace

DiskTier::DiskTier(PageMemory& memory, const PageStore& store, const EngineOptions& options)
    : memory_(memory),
      store_(store),
      identity_(options.cache_identity),
      check_files_(options.check_files),
      longest_wait_(options.longest_disk_wait),
      folder_(options.cache_dir, options.cache_disk),
      waits_paid_at_(Clock::now()) {}

bool DiskTier::has(const PageName& name) const {
  {
    const std::lock_guard lock(mutex_);
    if (unwritten_.contains(name)) return true;
    if (unreadable_.contains(name)) return false;
  }
  return folder_.has(name);
}

bool DiskTier::keep(const PageName& name, PageSource from, Stamp stamp) {
  std::unique_lock lock(mutex_);
  const bool is_written = known_.contains(name) && folder_.has(name);
  if ((from.device == kNoPage && from.host == kNoPage) || is_written || unwritten_.contains(name)) {
    if (writer_.unfinished() < kMaxQueuedStamps) writer_.add([this, name, stamp] { restamp(name, stamp); });
    return true;
  }
  if (failing_ && Clock::now() < resting_until_) return true;
  lock.unlock();

  const bool none_in_transit = memory_.used_bytes(PageMemory::Use::InTransit) == 0;
  const std::optional<PageMemory::Buffer> buffer = wait_for_buffer(name.pool);
  if (!buffer) return none_in_transit;  // and then there will never be room
  Program::Fence copied;
  try {
    if (from.device != kNoPage) {
      memory_.save(*buffer, from.device);
    } else {
      memory_.copy(store_.buffer_of(from.host), *buffer);
    }
    copied = memory_.program().fence();
  } catch (
      const Error&) {  // the device has failed, which its next step tells; the sequence must still be able to close
    memory_.give_back(*buffer);
    return true;
  }
  lock.lock();
  unwritten_.insert(name);
  writer_.add([this, name, stamp, buffer, copied] {
    write(name, memory_.pieces(*buffer), stamp, copied);
    memory_.give_back(*buffer);
  });
  return true;
}

std::optional<PageMemory::Buffer> DiskTier::wait_for_buffer(int pool) {
  const bool has_ram = memory_.kept_limit_bytes() > 0;
  if (auto buffer = memory_.take(pool, PageMemory::Use::InTransit); buffer || has_ram) return buffer;
  if (writer_.unfinished() == 0) return memory_.take(pool, PageMemory::Use::InTransit);
  const Clock::time_point begun = Clock::now();
  waits_paid_at_ = std::max(waits_paid_at_, begun);
  auto buffer = memory_.take(pool, PageMemory::Use::InTransit, longest_wait_ - (waits_paid_at_ - begun) / kTimePerWait);
  waits_paid_at_ += (Clock::now() - begun) * kTimePerWait;
  return buffer;
}

void DiskTier::write(const PageName& name, std::span<const std::span<std::byte>> pieces, Stamp stamp,
                     const Program::Fence& copied) {
  bool is_there = false;
  std::optional<std::string> failure;
  os::survive_file_size_limit();
  try {
    copied();
    check_files_();  // or the page may be of other weights than its name says
    is_there = folder_.write(name, pieces, stamp);
  } catch (const std::exception& error) {
    failure = error.what();
  }

  const std::lock_guard lock(mutex_);
  if (failure) {
    if (!failing_) log::warn("conversations are not being saved to {}: {}", folder_.path().string(), *failure);
    resting_until_ = Clock::now() + kRestAfterFailure;
  }
  failing_ = failure.has_value();
  if (is_there) {
    if (known_.size() >= kMaxKnownPages) known_.clear();
    known_.insert(name);
    unreadable_.erase(name);
  }
  unwritten_.erase(name);
  written_.notify_all();
}

void DiskTier::restamp(const PageName& name, Stamp stamp) {
  if (folder_.restamp(name, stamp)) return;
  const std::lock_guard lock(mutex_);
  known_.erase(name);
}

bool DiskTier::read(const PageName& name, std::span<const std::span<std::byte>> pieces) {
  std::unique_lock lock(mutex_);
  written_.wait(lock, [&] { return !unwritten_.contains(name); });
  lock.unlock();
  const bool is_right = folder_.read(name, pieces);
  const bool is_stuck = !is_right && folder_.has(name);
  lock.lock();
  if (is_right) {
    known_.insert(name);
  } else {
    known_.erase(name);
  }
  if (is_stuck) unreadable_.insert(name);
  return is_right;
}

}  // namespace sluice
