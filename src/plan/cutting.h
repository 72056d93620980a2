#pragma once

// Cuts a plan between layers, so that several cards can each run a part.

#include <span>
#include <vector>

#include "plan/plan.h"

namespace sluice {

// The layers before which the plan can be cut, in ascending order. No cache slot and no port may be used on both sides,
// and only rows of tokens may cross.
std::vector<int> cut_points(const Plan& plan);

// A plan of its own, with the pools of the whole and only the slots that it uses. The last part has all that follows
// the layers, and so the other passes too.
struct PlanPart {
  Plan plan;
  OpRange source;  // its ops in the whole plan
  // Ports that relay the values which cross its two cuts. They are in the same order as its neighbours'.
  std::vector<int> inlets;
  std::vector<int> outlets;

  // The index here of an op of `source`.
  int own_index(int op) const { return op - source.begin + static_cast<int>(inlets.size()); }
};

// The part with these layers. Each end is a cut point, or an end of the plan.
PlanPart cut_plan(const Plan& plan, int first_layer, int end_layer);

// Which card runs the op, if each takes as many layers as `split` says. With no split, the first.
int card_of(const Plan& plan, std::span<const int> split, int op);

}  // namespace sluice
