#pragma once

#include <algorithm>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "backend/backend.h"
#include "base/error.h"

namespace sluice {

// Adds the reason, unless it is there already.
inline void refuse(Assessment& assessment, std::string reason) {
  if (std::ranges::count(assessment.refusals, reason) == 0) assessment.refusals.push_back(std::move(reason));
}

inline void require_no_refusal(const Assessment& assessment) {
  if (!assessment.refusals.empty()) fail("{}", assessment.refusals.front());
}

// Calls lower_next() until each op has a stage, and notes their kernels. It appends one stage, or several for ops that
// it fuses, or throws. While `assessing`, what it throws becomes a refusal, so that the user learns of all at once.
template <class Stage>
void lower_plan(const Plan& plan, std::string_view device, bool assessing, std::vector<Stage>& stages,
                Assessment& assessment, const auto& lower_next) {
  while (stages.size() < plan.ops.size()) {
    try {
      lower_next();
    } catch (const Error& refusal) {
      if (!assessing) throw;
      stages.push_back({{"refused", "refused"}, {}});
      refuse(assessment, fmt::format("on {}, {}", device, refusal.what()));
    }
  }
  for (const Stage& stage : stages) assessment.kernels.push_back(stage.kernels);
}

}  // namespace sluice
