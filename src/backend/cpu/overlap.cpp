#include "backend/cpu/overlap.h"

#include <algorithm>
#include <functional>
#include <numeric>

#include "plan/buffers.h"

namespace sluice::cpu {
namespace {

using OpSet = std::vector<bool>;

// For each buffer, the ops from the one that writes a value there to the last that reads it.
std::vector<OpSet> lifetimes(const Plan& plan) {
  std::vector<OpSet> live(plan.buffers, OpSet(plan.ops.size()));
  std::vector<size_t> last_use(plan.values.size());
  for (size_t op = 0; op < plan.ops.size(); ++op) {
    const Dataflow flow = dataflow(plan.ops[op]);
    for (const Value value : flow.reads) {
      for (size_t& since = last_use[value.id]; since < op;) live[plan[value].buffer][++since] = true;
    }
    if (!flow.writes) continue;
    last_use[flow.writes->id] = op;
    live[plan[*flow.writes].buffer][op] = true;
  }
  return live;
}

bool meet(const OpSet& a, const OpSet& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), false, std::logical_or{}, std::logical_and{});
}

}  // namespace

// The largest goes first, and each takes the lowest offset that is free.
Overlap overlap_buffers(const Plan& plan, std::span<const int64_t> sizes) {
  const std::vector<OpSet> live = lifetimes(plan);
  std::vector<int> order(sizes.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater{}, [&](int buffer) { return sizes[buffer]; });

  Overlap result{.offsets = std::vector<int64_t>(sizes.size())};
  std::vector<int> placed;  // by offset
  for (const int buffer : order) {
    int64_t& offset = result.offsets[buffer];
    for (const int other : placed) {
      if (result.offsets[other] >= offset + sizes[buffer]) break;
      if (meet(live[buffer], live[other])) offset = std::max(offset, result.offsets[other] + sizes[other]);
    }
    placed.insert(std::ranges::upper_bound(placed, offset, {}, [&](int other) { return result.offsets[other]; }),
                  buffer);
    result.size = std::max(result.size, offset + sizes[buffer]);
  }
  return result;
}

}  // namespace sluice::cpu
