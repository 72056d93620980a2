#pragma once

#include <utility>

namespace sluice::os {

// Owns the system's handle of a file or a socket.
class Descriptor {
 public:
  explicit Descriptor(int number) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  ~Descriptor();

  int number() const { return number_; }

 private:
  int number_;
};

}  // namespace sluice::os
