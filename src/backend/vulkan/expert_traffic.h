#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "backend/offload.h"
#include "backend/vulkan/weights/store.h"

namespace sluice::vulkan {

// Counts the experts that generated tokens choose. It reports that for a profile, and moves those in demand to the
// device, as the placement asks.
class ExpertTraffic {
 public:
  ExpertTraffic(const Offload& offload, bool moves, Arena& host)
      : on_usage_(offload.on_usage), moves_(moves), host_(host) {}

  bool moves() const { return moves_; }

  // Adds the text pass's next Experts op. Returns where the device must count its choices, or 0.
  Address watch(int experts, std::span<const int> missing, std::vector<Shelf> shelves);
  // Experts move in order with the stream's steps.
  void after_generated_step(Stream& stream);
  // The device must be idle.
  void finish();

 private:
  struct Layer {
    Place counts;
    std::vector<Shelf> shelves;
    std::vector<int> slots;  // of each expert on the device, or -1
    std::vector<uint32_t> seen;
    std::vector<float> demand;
  };

  void read_counts();
  static void exchange(Layer& layer, VkCommandBuffer commands);

  std::function<void(const ExpertUsage&)> on_usage_;
  bool moves_;
  Arena& host_;
  std::vector<Layer> layers_;
  ExpertUsage usage_;
  int64_t steps_ = 0;
  int64_t choices_ = 0;
  int64_t hits_ = 0;
};

}  // namespace sluice::vulkan
