// Stands in for Vulkan's loader, and loses the device once the file $SLUICE_TEST_LOSS exists. With
// $SLUICE_TEST_CARDS, it shows the first device as that many discrete cards; and with $SLUICE_TEST_HEAP_MIB, as an
// integrated GPU with a heap of that size.

#define VK_NO_PROTOTYPES
#include <dlfcn.h>
#include <unistd.h>
#include <vulkan/vulkan_core.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>

namespace {

PFN_vkQueueSubmit real_submit = nullptr;
PFN_vkGetPhysicalDeviceMemoryProperties2 real_memory = nullptr;
PFN_vkEnumeratePhysicalDevices real_enumerate = nullptr;
PFN_vkGetPhysicalDeviceProperties2 real_properties = nullptr;

VkResult submit(VkQueue queue, uint32_t count, const VkSubmitInfo* work, VkFence fence) {
  const char* sign = std::getenv("SLUICE_TEST_LOSS");
  return sign != nullptr && access(sign, F_OK) == 0 ? VK_ERROR_DEVICE_LOST : real_submit(queue, count, work, fence);
}

void integrated(VkPhysicalDevice device, VkPhysicalDeviceProperties2* answer) {
  real_properties(device, answer);
  answer->properties.deviceType = VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU;
}

void memory(VkPhysicalDevice device, VkPhysicalDeviceMemoryProperties2* answer) {
  real_memory(device, answer);
  const VkDeviceSize bytes = std::strtoull(std::getenv("SLUICE_TEST_HEAP_MIB"), nullptr, 10) << 20;
  answer->memoryProperties.memoryHeaps[0].size = bytes;
  if (answer->pNext == nullptr) return;
  auto& budget = *static_cast<VkPhysicalDeviceMemoryBudgetPropertiesEXT*>(answer->pNext);
  budget.heapBudget[0] = budget.heapUsage[0] + bytes;
}

VkResult enumerate(VkInstance instance, uint32_t* count, VkPhysicalDevice* devices) {
  *count = std::atoi(std::getenv("SLUICE_TEST_CARDS"));
  if (devices == nullptr) return VK_SUCCESS;
  uint32_t one = 1;
  real_enumerate(instance, &one, devices);
  std::fill_n(devices, *count, devices[0]);
  return VK_SUCCESS;
}

// The cards have one handle, so each question about an identity gets another answer.
void properties(VkPhysicalDevice device, VkPhysicalDeviceProperties2* answer) {
  static uint8_t questions = 0;
  real_properties(device, answer);
  answer->properties.deviceType = VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU;
  auto* ids = static_cast<VkPhysicalDeviceIDProperties*>(answer->pNext);
  if (ids != nullptr && ids->sType == VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_ID_PROPERTIES) ids->deviceUUID[0] = ++questions;
}

template <class Function>
PFN_vkVoidFunction replaced(PFN_vkVoidFunction found, Function& real, Function own) {
  real = reinterpret_cast<Function>(found);
  return reinterpret_cast<PFN_vkVoidFunction>(own);
}

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" [[gnu::visibility("default")]] PFN_vkVoidFunction vkGetInstanceProcAddr(VkInstance instance,
                                                                                   const char* name) {
  static const auto kFind =
      reinterpret_cast<PFN_vkGetInstanceProcAddr>(dlsym(dlopen(SLUICE_REAL_LOADER, RTLD_NOW), "vkGetInstanceProcAddr"));
  const PFN_vkVoidFunction found = kFind(instance, name);
  if (std::strcmp(name, "vkQueueSubmit") == 0) return replaced(found, real_submit, submit);
  if (std::getenv("SLUICE_TEST_HEAP_MIB") != nullptr) {
    if (std::strcmp(name, "vkGetPhysicalDeviceProperties2") == 0) return replaced(found, real_properties, integrated);
    if (std::strcmp(name, "vkGetPhysicalDeviceMemoryProperties2") == 0) return replaced(found, real_memory, memory);
  }
  if (std::getenv("SLUICE_TEST_CARDS") == nullptr) return found;
  if (std::strcmp(name, "vkEnumeratePhysicalDevices") == 0) return replaced(found, real_enumerate, enumerate);
  if (std::strcmp(name, "vkGetPhysicalDeviceProperties2") == 0) return replaced(found, real_properties, properties);
  return found;
}
