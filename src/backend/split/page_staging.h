#pragma once

#include <deque>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "backend/split/part.h"

namespace sluice::split {

// Moves the pages of a split program to and from the host, where a page is its parts' pages end to end. A card reaches
// only host memory of its own, so each has a block that its copies pass through.
class PageStaging {
 public:
  // The parts must outlive it.
  explicit PageStaging(std::span<const Part> parts);

  // As those of a Program.
  int64_t page_bytes(int pool) const;
  std::unique_ptr<HostBlock> make_block(int64_t bytes);
  Program::Fence fence();

 private:
  class Block;

  struct Lane {
    const Part* part = nullptr;
    std::unique_ptr<HostBlock> block;  // null if the part has no cache
    int64_t used = 0;                  // by copies since the last time that all were done
  };

  // Bytes that a card is to save in its block, and where they must go from there.
  struct Arrival {
    int64_t number = 0;
    std::span<const std::byte> staged;
    std::byte* home = nullptr;
  };

  // Calls copy(lane, a piece of the lane's own page and block, the same bytes in `home`) for each piece.
  void for_each_piece(const PagePart& part, std::span<std::byte> home, const auto& copy);
  void save(PageId from, const PagePart& part, std::span<std::byte> home);
  void load(PageId to, const PagePart& part, std::span<std::byte> home);
  bool awaits_arrival(std::span<const std::byte> home);
  void forget(std::span<const std::byte> home);
  void settle();

  std::vector<Lane> lanes_;
  int64_t saves_ = 0;
  std::mutex mutex_;  // guards the next, since any thread may wait at a fence
  std::deque<Arrival> arrivals_;
};

}  // namespace sluice::split
