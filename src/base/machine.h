#pragma once

// What this process may use of the machine, which in a container is less than the machine has.

#include <cstdint>
#include <string>

namespace sluice {

constexpr int64_t kMiB = 1 << 20;

struct HostMemory {
  int64_t total_bytes = 0;
  int64_t free_bytes = 0;  // counts the file cache, which the kernel gives up when asked
};

// `root` is prefixed to the paths under /proc and /sys.

// The processors that the affinity mask and the control groups' quotas allow.
int usable_processors(const std::string& root = "");
// The same, but the processors that share a core count as one.
int usable_cores(const std::string& root = "");
HostMemory usable_memory(const std::string& root = "");
std::string processor_name(const std::string& root = "");

}  // namespace sluice
