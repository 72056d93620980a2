#include "backend/vulkan/device/memory.h"

#include "base/error.h"

namespace sluice::vulkan {
namespace {

constexpr std::string_view kDoing = "allocating memory";

uint32_t memory_type(const Adapter& adapter, Storage storage, uint32_t allowed) {
  constexpr VkMemoryPropertyFlags kMappable =
      VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
  const VkPhysicalDeviceMemoryProperties memory = adapter.memory();
  // The host reads logits, which is very slow without its cache. Among equals, drivers list the fastest type first.
  const std::vector<VkMemoryPropertyFlags> wishes =
      storage == Storage::Host ? std::vector{kMappable | VK_MEMORY_PROPERTY_HOST_CACHED_BIT, kMappable}
                               : std::vector<VkMemoryPropertyFlags>{VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT};
  for (const VkMemoryPropertyFlags wish : wishes) {
    for (uint32_t index = 0; index < memory.memoryTypeCount; ++index) {
      const VkMemoryType& type = memory.memoryTypes[index];
      if ((allowed >> index & 1) == 0 || (type.propertyFlags & wish) != wish) continue;
      if (storage == Storage::Host || type.heapIndex == adapter.heap_index) return index;
    }
  }
  fail("the Vulkan device has no memory that suits a {}", storage == Storage::Texture ? "texture" : "buffer");
}

}  // namespace

VkDeviceMemory allocate(const Device& device, Storage storage, const VkMemoryRequirements& needs) {
  const VkMemoryAllocateFlagsInfo addressed{.sType = VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_FLAGS_INFO,
                                            .flags = VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT};
  const VkMemoryAllocateInfo info{.sType = VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO,
                                  .pNext = storage == Storage::Texture ? nullptr : &addressed,
                                  .allocationSize = needs.size,
                                  .memoryTypeIndex = memory_type(device.adapter(), storage, needs.memoryTypeBits)};
  VkDeviceMemory memory = VK_NULL_HANDLE;
  check(vk().AllocateMemory(device.handle(), &info, nullptr, &memory), kDoing);
  return memory;
}

Buffer::Buffer(const Device& device, Storage storage, int64_t bytes)
    : memory_(device.handle()), buffer_(device.handle()) {
  const VkBufferCreateInfo info{.sType = VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO,
                                .size = static_cast<VkDeviceSize>(bytes),
                                .usage = VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | VK_BUFFER_USAGE_TRANSFER_SRC_BIT |
                                         VK_BUFFER_USAGE_TRANSFER_DST_BIT | VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT};
  check(vk().CreateBuffer(device.handle(), &info, nullptr, buffer_.place()), kDoing);
  VkMemoryRequirements needs{};
  vk().GetBufferMemoryRequirements(device.handle(), buffer_.get(), &needs);
  *memory_.place() = allocate(device, storage, needs);
  check(vk().BindBufferMemory(device.handle(), buffer_.get(), memory_.get(), 0), kDoing);

  const VkBufferDeviceAddressInfo which{.sType = VK_STRUCTURE_TYPE_BUFFER_DEVICE_ADDRESS_INFO, .buffer = buffer_.get()};
  void* mapped = nullptr;
  if (storage == Storage::Host)
    check(vk().MapMemory(device.handle(), memory_.get(), 0, VK_WHOLE_SIZE, 0, &mapped), kDoing);
  start_ = {.buffer = buffer_.get(),
            .address = vk().GetBufferDeviceAddress(device.handle(), &which),
            .mapped = static_cast<std::byte*>(mapped)};
}

}  // namespace sluice::vulkan
