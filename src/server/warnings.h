#pragma once

#include <algorithm>
#include <string>
#include <vector>

namespace sluice::server {

// What a request asked for and did not get, though it was answered. The response lists them.
class Warnings {
 public:
  void add(std::string warning) {
    warning.resize(std::min(warning.size(), kMaxBytes));
    if (list_.size() < kMaxCount && std::ranges::count(list_, warning) == 0) list_.push_back(std::move(warning));
  }

  const std::vector<std::string>& list() const { return list_; }

 private:
  static constexpr size_t kMaxCount = 64;
  static constexpr size_t kMaxBytes = 1024;

  std::vector<std::string> list_;
};

}  // namespace sluice::server
