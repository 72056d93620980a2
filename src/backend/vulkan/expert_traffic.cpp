#include "backend/vulkan/expert_traffic.h"

#include <algorithm>
#include <utility>

#include "base/log.h"

namespace sluice::vulkan {
namespace {

constexpr int kStepsToAdapt = 32;
constexpr int kStepsToReport = 4096;
constexpr int kMostMoves = 4;        // in a layer, at a time
constexpr float kRetention = 0.75F;  // of the demand, from one time to the next

}  // namespace

Address ExpertTraffic::watch(int experts, std::span<const int> missing, std::vector<Shelf> shelves) {
  if (!on_usage_ && !(moves_ && !missing.empty())) return 0;
  Layer& layer = layers_.emplace_back(Layer{.counts = host_.take(int64_t{4} * experts),
                                            .shelves = std::move(shelves),
                                            .seen = std::vector<uint32_t>(experts),
                                            .demand = std::vector<float>(experts)});
  for (int expert = 0, slot = 0; expert < experts; ++expert)
    layer.slots.push_back(std::ranges::binary_search(missing, expert) ? -1 : slot++);
  if (!host_.counting()) std::fill_n(layer.counts.host<uint32_t>(), experts, 0);
  usage_.emplace_back(experts);
  return layer.counts.address;
}

// A step in flight may be counting too, and what it adds is found the next time.
void ExpertTraffic::read_counts() {
  for (size_t index = 0; index < layers_.size(); ++index) {
    Layer& layer = layers_[index];
    for (size_t expert = 0; expert < layer.seen.size(); ++expert) {
      const uint32_t now = static_cast<volatile uint32_t*>(layer.counts.host<uint32_t>())[expert];
      const uint32_t more = now - std::exchange(layer.seen[expert], now);
      usage_[index][expert] += more;
      layer.demand[expert] = kRetention * layer.demand[expert] + static_cast<float>(more);
      choices_ += more;
      hits_ += layer.slots[expert] >= 0 ? more : 0;
    }
  }
}

void ExpertTraffic::exchange(Layer& layer, VkCommandBuffer commands) {
  for (int move = 0; move < kMostMoves; ++move) {
    int arriving = -1;
    int leaving = -1;
    for (int expert = 0; expert < std::ssize(layer.slots); ++expert) {
      const float demand = layer.demand[expert];
      if (layer.slots[expert] < 0 && (arriving < 0 || demand > layer.demand[arriving])) arriving = expert;
      if (layer.slots[expert] >= 0 && (leaving < 0 || demand < layer.demand[leaving])) leaving = expert;
    }
    // Only a clear gain repays the copy.
    if (arriving < 0 || leaving < 0 || layer.demand[arriving] < 1.5F * layer.demand[leaving] + 3) return;
    const int slot = layer.slots[arriving] = std::exchange(layer.slots[leaving], -1);
    for (const Shelf& shelf : layer.shelves) {
      const Place place = shelf.device + slot * shelf.matrix_bytes;
      copy(commands, shelf.host + arriving * shelf.matrix_bytes, place, shelf.matrix_bytes);
      write_address(commands, shelf.addresses + int64_t{8} * arriving, place.address);
      write_address(commands, shelf.addresses + int64_t{8} * leaving,
                    (shelf.host + leaving * shelf.matrix_bytes).address | kInHost);
    }
  }
}

void ExpertTraffic::after_generated_step(Stream& stream) {
  if (layers_.empty() || ++steps_ % kStepsToAdapt != 0) return;
  read_counts();
  if (on_usage_ && steps_ % kStepsToReport == 0) on_usage_(usage_);
  if (!moves_) return;
  VkCommandBuffer commands = stream.begin();
  for (Layer& layer : layers_) exchange(layer, commands);
  stream.run_once(commands);
}

void ExpertTraffic::finish() {
  if (steps_ == 0) return;
  read_counts();
  if (on_usage_) on_usage_(usage_);
  if (moves_ && choices_ > 0) log::info("{}% of the chosen experts were on the card", 100 * hits_ / choices_);
}

}  // namespace sluice::vulkan
