#pragma once

#include <functional>
#include <string>
#include <vector>

#include "plan/plan.h"

namespace sluice::checkup {

constexpr int kVocabulary = 300;

// A small plan that exercises one kind of kernel.
struct Trial {
  std::string group;  // such as "attention"
  std::string name;   // within the group
  std::function<Plan()> plan;
  bool draws = false;  // its logits are exact, so that every device must draw the same tokens from them
};

// Those that most models need come first.
std::vector<Trial> all_trials();

// Feed-forward layers of Q4_K, for timing.
Plan timed_plan(int width, int hidden, int layers);

}  // namespace sluice::checkup
