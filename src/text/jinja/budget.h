#pragma once

// Templates come in downloaded files, so all the work and memory that one causes is counted.

#include <cstddef>
#include <cstdint>

#include "base/error.h"

namespace sluice::jinja {

struct Limits {
  int64_t steps = 50'000'000;  // a step is one node evaluated, or a few bytes of text handled
  int64_t memory = 256 << 20;  // bytes alive at once, the output included
  int depth = 600;             // of nested statements, expressions and calls together
};

// A template needs more steps or memory than its limits allow.
class OverBudget : public Error {
 public:
  using Error::Error;
};

// Applies the limits to this thread while it lives. Without one, nothing is refused.
class Budget {
 public:
  explicit Budget(const Limits& limits);
  ~Budget();
  Budget(const Budget&) = delete;
  Budget& operator=(const Budget&) = delete;
};

void spend(size_t steps = 1);

// Fails unless `count` more things of `size` bytes would fit.
void require_room(size_t count, size_t size);

// The bytes that its owner holds.
class Charge {
 public:
  Charge() = default;
  explicit Charge(size_t bytes) { set(bytes); }
  Charge(const Charge& other) { set(other.bytes_); }
  Charge(Charge&& other) noexcept : bytes_(other.bytes_) { other.bytes_ = 0; }
  Charge& operator=(Charge other) noexcept;
  ~Charge();

  void set(size_t bytes);

 private:
  size_t bytes_ = 0;
};

}  // namespace sluice::jinja
