#pragma once

#include <deque>
#include <span>

#include "backend/vulkan/device/memory.h"

namespace sluice::vulkan {

// One thread's command buffers, which run in the order of their submission.
class Stream {
 public:
  using Ticket = uint64_t;

  explicit Stream(Device& device);
  ~Stream() { settle(last_); }

  // A command buffer that begins by waiting for all earlier work.
  VkCommandBuffer begin();
  // Ends it, and makes what it wrote visible to the host.
  static void end(VkCommandBuffer commands);
  Ticket submit(VkCommandBuffer commands);
  // Takes it back, for use once everything submitted so far has run.
  void retire(VkCommandBuffer commands) { retired_.emplace_back(last_, commands); }
  // Ends, submits and retires it.
  Ticket run_once(VkCommandBuffer commands);

  Ticket last() const { return last_; }
  void wait(Ticket ticket) const;
  // Likewise, but it polls at first, since waking takes longer than a layer does.
  void wait_briefly(Ticket ticket) const;
  // As `wait`, but a lost device counts as done.
  void settle(Ticket ticket) const noexcept { await(ticket); }

 private:
  VkResult await(Ticket ticket) const;

  Device& device_;
  Owned<VkCommandPool, &Api::DestroyCommandPool> pool_;
  Owned<VkSemaphore, &Api::DestroySemaphore> progress_;
  Ticket last_ = 0;
  std::deque<std::pair<Ticket, VkCommandBuffer>> retired_;
};

// Makes the dispatches after it wait for those before.
void barrier(VkCommandBuffer commands);
void copy(VkCommandBuffer commands, const Place& from, const Place& to, int64_t bytes);
void write_address(VkCommandBuffer commands, const Place& place, Address address);
void clear(VkCommandBuffer commands, const Place& place, int64_t bytes);

}  // namespace sluice::vulkan
