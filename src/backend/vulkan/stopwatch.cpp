#include "backend/vulkan/stopwatch.h"

#include <utility>
#include <vector>

#include "base/error.h"

namespace sluice::vulkan {
namespace {

constexpr uint64_t kValidBits = (uint64_t{1} << 36) - 1;  // the fewest that a timestamp may have

}  // namespace

Stopwatch::Stopwatch(const Device& device, const Plan& plan, OnTimeline report)
    : device_(device), report_(std::move(report)), queries_each_(plan.ops.size() + 1), pool_(device.handle()) {
  require(device.adapter().properties.limits.timestampComputeAndGraphics == VK_TRUE,
          "--timeline needs timestamps, which this device's driver does not have");
  const VkQueryPoolCreateInfo queries{.sType = VK_STRUCTURE_TYPE_QUERY_POOL_CREATE_INFO,
                                      .queryType = VK_QUERY_TYPE_TIMESTAMP,
                                      .queryCount = Program::kMaxStepsInFlight * queries_each_};
  check(vk().CreateQueryPool(device.handle(), &queries, nullptr, pool_.place()), "preparing to time steps");
}

void Stopwatch::start(VkCommandBuffer commands, int place, OpRange ops) const {
  vk().CmdResetQueryPool(commands, pool_.get(), query_before(place, 0), queries_each_);
  lap(commands, place, ops.begin - 1);
}

void Stopwatch::lap(VkCommandBuffer commands, int place, int op) const {
  vk().CmdWriteTimestamp(commands, VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, pool_.get(), query_before(place, op + 1));
}

void Stopwatch::report(int place) const {
  const auto& [role, ops] = flights_[place];
  std::vector<uint64_t> ticks(ops.end - ops.begin + 1);
  check(vk().GetQueryPoolResults(device_.handle(), pool_.get(), query_before(place, ops.begin), ticks.size(),
                                 ticks.size() * sizeof(uint64_t), ticks.data(), sizeof(uint64_t),
                                 VK_QUERY_RESULT_64_BIT | VK_QUERY_RESULT_WAIT_BIT),
        "timing a step");
  const double period = 1e-9 * device_.adapter().properties.limits.timestampPeriod;
  std::vector<double> seconds;
  for (size_t index = 1; index < ticks.size(); ++index)
    seconds.push_back(period * static_cast<double>((ticks[index] - ticks[index - 1]) & kValidBits));
  report_(role, ops.begin, seconds);
}

}  // namespace sluice::vulkan
