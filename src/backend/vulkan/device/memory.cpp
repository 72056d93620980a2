#include "backend/vulkan/device/memory.h"

#include <vector>

#include "base/error.h"

namespace sluice::vulkan {
namespace {

constexpr std::string_view kDoing = "allocating memory";

// The types to try, in order. Among equals, drivers list the fastest first.
std::vector<uint32_t> memory_types(const Adapter& adapter, Storage storage, const VkMemoryRequirements& needs) {
  const VkPhysicalDeviceMemoryProperties memory = adapter.memory();
  std::vector<uint32_t> types;
  const auto add_first = [&](const auto& suits) {
    for (uint32_t index = 0; index < memory.memoryTypeCount; ++index) {
      if ((needs.memoryTypeBits >> index & 1) != 0 && suits(memory.memoryTypes[index])) return types.push_back(index);
    }
  };
  if (storage == Storage::Host) {
    constexpr VkMemoryPropertyFlags kMappable =
        VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
    // The host reads logits, which is very slow without its cache.
    add_first([](VkMemoryType type) {
      return (~type.propertyFlags & (kMappable | VK_MEMORY_PROPERTY_HOST_CACHED_BIT)) == 0;
    });
    if (types.empty()) add_first([](VkMemoryType type) { return (~type.propertyFlags & kMappable) == 0; });
    return types;
  }
  // A driver may grant more than a heap has left, and then swap, so the heaps with room come first.
  const std::vector<Heap> heaps = adapter.heaps();
  for (const bool has_room : {true, false}) {
    for (const Heap& heap : heaps) {
      if ((heap.free_bytes >= static_cast<int64_t>(needs.size)) == has_room)
        add_first([&](VkMemoryType type) { return type.heapIndex == heap.index; });
    }
  }
  return types;
}

}  // namespace

VkDeviceMemory allocate(const Device& device, Storage storage, const VkMemoryRequirements& needs) {
  const std::vector<uint32_t> types = memory_types(device.adapter(), storage, needs);
  require(!types.empty(), "the Vulkan device has no memory that suits a {}",
          storage == Storage::Texture ? "texture" : "buffer");
  const VkMemoryAllocateFlagsInfo addressed{.sType = VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_FLAGS_INFO,
                                            .flags = VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT};
  VkDeviceMemory memory = VK_NULL_HANDLE;
  VkResult result = VK_ERROR_OUT_OF_DEVICE_MEMORY;
  for (auto type = types.begin(); type != types.end() && result == VK_ERROR_OUT_OF_DEVICE_MEMORY; ++type) {
    const VkMemoryAllocateInfo info{.sType = VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO,
                                    .pNext = storage == Storage::Texture ? nullptr : &addressed,
                                    .allocationSize = needs.size,
                                    .memoryTypeIndex = *type};
    result = vk().AllocateMemory(device.handle(), &info, nullptr, &memory);
  }
  const bool lacks_host_memory = storage == Storage::Host && result == VK_ERROR_OUT_OF_DEVICE_MEMORY;
  check(lacks_host_memory ? VK_ERROR_OUT_OF_HOST_MEMORY : result, kDoing);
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
