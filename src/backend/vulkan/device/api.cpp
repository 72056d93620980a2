#include "backend/vulkan/device/api.h"

#include <algorithm>

#include "base/error.h"
#include "base/os/process.h"

namespace sluice::vulkan {
namespace {

Api load() {
  void* library = os::load_library("libvulkan.so.1");
  require(library != nullptr, "no Vulkan loader is installed (libvulkan.so.1)");
  const auto find = reinterpret_cast<PFN_vkGetInstanceProcAddr>(os::find_symbol(library, "vkGetInstanceProcAddr"));
  require(find != nullptr, "libvulkan.so.1 is not a Vulkan loader");
  Api api;
  const auto resolve = [&]<class Function>(Function& function, const char* name) {
    function = reinterpret_cast<Function>(find(api.instance, name));
    require(function != nullptr, "the Vulkan loader lacks {}; sluice needs Vulkan 1.2", name);
  };

  PFN_vkEnumerateInstanceExtensionProperties list_extensions = nullptr;
  PFN_vkCreateInstance create = nullptr;
  resolve(list_extensions, "vkEnumerateInstanceExtensionProperties");
  resolve(create, "vkCreateInstance");
  const VkApplicationInfo application{
      .sType = VK_STRUCTURE_TYPE_APPLICATION_INFO, .pApplicationName = "sluice", .apiVersion = VK_API_VERSION_1_2};
  VkInstanceCreateInfo info{.sType = VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO, .pApplicationInfo = &application};
  // Without this, the loader hides drivers that are layered on another API, such as MoltenVK.
  const char* portability = VK_KHR_PORTABILITY_ENUMERATION_EXTENSION_NAME;
  if (has_extension(enumerate<VkExtensionProperties>([&](auto... list) { list_extensions(nullptr, list...); }),
                    portability)) {
    info.flags = VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR;
    info.enabledExtensionCount = 1;
    info.ppEnabledExtensionNames = &portability;
  }
  const VkResult result = create(&info, nullptr, &api.instance);
  require(result != VK_ERROR_INCOMPATIBLE_DRIVER, "no Vulkan driver is installed");
  check(result, "starting");

#define SLUICE_RESOLVE(name) resolve(api.name, "vk" #name);
  SLUICE_VULKAN_FUNCTIONS(SLUICE_RESOLVE)
#undef SLUICE_RESOLVE
  api.GetCoopmatProperties = reinterpret_cast<decltype(api.GetCoopmatProperties)>(
      find(api.instance, "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR"));
  return api;
}

}  // namespace

Api& vk() {
  static Api api = load();
  return api;
}

void check(VkResult result, std::string_view doing) {
  switch (result) {
    case VK_SUCCESS: return;
    case VK_ERROR_DEVICE_LOST: fail("Vulkan lost the device while {}; restart sluice", doing);
    case VK_ERROR_OUT_OF_DEVICE_MEMORY: fail("Vulkan ran out of device memory while {}; lower -c or -ub", doing);
    case VK_ERROR_OUT_OF_HOST_MEMORY: fail("Vulkan ran out of host memory while {}", doing);
    default: fail("Vulkan failed with VkResult {} while {}", static_cast<int>(result), doing);
  }
}

bool has_extension(const std::vector<VkExtensionProperties>& extensions, std::string_view name) {
  return std::ranges::any_of(extensions, [&](const auto& extension) { return name == extension.extensionName; });
}

}  // namespace sluice::vulkan
