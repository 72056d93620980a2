#include "engine/drafting/draft_cost.h"

#include <algorithm>

namespace sluice {
namespace {

constexpr double kCostMemory = 0.95;
// While nothing is drafted the estimates fade too, slowly, so that a verdict against drafting is tried again.
constexpr double kIdleMemory = 0.999;
// Below this, the measured cost of a token is noise.
constexpr double kLeastTokenCost = 0.005;
constexpr double kWaitSeconds = 60e-6;
constexpr double kMostWaitCost = 0.1;

}  // namespace

void DraftCost::record_step(int sequences, int drafted, double seconds) {
  per_token_.fade(drafted > 0 ? kCostMemory : kIdleMemory);
  per_drafter_step_.fade(kIdleMemory);
  if (drafted == 0) {
    // One step that the system delayed must not make drafts look free.
    plain_seconds_ =
        sequences == plain_sequences_ ? (plain_seconds_ + std::min(seconds, 1.5 * plain_seconds_)) / 2 : seconds;
    plain_sequences_ = sequences;
    plain_age_ = 0;
  } else if (sequences == plain_sequences_ && plain_seconds_ > 0) {
    per_token_.observe(std::clamp(seconds / plain_seconds_ - 1, 0.0, 2.0 * drafted), drafted);
    ++plain_age_;
  }
}

void DraftCost::record_drafter(int steps, double seconds) {
  if (plain_seconds_ == 0) return;
  per_drafter_step_.fade(kCostMemory);
  per_drafter_step_.observe(std::min(seconds / plain_seconds_, 2.0 * steps), steps);
}

double DraftCost::per_token() const { return std::max(per_token_.value(), kLeastTokenCost); }

double DraftCost::wait() const {
  return plain_seconds_ > 0 ? std::min(kWaitSeconds / plain_seconds_, kMostWaitCost) : kMostWaitCost;
}

}  // namespace sluice
