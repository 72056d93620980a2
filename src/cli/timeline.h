#pragma once

#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "engine/model.h"

namespace sluice::cli {

// What the ops that differ only in their layer take of one step of the model.
struct TimelineRow {
  std::string op;
  std::string detail;
  std::string kernel;
  double count = 0;  // a drafter's ops run several times
  double microseconds = 0;
};

// Adds up the times that a program reports from the engine's thread.
class Timeline {
 public:
  // It counts the steps of that role from now on, or none.
  void watch(std::optional<Role> role);
  void add(Role role, int first_op, std::span<const double> seconds);

  // The mean step since the last call, with its longest rows first.
  std::vector<TimelineRow> take(const Model& model, Role role);

 private:
  struct Sum {
    int steps = 0;
    double seconds = 0;
  };

  std::mutex mutex_;
  std::optional<Role> watched_;
  std::vector<Sum> sums_;  // by op
};

void print_timeline(const std::string& test, std::span<const TimelineRow> rows);
std::string timeline_json(std::span<const TimelineRow> rows);

}  // namespace sluice::cli
