#pragma once

#include <string>
#include <string_view>

#include "plan/plan.h"

namespace sluice::cli {

// An op in words.
struct OpSummary {
  std::string_view name;
  std::string detail;
};

OpSummary summarise(const Plan& plan, const Op& op);

}  // namespace sluice::cli
