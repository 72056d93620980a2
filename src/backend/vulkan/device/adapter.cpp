#include "backend/vulkan/device/adapter.h"

#include <fmt/core.h>

#include <algorithm>
#include <fstream>

namespace sluice::vulkan {
namespace {

constexpr uint32_t kLargestWorkgroup = 256;

void read_features(VkPhysicalDevice device, void* chain) {
  VkPhysicalDeviceFeatures2 features{.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FEATURES_2, .pNext = chain};
  vk().GetPhysicalDeviceFeatures2(device, &features);
}

VkPhysicalDeviceProperties read_properties(VkPhysicalDevice device, void* chain) {
  VkPhysicalDeviceProperties2 properties{.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2, .pNext = chain};
  vk().GetPhysicalDeviceProperties2(device, &properties);
  return properties.properties;
}

// A queue for computing alone runs beside the desktop's drawing, and is preferred.
std::optional<uint32_t> find_queue_family(VkPhysicalDevice device) {
  const auto families = enumerate<VkQueueFamilyProperties>(
      [&](auto... list) { vk().GetPhysicalDeviceQueueFamilyProperties(device, list...); });
  std::optional<uint32_t> found;
  for (uint32_t index = 0; index < families.size(); ++index) {
    if ((families[index].queueFlags & VK_QUEUE_COMPUTE_BIT) == 0) continue;
    if ((families[index].queueFlags & VK_QUEUE_GRAPHICS_BIT) == 0) return index;
    if (!found) found = index;
  }
  return found;
}

// The shaders also need to fix the subgroups' size, so that they can share out a block.
std::optional<CoopmatShape> find_coopmat(const Adapter& adapter) {
  CoopmatFeatures coopmat;
  VkPhysicalDeviceSubgroupSizeControlFeatures control{
      .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SUBGROUP_SIZE_CONTROL_FEATURES, .pNext = &coopmat};
  VkPhysicalDeviceVulkan12Features features{.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES,
                                            .pNext = &control};
  read_features(adapter.handle, &features);
  VkPhysicalDeviceSubgroupSizeControlProperties sizes{
      .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SUBGROUP_SIZE_CONTROL_PROPERTIES};
  read_properties(adapter.handle, &sizes);
  if (!coopmat.supported || !control.subgroupSizeControl || !control.computeFullSubgroups || !features.shaderFloat16 ||
      !features.vulkanMemoryModel || !features.vulkanMemoryModelDeviceScope ||
      (sizes.requiredSubgroupSizeStages & VK_SHADER_STAGE_COMPUTE_BIT) == 0 ||
      sizes.maxComputeWorkgroupSubgroups * adapter.subgroup_size < kLargestWorkgroup ||
      vk().GetCoopmatProperties == nullptr) {
    return {};
  }

  std::optional<CoopmatShape> best;
  const auto suits = [](uint32_t side) { return side == 8 || side == 16; };
  for (const CoopmatProperties& offer :
       enumerate<CoopmatProperties>([&](auto... list) { vk().GetCoopmatProperties(adapter.handle, list...); })) {
    if (offer.a_type != offer.kF16 || offer.b_type != offer.kF16 || offer.c_type != offer.kF32 ||
        offer.result_type != offer.kF32 || offer.scope != offer.kSubgroupScope || !suits(offer.m) || !suits(offer.n) ||
        !suits(offer.k)) {
      continue;
    }
    const CoopmatShape shape{static_cast<int>(offer.m), static_cast<int>(offer.n), static_cast<int>(offer.k)};
    if (!best || shape.m * shape.n * shape.k > best->m * best->n * best->k) best = shape;
  }
  return best;
}

// Drivers also offer them where they only imitate them. A software device takes part all the same, to test the shaders.
bool has_integer_dots(const Adapter& adapter) {
  VkPhysicalDeviceShaderIntegerDotProductFeatures features{
      .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_INTEGER_DOT_PRODUCT_FEATURES};
  VkPhysicalDeviceShaderIntegerDotProductProperties properties{
      .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_INTEGER_DOT_PRODUCT_PROPERTIES};
  read_features(adapter.handle, &features);
  read_properties(adapter.handle, &properties);
  return features.shaderIntegerDotProduct &&
         (properties.integerDotProduct4x8BitPackedSignedAccelerated || adapter.is_software());
}

std::string sysfs_folder_of(VkPhysicalDevice device) {
  VkPhysicalDevicePCIBusInfoPropertiesEXT pci{.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PCI_BUS_INFO_PROPERTIES_EXT};
  read_properties(device, &pci);
  return fmt::format("/sys/bus/pci/devices/{:04x}:{:02x}:{:02x}.{:x}", pci.pciDomain, pci.pciBus, pci.pciDevice,
                     pci.pciFunction);
}

// AMD's Vulkan driver draws the line between an integrated GPU's heaps elsewhere, but its kernel driver tells.
std::optional<int64_t> free_of_set_aside(const std::string& sysfs_folder) {
  int64_t total = 0;
  int64_t used = 0;
  if (sysfs_folder.empty() || !(std::ifstream(sysfs_folder + "/mem_info_vram_total") >> total)) return {};
  std::ifstream(sysfs_folder + "/mem_info_vram_used") >> used;
  return total - used;
}

Adapter examine(VkPhysicalDevice device) {
  Adapter adapter{.handle = device, .properties = read_properties(device, nullptr)};
  adapter.description = adapter.properties.deviceName;
  if (adapter.properties.apiVersion < VK_API_VERSION_1_2) {
    adapter.problem = "its driver is older than Vulkan 1.2";
    return adapter;
  }

  const auto extensions = enumerate<VkExtensionProperties>(
      [&](auto... list) { vk().EnumerateDeviceExtensionProperties(device, nullptr, list...); });
  VkPhysicalDeviceVulkan11Properties more{.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_PROPERTIES};
  VkPhysicalDeviceMaintenance4Properties buffers{.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MAINTENANCE_4_PROPERTIES,
                                                 .maxBufferSize = VK_WHOLE_SIZE};
  if (has_extension(extensions, VK_KHR_MAINTENANCE_4_EXTENSION_NAME)) more.pNext = &buffers;
  read_properties(device, &more);
  adapter.subgroup_size = static_cast<int>(more.subgroupSize);
  // Shaders have 32-bit offsets.
  adapter.largest_buffer = static_cast<int64_t>(
      std::min({more.maxMemoryAllocationSize, buffers.maxBufferSize, VkDeviceSize{1} << 32}) - (1 << 20));
  adapter.has_budget = has_extension(extensions, VK_EXT_MEMORY_BUDGET_EXTENSION_NAME);
  adapter.is_portability_subset = has_extension(extensions, "VK_KHR_portability_subset");
  if (has_extension(extensions, "VK_KHR_cooperative_matrix") &&
      has_extension(extensions, VK_EXT_SUBGROUP_SIZE_CONTROL_EXTENSION_NAME)) {
    adapter.coopmat = find_coopmat(adapter);
  }
  adapter.has_integer_dots =
      has_extension(extensions, VK_KHR_SHADER_INTEGER_DOT_PRODUCT_EXTENSION_NAME) && has_integer_dots(adapter);
  if (has_extension(extensions, VK_EXT_PCI_BUS_INFO_EXTENSION_NAME)) adapter.sysfs_folder = sysfs_folder_of(device);
  adapter.description += fmt::format("{}, subgroups of {}{}{}, {} MiB", adapter.is_software() ? ", software" : "",
                                     adapter.subgroup_size, adapter.coopmat ? ", coopmat" : "",
                                     adapter.has_integer_dots ? ", int-dot" : "", adapter.capacity().total_bytes >> 20);

  VkPhysicalDeviceVulkan12Features features{.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES};
  read_features(device, &features);
  const std::optional<uint32_t> family = find_queue_family(device);
  adapter.queue_family = family.value_or(0);
  const VkPhysicalDeviceLimits& limits = adapter.properties.limits;
  if (!family) {
    adapter.problem = "it has no compute queue";
  } else if (!features.bufferDeviceAddress || !features.timelineSemaphore) {
    adapter.problem = "its driver lacks bufferDeviceAddress or timelineSemaphore";
  } else if (std::min(limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0]) < kLargestWorkgroup) {
    adapter.problem = fmt::format("its workgroups have fewer than {} threads", kLargestWorkgroup);
  }
  return adapter;
}

}  // namespace

VkPhysicalDeviceMemoryProperties Adapter::memory() const {
  VkPhysicalDeviceMemoryProperties2 memory{.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_PROPERTIES_2};
  vk().GetPhysicalDeviceMemoryProperties2(handle, &memory);
  return memory.memoryProperties;
}

std::vector<Heap> Adapter::heaps() const {
  VkPhysicalDeviceMemoryBudgetPropertiesEXT budget{.sType =
                                                       VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_BUDGET_PROPERTIES_EXT};
  VkPhysicalDeviceMemoryProperties2 memory{.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MEMORY_PROPERTIES_2,
                                           .pNext = has_budget ? &budget : nullptr};
  vk().GetPhysicalDeviceMemoryProperties2(handle, &memory);
  std::vector<Heap> all;
  for (uint32_t index = 0; index < memory.memoryProperties.memoryHeapCount; ++index) {
    const VkMemoryHeap& heap = memory.memoryProperties.memoryHeaps[index];
    const auto size = static_cast<int64_t>(heap.size);
    const auto left = static_cast<int64_t>(budget.heapBudget[index] - budget.heapUsage[index]);
    const Heap found{index, (heap.flags & VK_MEMORY_HEAP_DEVICE_LOCAL_BIT) != 0, size,
                     has_budget ? std::max<int64_t>(left, 0) : size - size / 8};
    const auto rank = [](const Heap& each) { return std::pair{!each.is_local, -each.total_bytes}; };
    all.insert(std::ranges::upper_bound(all, rank(found), {}, rank), found);
  }
  if (is_discrete()) all.resize(1);
  return all;
}

HostMemory Adapter::capacity() const {
  const std::vector<Heap> all = heaps();
  if (is_discrete()) return {all.front().total_bytes, all.front().free_bytes};
  HostMemory sum{.free_bytes = free_in_shared_heaps(all, free_of_set_aside(sysfs_folder), usable_memory().free_bytes)};
  for (const Heap& heap : all) sum.total_bytes += heap.total_bytes;
  return sum;
}

int64_t free_in_shared_heaps(const std::vector<Heap>& heaps, std::optional<int64_t> set_aside_free, int64_t host_free) {
  int64_t all = 0;
  int64_t local = 0;
  for (const Heap& heap : heaps) {
    all += heap.free_bytes;
    local += heap.is_local ? heap.free_bytes : 0;
  }
  return std::min(all, set_aside_free.value_or(heaps.back().is_local ? 0 : local) + host_free);
}

std::vector<Adapter> list_adapters() {
  std::vector<Adapter> adapters;
  for (VkPhysicalDevice device :
       enumerate<VkPhysicalDevice>([](auto... list) { vk().EnumeratePhysicalDevices(vk().instance, list...); })) {
    const Adapter adapter = examine(device);
    const auto rank = [](const Adapter& each) { return each.is_discrete() ? 0 : each.is_software() ? 2 : 1; };
    adapters.insert(std::ranges::upper_bound(adapters, rank(adapter), {}, rank), adapter);
  }
  return adapters;
}

}  // namespace sluice::vulkan
