#pragma once

#include <cstddef>
#include <span>

namespace sluice::os {

// Reading a mapped file beyond its end, or from a disk that has gone, would kill the process without a word. While
// this object lives, such a read turns the whole mapping to zeros instead, and is recorded.
class MappingGuard {
 public:
  explicit MappingGuard(std::span<const std::byte> mapping);
  MappingGuard(const MappingGuard&) = delete;
  MappingGuard& operator=(const MappingGuard&) = delete;
  ~MappingGuard();

  bool has_faulted() const;

  struct Record;

 private:
  Record* record_;
};

}  // namespace sluice::os
