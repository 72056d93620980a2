#include "engine/tiers/tiered_cache.h"

#include <algorithm>
#include <chrono>
#include <thread>

#include "base/arithmetic.h"
#include "base/log.h"
#include "base/machine.h"

namespace sluice {
namespace {

constexpr int64_t kMaxDefaultBudget = 8192 * kMiB;
constexpr int kPointsInABurst = 4;

int64_t ram_budget(const EngineOptions& options) {
  return options.cache_ram.value_or(std::min(usable_memory().free_bytes / 4, kMaxDefaultBudget));
}

int pages_of_a_resume_point(const Retention& retention) {
  return retention.rule == Retention::Rule::Window ? ceil_div(retention.window - 1, kPageTokens) + 1 : 1;
}

// Empty if the budget does not hold one resume point, since no part of one is of any use.
std::vector<int64_t> host_bytes(const PageMemory& memory, const Workload& model, const EngineOptions& options) {
  std::vector<int64_t> bytes;
  int64_t point_bytes = 0;
  for (int pool = 0; pool < std::ssize(model.plan->kept_pools()); ++pool) {
    bytes.push_back(memory.buffer_bytes(pool));
    point_bytes += std::min(pages_of_a_resume_point(model.plan->pools[pool]), model.limits.pages[pool]) * bytes.back();
  }
  const int64_t limit = memory.kept_limit_bytes();
  if (point_bytes <= limit) return bytes;
  if (options.cache_ram != 0) {
    log::warn("no conversation is kept in RAM: one takes at least {} MiB, and --cache-ram leaves {}",
              ceil_div(point_bytes, kMiB), limit / kMiB);
  }
  return {};
}

}  // namespace

TieredCache::TieredCache(Program& program, const Workload& model, const EngineOptions& options)
    : memory_(program, static_cast<int>(model.plan->kept_pools().size()), ram_budget(options),
              options.caches_on_disk()),
      store_(memory_),
      disk_(options.caches_on_disk() ? std::make_unique<DiskTier>(memory_, store_, options) : nullptr),
      host_bytes_(host_bytes(memory_, model, options)),
      cache_({.pools = model.plan->kept_pools(),
              .pages = model.limits.pages,
              .host_bytes = host_bytes_,
              .sequences = model.limits.sequences},
             store_, disk_.get()) {
  if (disk_) restorer_.emplace(cache_, memory_, *disk_);
  for (const Retention& pool : model.plan->kept_pools()) {
    burst_pages_.push_back(pool.rule == Retention::Rule::All ? ceil_div(model.limits.positions, kPageTokens)
                                                             : kPointsInABurst * pages_of_a_resume_point(pool));
  }
}

bool TieredCache::delays(const Prefix& reusable, int length) {
  is_reused_ = true;
  return restorer_ && restorer_->delays(reusable, length);
}

void TieredCache::catch_up() {
  constexpr auto kMoment = std::chrono::milliseconds(1);  // for which a new request may have to wait too
  if (!is_restoring() && cache_.has_backlog() && !cache_.archive_from_backlog()) std::this_thread::sleep_for(kMoment);
}

void TieredCache::prepare_memory() {
  int64_t displaced = 0;
  for (int pool = 0; pool < std::ssize(host_bytes_) && is_reused_; ++pool) {
    displaced += cache_.displaced_by(pool, burst_pages_[pool]) * host_bytes_[pool];
  }
  if (displaced > 0) memory_.prepare(displaced);
}

void TieredCache::detach() {
  while (is_restoring()) restorer_->advance(true);
  cache_.vacate_device();
  if (disk_) disk_->finish_writes();
  memory_.detach();
}

}  // namespace sluice
