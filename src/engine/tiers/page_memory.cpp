#include "engine/tiers/page_memory.h"

#include <algorithm>
#include <utility>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/log.h"
#include "base/machine.h"
#include "base/os/file.h"

namespace sluice {
namespace {

constexpr int64_t kBlockBytes = 64 * kMiB;
constexpr int64_t kMaxBlockChunks = 4096;
constexpr int64_t kChunkAlignment = 256;
constexpr int64_t kMaxTransitBytes = 512 * kMiB;
constexpr int kLeastPagesInTransit = 8;  // of the smallest kind, beside one of the largest

std::vector<int64_t> page_bytes_of(const Program& program, int pools) {
  std::vector<int64_t> bytes(pools);
  for (int pool = 0; pool < pools; ++pool) bytes[pool] = program.page_bytes(pool);
  return bytes;
}

// The smallest page, or a fraction of it if some other page would waste more than an eighth of its room. Unless it is
// tiny, it is whole blocks of the disk, which can then be read straight into it.
int64_t chunk_bytes_for(const std::vector<int64_t>& page_bytes) {
  if (page_bytes.empty()) return kChunkAlignment;
  constexpr int64_t kDiskBlock = os::File::kDirectAlignment;
  for (int64_t parts = 1;; ++parts) {
    const int64_t part = ceil_div(std::ranges::min(page_bytes), parts);
    const int64_t chunk = round_up(part, part >= 8 * kDiskBlock ? kDiskBlock : kChunkAlignment);
    const auto fits = [&](int64_t bytes) { return round_up(bytes, chunk) - bytes <= bytes / 8; };
    if (chunk <= kChunkAlignment || std::ranges::all_of(page_bytes, fits)) return std::max(chunk, kChunkAlignment);
  }
}

}  // namespace

PageMemory::PageMemory(Program& program, int pools, int64_t budget, bool has_transit)
    : program_(&program),
      page_bytes_(page_bytes_of(program, pools)),
      chunk_bytes_(chunk_bytes_for(page_bytes_)),
      block_chunks_(static_cast<int>(std::clamp<int64_t>(kBlockBytes / chunk_bytes_, 1, kMaxBlockChunks))) {
  if (pools == 0) return;
  if (has_transit) {
    const auto [smallest, largest] = std::ranges::minmax(page_bytes_);
    const int64_t least = ceil_div(largest, chunk_bytes_) + kLeastPagesInTransit * ceil_div(smallest, chunk_bytes_);
    in_transit_.limit = std::max(least, std::min(budget / 4, kMaxTransitBytes) / chunk_bytes_);
  }
  kept_.limit = std::max<int64_t>(0, budget / chunk_bytes_ - in_transit_.limit);
  capacity_ = kept_.limit + in_transit_.limit;
  prepare(0);
}

int64_t PageMemory::chunks_of(int pool) const { return ceil_div(page_bytes_[pool], chunk_bytes_); }

int64_t PageMemory::kept_limit_bytes() const {
  const std::lock_guard lock(mutex_);
  return kept_.limit * chunk_bytes_;
}

int64_t PageMemory::used_bytes(Use use) const {
  const std::lock_guard lock(mutex_);
  return share(use).used * chunk_bytes_;
}

void PageMemory::prepare(int64_t bytes) {
  const std::lock_guard lock(mutex_);
  grow_to(kept_.used + ceil_div(bytes, chunk_bytes_) + in_transit_.limit);
}

// With the lock held.
void PageMemory::grow_to(int64_t chunks) {
  wanted_ = std::max(wanted_, std::min(chunks, capacity_));
  if (made_ >= wanted_ || growing_) return;
  grower_.add([this] { grow(); });
  growing_ = true;
}

void PageMemory::grow() {
  std::unique_lock lock(mutex_);
  while (made_ < wanted_) {
    const int64_t chunks = std::min<int64_t>(block_chunks_, capacity_ - made_);
    lock.unlock();
    std::unique_ptr<HostBlock> block = program_->make_host_block(chunks * chunk_bytes_);
    lock.lock();
    if (block) {
      blocks_.push_back({.pinned = std::move(block), .bytes = chunks * chunk_bytes_});
      for (const int64_t end = made_ + chunks; made_ < end; ++made_) free_.insert(free_.end(), static_cast<int>(made_));
    } else {
      log::warn("the host gave only {} MiB for the cache; lower --cache-ram", made_ * chunk_bytes_ / kMiB);
      capacity_ = wanted_ = made_;
      kept_.limit = std::max<int64_t>(0, made_ - in_transit_.limit);
    }
    changed_.notify_all();
  }
  growing_ = false;
}

void PageMemory::stop_growing() {
  {
    const std::lock_guard lock(mutex_);
    wanted_ = 0;
  }
  grower_.finish();
}

std::optional<PageMemory::Buffer> PageMemory::take(int pool, Use use, std::chrono::nanoseconds patience) {
  const int64_t chunks = chunks_of(pool);
  std::unique_lock lock(mutex_);
  const auto is_allowed = [&] { return share(use).used + chunks <= share(use).limit; };
  if (patience.count() > 0) changed_.wait_for(lock, patience, is_allowed);
  if (!is_allowed()) return std::nullopt;
  grow_to(kept_.used + in_transit_.used + chunks);
  changed_.wait(lock, [&] { return std::ssize(free_) >= chunks || made_ == capacity_; });
  if (std::ssize(free_) < chunks) return std::nullopt;

  Buffer buffer{.pool = pool, .use = use};
  while (std::ssize(buffer.chunks) < chunks) buffer.chunks.push_back(free_.extract(free_.begin()).value());
  share(use).used += chunks;
  return buffer;
}

void PageMemory::give_back(const Buffer& buffer) {
  const std::lock_guard lock(mutex_);
  free_.insert(buffer.chunks.begin(), buffer.chunks.end());
  share(buffer.use).used -= std::ssize(buffer.chunks);
  changed_.notify_all();
}

// Chunks that are neighbours in a block make one part.
std::vector<std::pair<HostBlock*, PagePart>> PageMemory::parts(const Buffer& buffer) const {
  const std::lock_guard lock(mutex_);
  std::vector<std::pair<HostBlock*, PagePart>> all;
  int64_t first = 0;
  int last_chunk = 0;
  for (const int chunk : buffer.chunks) {
    const int within = chunk % block_chunks_;
    if (all.empty() || within == 0 || chunk != last_chunk + 1) {
      all.emplace_back(blocks_[chunk / block_chunks_].pinned.get(),
                       PagePart{.pool = buffer.pool, .first = first, .offset = within * chunk_bytes_});
    }
    const int64_t bytes = std::min(chunk_bytes_, page_bytes_[buffer.pool] - first);
    all.back().second.bytes += bytes;
    first += bytes;
    last_chunk = chunk;
  }
  return all;
}

void PageMemory::save(const Buffer& buffer, PageId from) {
  for (const auto& [block, part] : parts(buffer)) block->save(from, part);
}

void PageMemory::load(const Buffer& buffer, PageId to) {
  for (const auto& [block, part] : parts(buffer)) block->load(to, part);
}

void PageMemory::copy(const Buffer& from, const Buffer& to) {
  program_->fence()();
  const std::lock_guard lock(mutex_);
  const auto bytes_of = [&](int chunk) {
    return blocks_[chunk / block_chunks_].pinned->bytes().subspan(chunk % block_chunks_ * chunk_bytes_, chunk_bytes_);
  };
  for (size_t index = 0; index < from.chunks.size(); ++index) {
    std::ranges::copy(bytes_of(from.chunks[index]), bytes_of(to.chunks[index]).begin());
  }
}

std::vector<std::span<std::byte>> PageMemory::pieces(const Buffer& buffer) const {
  std::vector<std::span<std::byte>> all;
  for (const auto& [block, part] : parts(buffer)) all.push_back(block->bytes().subspan(part.offset, part.bytes));
  return all;
}

// A block at a time, so that only one is ever held twice.
void PageMemory::detach() {
  stop_growing();
  program_->fence()();
  int first_chunk = 0;
  for (Block& block : blocks_) {
    const auto free = std::distance(free_.lower_bound(first_chunk), free_.lower_bound(first_chunk + block_chunks_));
    if (free * chunk_bytes_ < block.bytes)
      block.parked.assign(block.pinned->bytes().begin(), block.pinned->bytes().end());
    block.pinned.reset();
    first_chunk += block_chunks_;
  }
  program_ = nullptr;
}

void PageMemory::attach(Program& program) {
  program_ = &program;
  for (Block& block : blocks_) {
    block.pinned = program.make_host_block(block.bytes);
    require(block.pinned != nullptr, "the host has no memory to take back the conversations; lower --cache-ram");
    std::ranges::copy(std::exchange(block.parked, {}), block.pinned->bytes().begin());
  }
}

}  // namespace sluice
