#pragma once

#include <array>

#include "backend/backend.h"
#include "backend/vulkan/device/device.h"

namespace sluice::vulkan {

// Times each op of a step, for Limits::on_timeline, by a timestamp after each.
class Stopwatch {
 public:
  // Fails if the device has no timestamps.
  Stopwatch(const Device& device, const Plan& plan, OnTimeline report);

  // These two are among a step's commands.
  void start(VkCommandBuffer commands, int place, OpRange ops) const;
  void lap(VkCommandBuffer commands, int place, int op) const;

  // When the step is submitted, and then once it has finished.
  void expect(int place, Role role, OpRange ops) { flights_[place] = {role, ops}; }
  void report(int place) const;

 private:
  struct Flight {
    Role role = Role::Prompt;
    OpRange ops;
  };

  uint32_t query_before(int place, int op) const { return place * queries_each_ + op; }

  const Device& device_;
  OnTimeline report_;
  uint32_t queries_each_;
  Owned<VkQueryPool, &Api::DestroyQueryPool> pool_;
  std::array<Flight, Program::kMaxStepsInFlight> flights_;
};

}  // namespace sluice::vulkan
