#include "backend/vulkan/device/device.h"

namespace sluice::vulkan {

Device::Device(Adapter adapter) : adapter_(std::move(adapter)) {
  std::vector<const char*> extensions;
  CoopmatFeatures coopmat{.supported = VK_TRUE};
  VkPhysicalDeviceSubgroupSizeControlFeatures control{
      .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SUBGROUP_SIZE_CONTROL_FEATURES,
      .pNext = &coopmat,
      .subgroupSizeControl = VK_TRUE,
      .computeFullSubgroups = VK_TRUE};
  VkPhysicalDeviceVulkan12Features features{.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES,
                                            .timelineSemaphore = VK_TRUE,
                                            .bufferDeviceAddress = VK_TRUE};
  if (adapter_.coopmat) {
    extensions = {"VK_KHR_cooperative_matrix", VK_EXT_SUBGROUP_SIZE_CONTROL_EXTENSION_NAME};
    features.pNext = &control;
    features.shaderFloat16 = features.vulkanMemoryModel = features.vulkanMemoryModelDeviceScope = VK_TRUE;
  }
  VkPhysicalDeviceShaderIntegerDotProductFeatures dots{
      .sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_INTEGER_DOT_PRODUCT_FEATURES,
      .pNext = features.pNext,
      .shaderIntegerDotProduct = VK_TRUE};
  if (adapter_.has_integer_dots) {
    extensions.push_back(VK_KHR_SHADER_INTEGER_DOT_PRODUCT_EXTENSION_NAME);
    features.pNext = &dots;
  }
  if (adapter_.has_budget) extensions.push_back(VK_EXT_MEMORY_BUDGET_EXTENSION_NAME);
  // It must be enabled wherever it is offered. Nothing that such a device may lack is used.
  if (adapter_.is_portability_subset) extensions.push_back("VK_KHR_portability_subset");

  const float priority = 1;
  const VkDeviceQueueCreateInfo queue{.sType = VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO,
                                      .queueFamilyIndex = adapter_.queue_family,
                                      .queueCount = 1,
                                      .pQueuePriorities = &priority};
  const VkDeviceCreateInfo info{.sType = VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO,
                                .pNext = &features,
                                .queueCreateInfoCount = 1,
                                .pQueueCreateInfos = &queue,
                                .enabledExtensionCount = static_cast<uint32_t>(extensions.size()),
                                .ppEnabledExtensionNames = extensions.data()};
  check(vk().CreateDevice(adapter_.handle, &info, nullptr, &handle_), "opening the device");
  vk().GetDeviceQueue(handle_, adapter_.queue_family, 0, &queue_);
}

Device::~Device() { vk().DestroyDevice(handle_, nullptr); }

void Device::submit(const VkSubmitInfo& work) {
  const std::lock_guard lock(queue_mutex_);
  check(vk().QueueSubmit(queue_, 1, &work, VK_NULL_HANDLE), "submitting work");
}

}  // namespace sluice::vulkan
