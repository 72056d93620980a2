#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "base/arithmetic.h"

namespace sluice::cpu {

// Zeroed memory from the system, which takes no room until it is written.
class Region {
 public:
  // Huge pages speed up what is read from end to end, but become resident 2 MiB at a time.
  enum class Pages { Small, Huge };

  Region(int64_t bytes, Pages pages);
  ~Region();
  Region(const Region&) = delete;
  Region& operator=(const Region&) = delete;

  std::byte* data() const { return data_; }

 private:
  size_t bytes_;
  std::byte* data_;
};

// Hands out consecutive parts of a region. Without one it only adds up their sizes, so one piece of code both plans
// memory and lays it out.
class Carver {
 public:
  explicit Carver(std::byte* base = nullptr) : base_(base) {}

  template <class T>
  T* take(int64_t count) {
    const int64_t offset = std::exchange(used_, used_ + round_up(count * int64_t{sizeof(T)}, kCacheLine));
    return base_ == nullptr ? nullptr : reinterpret_cast<T*>(base_ + offset);
  }

  int64_t used() const { return used_; }

 private:
  static constexpr int kCacheLine = 64;
  std::byte* base_;
  int64_t used_ = 0;
};

}  // namespace sluice::cpu
