#include "backend/vulkan/device/texture.h"

#include <algorithm>

#include "backend/vulkan/device/stream.h"
#include "base/arithmetic.h"

namespace sluice::vulkan {
namespace {

constexpr std::string_view kDoing = "making a texture";
constexpr VkFormat kFormat = VK_FORMAT_R32G32B32A32_UINT;  // every device can fetch it
constexpr VkDescriptorType kDescriptor = VK_DESCRIPTOR_TYPE_SAMPLED_IMAGE;
constexpr VkImageSubresourceRange kWhole{.aspectMask = VK_IMAGE_ASPECT_COLOR_BIT, .levelCount = 1, .layerCount = 1};

}  // namespace

TextureLayout::TextureLayout(const Device& device) : Owned(device.handle()) {
  const VkDescriptorSetLayoutBinding binding{
      .descriptorType = kDescriptor, .descriptorCount = 1, .stageFlags = VK_SHADER_STAGE_COMPUTE_BIT};
  const VkDescriptorSetLayoutCreateInfo info{
      .sType = VK_STRUCTURE_TYPE_DESCRIPTOR_SET_LAYOUT_CREATE_INFO, .bindingCount = 1, .pBindings = &binding};
  check(vk().CreateDescriptorSetLayout(device.handle(), &info, nullptr, place()), "making a descriptor layout");
}

Texture::Texture(Device& device, int64_t bytes)
    : memory_(device.handle()),
      image_(device.handle()),
      view_(device.handle()),
      layout_(device),
      pool_(device.handle()) {
  const VkImageCreateInfo info{.sType = VK_STRUCTURE_TYPE_IMAGE_CREATE_INFO,
                               .imageType = VK_IMAGE_TYPE_3D,
                               .format = kFormat,
                               .extent = {kSide, kSide, static_cast<uint32_t>(ceil_div(bytes, kSliceBytes))},
                               .mipLevels = 1,
                               .arrayLayers = 1,
                               .samples = VK_SAMPLE_COUNT_1_BIT,
                               .tiling = VK_IMAGE_TILING_OPTIMAL,
                               .usage = VK_IMAGE_USAGE_SAMPLED_BIT | VK_IMAGE_USAGE_TRANSFER_DST_BIT};
  check(vk().CreateImage(device.handle(), &info, nullptr, image_.place()), kDoing);
  VkMemoryRequirements needs{};
  vk().GetImageMemoryRequirements(device.handle(), image_.get(), &needs);
  *memory_.place() = allocate(device, Storage::Texture, needs);
  check(vk().BindImageMemory(device.handle(), image_.get(), memory_.get(), 0), kDoing);
  describe(device);
  make_usable(device);
}

void Texture::describe(const Device& device) {
  const VkImageViewCreateInfo view{.sType = VK_STRUCTURE_TYPE_IMAGE_VIEW_CREATE_INFO,
                                   .image = image_.get(),
                                   .viewType = VK_IMAGE_VIEW_TYPE_3D,
                                   .format = kFormat,
                                   .subresourceRange = kWhole};
  check(vk().CreateImageView(device.handle(), &view, nullptr, view_.place()), kDoing);
  const VkDescriptorPoolSize size{kDescriptor, 1};
  const VkDescriptorPoolCreateInfo pool{
      .sType = VK_STRUCTURE_TYPE_DESCRIPTOR_POOL_CREATE_INFO, .maxSets = 1, .poolSizeCount = 1, .pPoolSizes = &size};
  check(vk().CreateDescriptorPool(device.handle(), &pool, nullptr, pool_.place()), kDoing);
  const VkDescriptorSetAllocateInfo set{.sType = VK_STRUCTURE_TYPE_DESCRIPTOR_SET_ALLOCATE_INFO,
                                        .descriptorPool = pool_.get(),
                                        .descriptorSetCount = 1,
                                        .pSetLayouts = layout_.place()};
  check(vk().AllocateDescriptorSets(device.handle(), &set, &descriptor_), kDoing);
  const VkDescriptorImageInfo image{.imageView = view_.get(), .imageLayout = VK_IMAGE_LAYOUT_GENERAL};
  const VkWriteDescriptorSet write{.sType = VK_STRUCTURE_TYPE_WRITE_DESCRIPTOR_SET,
                                   .dstSet = descriptor_,
                                   .descriptorCount = 1,
                                   .descriptorType = kDescriptor,
                                   .pImageInfo = &image};
  vk().UpdateDescriptorSets(device.handle(), 1, &write, 0, nullptr);
}

// Copies and shaders can both use the general layout, so the barriers that serve buffers serve a texture too.
void Texture::make_usable(Device& device) const {
  const VkImageMemoryBarrier change{.sType = VK_STRUCTURE_TYPE_IMAGE_MEMORY_BARRIER,
                                    .dstAccessMask = VK_ACCESS_TRANSFER_WRITE_BIT,
                                    .oldLayout = VK_IMAGE_LAYOUT_UNDEFINED,
                                    .newLayout = VK_IMAGE_LAYOUT_GENERAL,
                                    .srcQueueFamilyIndex = VK_QUEUE_FAMILY_IGNORED,
                                    .dstQueueFamilyIndex = VK_QUEUE_FAMILY_IGNORED,
                                    .image = image_.get(),
                                    .subresourceRange = kWhole};
  Stream stream(device);
  VkCommandBuffer commands = stream.begin();
  vk().CmdPipelineBarrier(commands, VK_PIPELINE_STAGE_TOP_OF_PIPE_BIT, VK_PIPELINE_STAGE_TRANSFER_BIT, 0, 0, nullptr, 0,
                          nullptr, 1, &change);
  stream.wait(stream.run_once(commands));
}

// A copy fills a box, so a run of texels goes as parts of rows, and as the whole rows of each slice.
void Texture::fill(VkCommandBuffer commands, const Place& from, int64_t offset, int64_t bytes) const {
  const auto first = static_cast<int>(offset / kTexelBytes);
  const auto end = static_cast<int>((offset + bytes) / kTexelBytes);
  for (int texel = first; texel < end;) {
    const VkOffset3D corner{texel % kSide, texel / kSide % kSide, texel / kSide / kSide};
    const int width = std::min(kSide - corner.x, end - texel);
    const int height = width < kSide ? 1 : std::min(kSide - corner.y, (end - texel) / kSide);
    const VkBufferImageCopy box{.bufferOffset = static_cast<VkDeviceSize>(from.offset + (texel - first) * kTexelBytes),
                                .imageSubresource = {.aspectMask = VK_IMAGE_ASPECT_COLOR_BIT, .layerCount = 1},
                                .imageOffset = corner,
                                .imageExtent = {static_cast<uint32_t>(width), static_cast<uint32_t>(height), 1}};
    vk().CmdCopyBufferToImage(commands, from.buffer, image_.get(), VK_IMAGE_LAYOUT_GENERAL, 1, &box);
    texel += width * height;
  }
}

void Texture::bind(VkCommandBuffer commands, VkPipelineLayout layout) const {
  vk().CmdBindDescriptorSets(commands, VK_PIPELINE_BIND_POINT_COMPUTE, layout, 0, 1, &descriptor_, 0, nullptr);
}

}  // namespace sluice::vulkan
