#pragma once

// Which experts stay on a GPU, and who computes what is not there. None of it changes a result. Kernels call these too.

#include <algorithm>

namespace sluice {

// An expert's demand gains 1 for each token that chooses it, and this much of it remains after each step.
constexpr float kDemandMemory = 1 - 1.0F / 512;

// An expert that crosses the bus anyway replaces any that is less in demand. To cross only for that, it needs this.
constexpr bool is_worth_a_move(float demand, float of_least_resident) {
  return demand > 1.25F * of_least_resident + 1.5F;
}

// Seconds for one token's use of one expert, or of a whole dense matrix.
struct WorkCosts {
  float bus = 0;
  float cpu = 0;
};

// Both are measured as they work, since they slow each other, and other programs come and go. One slow turn counts
// little, and a cost falls a little at each step, so that a side that was left out gets another try.
constexpr float updated_cost(float known, float measured) {
  return known + (std::min(measured, 2 * known) - known) / 4;
}
constexpr float kHope = 0.997F;

// To ask the CPU and to get its answer.
constexpr float kHandoverSeconds = 10e-6F;

// The CPU reads and decodes weights once for several tokens. The bus does not care how many there are.
constexpr float cpu_effort(int tokens) { return 0.6F + 0.4F * static_cast<float>(tokens); }

// How many of the missing experts go over the bus, from the first on, for the earliest end of both.
constexpr int experts_for_bus(const WorkCosts& costs, int missing, const auto& tokens_of) {
  int best = missing;
  float best_seconds = static_cast<float>(missing) * costs.bus;
  float cpu_seconds = kHandoverSeconds;
  for (int count = missing - 1; count >= 0; --count) {
    cpu_seconds += costs.cpu * cpu_effort(tokens_of(count));
    const float seconds = std::max(static_cast<float>(count) * costs.bus, cpu_seconds);
    if (seconds >= best_seconds) break;
    best = count;
    best_seconds = seconds;
  }
  return best;
}

// The same for a dense matrix, as a share of its rows.
constexpr float share_for_bus(const WorkCosts& costs, int tokens) {
  const float cpu = costs.cpu * cpu_effort(tokens);
  return std::min((kHandoverSeconds + cpu) / (costs.bus + cpu), 1.0F);
}

// Of the tiles of each of its parts, the first so many.
constexpr int tiles_in_share(int tiles, float share) { return static_cast<int>(static_cast<float>(tiles) * share); }

}  // namespace sluice
