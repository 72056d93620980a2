#pragma once

// The Vulkan loader is opened at run time, so the binary starts on a machine that has none.

#define VK_NO_PROTOTYPES
#include <vulkan/vulkan_core.h>

#include <cstdint>
#include <string_view>
#include <vector>

namespace sluice::vulkan {

// clang-format off
#define SLUICE_VULKAN_FUNCTIONS(X) \
  X(AllocateCommandBuffers) X(AllocateDescriptorSets) X(AllocateMemory) X(BeginCommandBuffer) X(BindBufferMemory) \
  X(BindImageMemory) X(CmdBindDescriptorSets) X(CmdBindPipeline) X(CmdCopyBuffer) X(CmdCopyBufferToImage) \
  X(CmdDispatchBase) X(CmdFillBuffer) X(CmdPipelineBarrier) X(CmdPushConstants) X(CreateBuffer) X(CreateCommandPool) \
  X(CreateComputePipelines) X(CreateDescriptorPool) X(CreateDescriptorSetLayout) X(CreateDevice) X(CreateImage) \
  X(CreateImageView) X(CreatePipelineCache) X(CreatePipelineLayout) X(CreateSemaphore) X(CreateShaderModule) \
  X(DestroyBuffer) X(DestroyCommandPool) X(DestroyDescriptorPool) X(DestroyDescriptorSetLayout) X(DestroyDevice) \
  X(DestroyImage) X(DestroyImageView) X(DestroyPipeline) X(DestroyPipelineCache) X(DestroyPipelineLayout) \
  X(DestroySemaphore) X(DestroyShaderModule) X(EndCommandBuffer) X(EnumerateDeviceExtensionProperties) \
  X(EnumeratePhysicalDevices) X(FreeMemory) X(GetBufferDeviceAddress) X(GetBufferMemoryRequirements) \
  X(GetDeviceQueue) X(GetImageMemoryRequirements) X(GetPhysicalDeviceFeatures2) X(GetPhysicalDeviceMemoryProperties2) \
  X(GetPhysicalDeviceProperties2) X(GetPhysicalDeviceQueueFamilyProperties) X(GetPipelineCacheData) \
  X(GetSemaphoreCounterValue) X(MapMemory) X(QueueSubmit) X(UpdateDescriptorSets) X(WaitSemaphores) \
  X(CmdResetQueryPool) X(CmdWriteTimestamp) X(CreateQueryPool) X(DestroyQueryPool) X(GetQueryPoolResults)
// clang-format on

// VK_KHR_cooperative_matrix is newer than Debian 12's headers, so its two structures are declared here.
struct CoopmatFeatures {
  uint32_t type = 1000506000;
  void* next = nullptr;
  VkBool32 supported = VK_FALSE;
  VkBool32 robust_access = VK_FALSE;
};

struct CoopmatProperties {
  static constexpr uint32_t kF16 = 0, kF32 = 1, kSubgroupScope = 3;
  uint32_t type = 1000506001;
  void* next = nullptr;
  uint32_t m = 0, n = 0, k = 0;
  uint32_t a_type = 0, b_type = 0, c_type = 0, result_type = 0;
  VkBool32 saturates = VK_FALSE;
  uint32_t scope = 0;
};

// The process's one instance, and its functions.
struct Api {
  VkInstance instance = VK_NULL_HANDLE;
#define SLUICE_DECLARE(name) PFN_vk##name name = nullptr;
  SLUICE_VULKAN_FUNCTIONS(SLUICE_DECLARE)
#undef SLUICE_DECLARE
  VkResult (*GetCoopmatProperties)(VkPhysicalDevice, uint32_t*, CoopmatProperties*) = nullptr;  // may be null
};

// Throws if there is no loader or no driver.
Api& vk();

void check(VkResult result, std::string_view doing);

// Calls `list` for the count, and again for the items.
template <class Item>
std::vector<Item> enumerate(const auto& list) {
  uint32_t count = 0;
  list(&count, static_cast<Item*>(nullptr));
  std::vector<Item> items(count);
  list(&count, items.data());
  items.resize(count);
  return items;
}

bool has_extension(const std::vector<VkExtensionProperties>& extensions, std::string_view name);

}  // namespace sluice::vulkan
