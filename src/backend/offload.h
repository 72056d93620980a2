#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <vector>

namespace sluice {

// How often generated tokens chose each expert, for each Experts op of a plan in turn.
using ExpertUsage = std::vector<std::vector<int64_t>>;

// The weights that a GPU leaves in the host's memory. Ops are named by their index in the plan.
struct Offload {
  std::vector<int> ops;                         // embeddings and dense products, in ascending order
  std::map<int, std::vector<int>> experts;      // of each Experts op that lacks some, in ascending order
  std::map<int, std::vector<int64_t>> profile;  // of those ops, if there is one

  // Who computes them for generated tokens. Faster is both at once, by their speeds.
  enum class Worker { Faster, Cpu, Gpu };
  Worker worker = Worker::Faster;
  bool adapts = false;                               // experts that are in demand take the place of others
  std::function<void(const ExpertUsage&)> on_usage;  // called now and then, and when the program ends
  // Whether generated tokens' experts take the CPU's arithmetic even if all are on the device, whose own is faster in
  // a batch.
  bool as_if_split = false;

  bool shares_arithmetic() const { return as_if_split || !experts.empty(); }
  bool empty() const { return ops.empty() && experts.empty(); }
};

}  // namespace sluice
