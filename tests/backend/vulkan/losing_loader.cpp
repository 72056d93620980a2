// Stands in for Vulkan's loader, and loses the device once the file $SLUICE_TEST_LOSS exists.

#define VK_NO_PROTOTYPES
#include <dlfcn.h>
#include <unistd.h>
#include <vulkan/vulkan_core.h>

#include <cstdlib>
#include <cstring>

namespace {

PFN_vkQueueSubmit real_submit = nullptr;

VkResult submit(VkQueue queue, uint32_t count, const VkSubmitInfo* work, VkFence fence) {
  const char* sign = std::getenv("SLUICE_TEST_LOSS");
  return sign != nullptr && access(sign, F_OK) == 0 ? VK_ERROR_DEVICE_LOST : real_submit(queue, count, work, fence);
}

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" [[gnu::visibility("default")]] PFN_vkVoidFunction vkGetInstanceProcAddr(VkInstance instance,
                                                                                   const char* name) {
  static const auto kFind =
      reinterpret_cast<PFN_vkGetInstanceProcAddr>(dlsym(dlopen(SLUICE_REAL_LOADER, RTLD_NOW), "vkGetInstanceProcAddr"));
  if (std::strcmp(name, "vkQueueSubmit") != 0) return kFind(instance, name);
  real_submit = reinterpret_cast<PFN_vkQueueSubmit>(kFind(instance, name));
  return reinterpret_cast<PFN_vkVoidFunction>(submit);
}
