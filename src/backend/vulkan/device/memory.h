#pragma once

#include <cstddef>

#include "backend/vulkan/device/device.h"

namespace sluice::vulkan {

class Texture;
using Address = VkDeviceAddress;
using Memory = Owned<VkDeviceMemory, &Api::FreeMemory>;

// Somewhere in a buffer or a texture, as commands, shaders and the host each name it.
struct Place {
  VkBuffer buffer = VK_NULL_HANDLE;
  const Texture* texture = nullptr;
  int64_t offset = 0;
  Address address = 0;
  std::byte* mapped = nullptr;  // of the buffer's start, if the host can reach it

  Place operator+(int64_t bytes) const { return {buffer, texture, offset + bytes, address + bytes, mapped}; }
  template <class T = std::byte>
  T* host() const {
    return reinterpret_cast<T*>(mapped + offset);
  }
};

enum class Storage { Device, Host, Texture };

VkDeviceMemory allocate(const Device& device, Storage storage, const VkMemoryRequirements& needs);

// A buffer with an allocation of its own.
class Buffer {
 public:
  Buffer(const Device& device, Storage storage, int64_t bytes);

  const Place& start() const { return start_; }

 private:
  Memory memory_;
  Owned<VkBuffer, &Api::DestroyBuffer> buffer_;
  Place start_;
};

}  // namespace sluice::vulkan
