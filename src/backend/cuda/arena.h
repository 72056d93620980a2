#pragma once

#include <cstddef>
#include <cstdint>

#include "base/arithmetic.h"

namespace sluice::cuda {

// Hands out parts of one allocation. Without one it hands out null, and only counts: laying a program out twice gives
// first its size and then its addresses, from the same code.
class Arena {
 public:
  static constexpr int kAlignment = 256;

  Arena() = default;
  explicit Arena(std::byte* base) : base_(base) {}

  template <class T = std::byte>
  T* take(int64_t count) {
    std::byte* start = counting() ? nullptr : base_ + used_;
    used_ += round_up(count * static_cast<int64_t>(sizeof(T)), kAlignment);
    return reinterpret_cast<T*>(start);
  }

  bool counting() const { return base_ == nullptr; }
  int64_t used() const { return used_; }

 private:
  std::byte* base_ = nullptr;
  int64_t used_ = 0;
};

}  // namespace sluice::cuda
