#include "backend/vulkan/device/stream.h"

#include <chrono>

namespace sluice::vulkan {
namespace {

constexpr VkPipelineStageFlags kAnyWork = VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT | VK_PIPELINE_STAGE_TRANSFER_BIT;
constexpr VkAccessFlags kAnyWrite = VK_ACCESS_SHADER_WRITE_BIT | VK_ACCESS_TRANSFER_WRITE_BIT;

void order(VkCommandBuffer commands, VkPipelineStageFlags before, VkAccessFlags written, VkPipelineStageFlags after,
           VkAccessFlags used) {
  const VkMemoryBarrier memory{
      .sType = VK_STRUCTURE_TYPE_MEMORY_BARRIER, .srcAccessMask = written, .dstAccessMask = used};
  vk().CmdPipelineBarrier(commands, before, after, 0, 1, &memory, 0, nullptr, 0, nullptr);
}

}  // namespace

Stream::Stream(Device& device) : device_(device), pool_(device.handle()), progress_(device.handle()) {
  const VkCommandPoolCreateInfo pool{.sType = VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO,
                                     .flags = VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT,
                                     .queueFamilyIndex = device.adapter().queue_family};
  check(vk().CreateCommandPool(device.handle(), &pool, nullptr, pool_.place()), "making a command pool");
  const VkSemaphoreTypeCreateInfo timeline{.sType = VK_STRUCTURE_TYPE_SEMAPHORE_TYPE_CREATE_INFO,
                                           .semaphoreType = VK_SEMAPHORE_TYPE_TIMELINE};
  const VkSemaphoreCreateInfo semaphore{.sType = VK_STRUCTURE_TYPE_SEMAPHORE_CREATE_INFO, .pNext = &timeline};
  check(vk().CreateSemaphore(device.handle(), &semaphore, nullptr, progress_.place()), "making a semaphore");
}

VkCommandBuffer Stream::begin() {
  constexpr std::string_view kDoing = "recording commands";
  Ticket done = 0;
  check(vk().GetSemaphoreCounterValue(device_.handle(), progress_.get(), &done), kDoing);
  VkCommandBuffer commands = VK_NULL_HANDLE;
  if (!retired_.empty() && retired_.front().first <= done) {
    commands = retired_.front().second;
    retired_.pop_front();
  } else {
    const VkCommandBufferAllocateInfo info{
        .sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO, .commandPool = pool_.get(), .commandBufferCount = 1};
    check(vk().AllocateCommandBuffers(device_.handle(), &info, &commands), kDoing);
  }
  const VkCommandBufferBeginInfo info{.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO};
  check(vk().BeginCommandBuffer(commands, &info), kDoing);
  order(commands, kAnyWork, kAnyWrite, kAnyWork, kAnyWrite | VK_ACCESS_SHADER_READ_BIT | VK_ACCESS_TRANSFER_READ_BIT);
  return commands;
}

void Stream::end(VkCommandBuffer commands) {
  order(commands, kAnyWork, kAnyWrite, VK_PIPELINE_STAGE_HOST_BIT, VK_ACCESS_HOST_READ_BIT);
  check(vk().EndCommandBuffer(commands), "recording commands");
}

Stream::Ticket Stream::submit(VkCommandBuffer commands) {
  const Ticket ticket = last_ + 1;
  const VkTimelineSemaphoreSubmitInfo timeline{.sType = VK_STRUCTURE_TYPE_TIMELINE_SEMAPHORE_SUBMIT_INFO,
                                               .signalSemaphoreValueCount = 1,
                                               .pSignalSemaphoreValues = &ticket};
  device_.submit({.sType = VK_STRUCTURE_TYPE_SUBMIT_INFO,
                  .pNext = &timeline,
                  .commandBufferCount = 1,
                  .pCommandBuffers = &commands,
                  .signalSemaphoreCount = 1,
                  .pSignalSemaphores = progress_.place()});
  return last_ = ticket;
}

Stream::Ticket Stream::run_once(VkCommandBuffer commands) {
  end(commands);
  submit(commands);
  retire(commands);
  return last_;
}

VkResult Stream::await(Ticket ticket) const {
  VkSemaphore semaphore = progress_.get();
  const VkSemaphoreWaitInfo info{.sType = VK_STRUCTURE_TYPE_SEMAPHORE_WAIT_INFO,
                                 .semaphoreCount = 1,
                                 .pSemaphores = &semaphore,
                                 .pValues = &ticket};
  return vk().WaitSemaphores(device_.handle(), &info, UINT64_MAX);
}

void Stream::wait(Ticket ticket) const { check(await(ticket), "waiting for its work"); }

void Stream::wait_briefly(Ticket ticket) const {
  const auto end = std::chrono::steady_clock::now() + std::chrono::milliseconds(1);
  for (Ticket done = 0; std::chrono::steady_clock::now() < end;) {
    check(vk().GetSemaphoreCounterValue(device_.handle(), progress_.get(), &done), "waiting for its work");
    if (done >= ticket) return;
  }
  wait(ticket);
}

void barrier(VkCommandBuffer commands) {
  order(commands, VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT, VK_ACCESS_SHADER_WRITE_BIT,
        VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT, VK_ACCESS_SHADER_READ_BIT | VK_ACCESS_SHADER_WRITE_BIT);
}

void copy(VkCommandBuffer commands, const Place& from, const Place& to, int64_t bytes) {
  const VkBufferCopy range{static_cast<VkDeviceSize>(from.offset), static_cast<VkDeviceSize>(to.offset),
                           static_cast<VkDeviceSize>(bytes)};
  vk().CmdCopyBuffer(commands, from.buffer, to.buffer, 1, &range);
}

void write_address(VkCommandBuffer commands, const Place& place, Address address) {
  vk().CmdFillBuffer(commands, place.buffer, place.offset, 4, static_cast<uint32_t>(address));
  vk().CmdFillBuffer(commands, place.buffer, place.offset + 4, 4, static_cast<uint32_t>(address >> 32));
}

void clear(VkCommandBuffer commands, const Place& place, int64_t bytes) {
  vk().CmdFillBuffer(commands, place.buffer, place.offset, bytes, 0);
}

}  // namespace sluice::vulkan
