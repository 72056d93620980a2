#pragma once

#include "backend/vulkan/device/memory.h"

namespace sluice::vulkan {

// How a shader's one texture is bound. Any two of these are compatible.
class TextureLayout : public Owned<VkDescriptorSetLayout, &Api::DestroyDescriptorSetLayout> {
 public:
  explicit TextureLayout(const Device& device);
};

// A run of bytes in a 3D image: 16 to a texel, row after row, and slice after slice. A place's address is its offset.
class Texture {
 public:
  static constexpr int kSide = 256;  // of a slice; every device allows it
  static constexpr int64_t kTexelBytes = 16;
  static constexpr int64_t kSliceBytes = kTexelBytes * kSide * kSide;

  Texture(Device& device, int64_t bytes);

  Place start() const { return {.texture = this}; }
  // Copies from a buffer. Offsets and sizes are whole texels.
  void fill(VkCommandBuffer commands, const Place& from, int64_t offset, int64_t bytes) const;
  void bind(VkCommandBuffer commands, VkPipelineLayout layout) const;

 private:
  void describe(const Device& device);
  void make_usable(Device& device) const;

  Memory memory_;
  Owned<VkImage, &Api::DestroyImage> image_;
  Owned<VkImageView, &Api::DestroyImageView> view_;
  TextureLayout layout_;
  Owned<VkDescriptorPool, &Api::DestroyDescriptorPool> pool_;
  VkDescriptorSet descriptor_ = VK_NULL_HANDLE;
};

}  // namespace sluice::vulkan
