#include "backend/split/page_staging.h"

#include <algorithm>
#include <functional>
#include <new>
#include <utility>

namespace sluice::split {
namespace {

// A lane that is full waits for its card, so it holds the pages of a chunk or two.
constexpr int64_t kPagesInALane = 32;
constexpr int64_t kMostLaneBytes = 64 << 20;

bool overlap(std::span<const std::byte> one, std::span<const std::byte> other) {
  return std::less{}(one.data(), other.data() + other.size()) && std::less{}(other.data(), one.data() + one.size());
}

}  // namespace

class PageStaging::Block final : public HostBlock {
 public:
  Block(PageStaging& staging, int64_t bytes)
      : staging_(staging), memory_(std::make_unique<std::byte[]>(bytes)), size_(bytes) {}
  ~Block() override { staging_.forget(bytes()); }

  std::span<std::byte> bytes() const override { return {memory_.get(), size_}; }
  void save(PageId from, const PagePart& part) override { staging_.save(from, part, home_of(part)); }
  void load(PageId to, const PagePart& part) override { staging_.load(to, part, home_of(part)); }

 private:
  std::span<std::byte> home_of(const PagePart& part) const {
    require(part.first >= 0 && part.offset >= 0 && part.bytes > 0 &&
                part.first + part.bytes <= staging_.page_bytes(part.pool) &&
                part.offset + part.bytes <= std::ssize(bytes()),
            "a copy of {} bytes reaches outside its page or its block", part.bytes);
    return bytes().subspan(part.offset, part.bytes);
  }

  PageStaging& staging_;
  std::unique_ptr<std::byte[]> memory_;
  size_t size_;
};

PageStaging::PageStaging(std::span<const Part> parts) {
  for (const Part& part : parts) {
    int64_t bytes = 0;
    for (int pool = 0; pool < std::ssize(part.cut.plan.pools); ++pool)
      bytes += kPagesInALane * part.program->page_bytes(pool);
    bytes = std::min(bytes, kMostLaneBytes);
    lanes_.push_back({&part, bytes > 0 ? part.program->make_host_block(bytes) : nullptr});
    require(bytes == 0 || lanes_.back().block, "the host has no memory for the cache pages of {}", part.name);
  }
}

int64_t PageStaging::page_bytes(int pool) const {
  int64_t bytes = 0;
  for (const Lane& lane : lanes_) bytes += lane.part->program->page_bytes(pool);
  return bytes;
}

std::unique_ptr<HostBlock> PageStaging::make_block(int64_t bytes) try {
  return std::make_unique<Block>(*this, bytes);
} catch (const std::bad_alloc&) {
  return nullptr;
}

void PageStaging::for_each_piece(const PagePart& part, std::span<std::byte> home, const auto& copy) {
  int64_t lane_begin = 0;  // within the whole page
  for (Lane& lane : lanes_) {
    const int64_t lane_end = lane_begin + lane.part->program->page_bytes(part.pool);
    const int64_t end = std::min(part.first + part.bytes, lane_end);
    for (int64_t at = std::max(part.first, lane_begin); at < end;) {
      const int64_t room = std::ssize(lane.block->bytes());
      if (lane.used == room) settle();
      const int64_t bytes = std::min(end - at, room - lane.used);
      const PagePart piece{.pool = part.pool, .first = at - lane_begin, .bytes = bytes, .offset = lane.used};
      lane.part->naming_failure([&] { copy(lane, piece, home.subspan(at - part.first, bytes)); });
      lane.used += bytes;
      at += bytes;
    }
    lane_begin = lane_end;
  }
}

void PageStaging::save(PageId from, const PagePart& part, std::span<std::byte> home) {
  for_each_piece(part, home, [&](Lane& lane, const PagePart& piece, std::span<std::byte> own) {
    lane.block->save(from, piece);
    const std::lock_guard lock(mutex_);
    arrivals_.push_back({saves_++, lane.block->bytes().subspan(piece.offset, piece.bytes), own.data()});
  });
}

void PageStaging::load(PageId to, const PagePart& part, std::span<std::byte> home) {
  if (awaits_arrival(home)) settle();
  for_each_piece(part, home, [&](Lane& lane, const PagePart& piece, std::span<std::byte> own) {
    std::ranges::copy(own, lane.block->bytes().begin() + piece.offset);
    lane.block->load(to, piece);
  });
}

bool PageStaging::awaits_arrival(std::span<const std::byte> home) {
  const std::lock_guard lock(mutex_);
  return std::ranges::any_of(arrivals_, [&](const Arrival& each) {
    return overlap({each.home, each.staged.size()}, home);
  });
}

void PageStaging::forget(std::span<const std::byte> home) {
  const std::lock_guard lock(mutex_);
  std::erase_if(arrivals_, [&](const Arrival& each) { return overlap({each.home, each.staged.size()}, home); });
}

// Arrivals go home in order, since two may have the same one.
Program::Fence PageStaging::fence() {
  std::vector<Program::Fence> fences;
  for (const Lane& lane : lanes_)
    fences.push_back(lane.part->naming_failure([&] { return lane.part->program->fence(); }));
  return [this, fences = std::move(fences), saves = saves_] {
    for (size_t lane = 0; lane < fences.size(); ++lane) lanes_[lane].part->naming_failure(fences[lane]);
    const std::lock_guard lock(mutex_);
    for (; !arrivals_.empty() && arrivals_.front().number < saves; arrivals_.pop_front())
      std::ranges::copy(arrivals_.front().staged, arrivals_.front().home);
  };
}

void PageStaging::settle() {
  fence()();
  for (Lane& lane : lanes_) lane.used = 0;
}

}  // namespace sluice::split
