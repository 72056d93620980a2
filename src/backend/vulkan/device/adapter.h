#pragma once

#include <optional>
#include <string>
#include <vector>

#include "backend/vulkan/device/api.h"
#include "base/machine.h"

namespace sluice::vulkan {

// A product of F16 cooperative matrices, m x k times k x n, with F32 sums.
struct CoopmatShape {
  int m = 0;
  int n = 0;
  int k = 0;
};

struct Heap {
  uint32_t index = 0;
  bool is_local = false;
  int64_t total_bytes = 0;
  int64_t free_bytes = 0;
};

// What a GPU that shares the host's memory can take of its heaps. Firmware may have set some memory aside for it, which
// is no part of the host's. Where its size is not known, it is taken to be a local heap that has another beside it.
int64_t free_in_shared_heaps(const std::vector<Heap>& heaps, std::optional<int64_t> set_aside_free, int64_t host_free);

// A physical device, and what it offers.
struct Adapter {
  VkPhysicalDevice handle = VK_NULL_HANDLE;
  VkPhysicalDeviceProperties properties{};
  std::string description;
  std::string sysfs_folder;  // empty if it is not on PCI
  std::string problem;       // why it is unusable, or empty
  uint32_t queue_family = 0;
  int subgroup_size = 0;
  int64_t largest_buffer = 0;
  bool has_budget = false;
  bool has_integer_dots = false;  // of packed bytes, and faster than floats
  bool is_portability_subset = false;
  std::optional<CoopmatShape> coopmat;

  bool is_software() const { return properties.deviceType == VK_PHYSICAL_DEVICE_TYPE_CPU; }
  bool is_discrete() const { return properties.deviceType == VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU; }
  bool is_nvidia() const { return properties.vendorID == 0x10de; }

  // Those that weights may lie in, best first: a card's largest, or all of a GPU that shares the host's memory.
  std::vector<Heap> heaps() const;
  // Of those heaps together.
  HostMemory capacity() const;
  VkPhysicalDeviceMemoryProperties memory() const;
};

// Discrete GPUs first, and software devices last.
std::vector<Adapter> list_adapters();

}  // namespace sluice::vulkan
