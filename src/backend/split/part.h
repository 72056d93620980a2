#pragma once

#include <memory>
#include <string>

#include "backend/backend.h"
#include "base/error.h"
#include "plan/cutting.h"

namespace sluice::split {

// One card's layers. Its program refers to its plan, so it stays where it is once it has one.
struct Part {
  int card = 0;
  std::string name;  // for messages
  PlanPart cut;
  Limits limits;
  std::unique_ptr<Program> program;

  // Does something with the card, and names the card if that fails.
  auto naming_failure(const auto& action) const try { return action(); } catch (const Error& failure) {
    fail("{} failed: {}", name, failure.what());
  }
};

}  // namespace sluice::split
