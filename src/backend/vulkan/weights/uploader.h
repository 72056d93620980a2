#pragma once

#include <array>
#include <functional>

#include "backend/vulkan/device/arena.h"
#include "backend/vulkan/device/stream.h"
#include "base/thread_pool.h"

namespace sluice::vulkan {

// Fills device memory through a staging buffer, one half of which is copied while the other is written.
class Uploader {
 public:
  Uploader(Device& device, int threads, int64_t total_bytes);

  // Calls write(index, bytes) for each of `count` pieces, from several threads.
  void write(const Place& to, int64_t count, int64_t piece_bytes,
             const std::function<void(int64_t, std::byte*)>& write);
  void copy(const Place& to, std::span<const std::byte> bytes);
  void clear(const Place& place, int64_t bytes);
  void finish();

 private:
  // Room for at least one piece and at most `count`, which it lowers to what fits.
  Place stage(int64_t& count, int64_t piece_bytes);
  void deliver(const Place& from, const Place& to, int64_t bytes);
  void send();

  int64_t half_bytes_;
  Buffer staging_;
  Stream stream_;
  ThreadPool pool_;
  VkCommandBuffer commands_;
  std::array<Stream::Ticket, 2> copied_{};
  int half_ = 0;
  int64_t filled_ = 0;
};

}  // namespace sluice::vulkan
