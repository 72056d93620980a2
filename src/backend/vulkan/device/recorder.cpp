#include "backend/vulkan/device/recorder.h"

#include <algorithm>

#include "base/arithmetic.h"

namespace sluice::vulkan {

Recorder::Recorder(Stream& stream, VkPipelineLayout layout, int64_t most_work,
                   std::function<void(VkCommandBuffer)> deliver, BufferSizes sizes)
    : stream_(stream),
      layout_(layout),
      most_work_(most_work),
      deliver_(std::move(deliver)),
      sizes_(std::move(sizes)),
      commands_(stream.begin()) {}

void Recorder::wait_for_all() {
  barrier(commands_);
  read_.clear();
  written_.clear();
}

void Recorder::finish() {
  Stream::end(commands_);
  deliver_(commands_);
}

bool Recorder::overlap(std::initializer_list<Address> some, const std::vector<Address>& others) const {
  const auto end_of = [&](Address start) {
    const auto found = sizes_.find(start);
    return start + (found == sizes_.end() ? 1 : found->second);
  };
  return std::ranges::any_of(some, [&](Address one) {
    return one != 0 &&
           std::ranges::any_of(others, [&](Address other) { return one < end_of(other) && other < end_of(one); });
  });
}

void Recorder::admit(const Access& access) {
  if (!access.joins &&
      (overlap(access.reads, written_) || overlap(access.writes, written_) || overlap(access.writes, read_))) {
    wait_for_all();
  }
  read_.insert(read_.end(), access.reads);
  written_.insert(written_.end(), access.writes);
}

void Recorder::dispatch(const Pipeline& pipeline, std::span<const std::byte> arguments, Grid grid, const Access& access,
                        int64_t work) {
  if (grid.x == 0 || grid.y == 0 || grid.z == 0) return;
  admit(access);
  const int64_t each = std::max<int64_t>(ceil_div(work, grid.y), 1);
  const auto stride = static_cast<int>(std::clamp<int64_t>(most_work_ / each, 1, grid.y));
  for (int first = 0; first < grid.y; first += stride) {
    const int count = std::min(stride, grid.y - first);
    if (work_ > 0 && work_ + count * each > most_work_) {
      finish();
      commands_ = stream_.begin();
      work_ = 0;
    }
    work_ += count * each;
    vk().CmdBindPipeline(commands_, VK_PIPELINE_BIND_POINT_COMPUTE, pipeline.get());
    if (access.texture != nullptr) access.texture->bind(commands_, layout_);
    vk().CmdPushConstants(commands_, layout_, VK_SHADER_STAGE_COMPUTE_BIT, 0, arguments.size(), arguments.data());
    vk().CmdDispatchBase(commands_, 0, first, 0, grid.x, count, grid.z);
  }
}

}  // namespace sluice::vulkan
