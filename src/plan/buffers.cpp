#include "plan/buffers.h"

#include <algorithm>
#include <functional>
#include <numeric>

#include "base/error.h"
#include "plan/properties.h"

namespace sluice {
namespace {

// For each buffer, the ops from the first that writes it to the last that uses it.
std::vector<OpRange> lifetimes(const Plan& plan) {
  std::vector<OpRange> lives(plan.buffers);
  for (int index = 0; index < std::ssize(plan.ops); ++index) {
    const OpProperties op = properties(plan.ops[index]);
    for (const Value read : op.reads) lives[plan[read].buffer].end = index + 1;
    if (op.result.value && !op.result.residual) lives[plan[*op.result.value].buffer] = {index, index + 1};
  }
  // A back end may leave a gate, RoPE or a product by head to the op that takes its result.
  const auto keep = [&](Value read, Value result) {
    int& end = lives[plan[read].buffer].end;
    end = std::max(end, lives[plan[result].buffer].end);
  };
  for (const Op& op : plan.ops) {
    if (const auto* rope = std::get_if<RopeAndStore>(&op)) keep(rope->qkv, rope->out);
    if (const auto* by_head = std::get_if<HeadLinear>(&op)) keep(by_head->in, by_head->out);
    const auto* combine = std::get_if<Combine>(&op);
    if (combine == nullptr || !combine->gate || combine->residual) continue;
    for (const Value read : {combine->in, *combine->gate}) keep(read, combine->out);
  }
  return lives;
}

}  // namespace

void assign_buffers(Plan& plan) {
  std::vector<bool> overwritten(plan.values.size());
  for (const Op& each : plan.ops) {
    const OpProperties op = properties(each);
    const auto& [value, residual, may_overwrite_input] = op.result;
    const bool reads_overwritten = std::ranges::any_of(op.reads, [&](Value read) { return overwritten[read.id]; });
    const bool overwrites_input = residual && std::ranges::count(op.reads, *residual) > 1;
    require(!reads_overwritten && (may_overwrite_input || !overwrites_input),
            "a plan reads a residual that its product overwrites");
    if (residual) overwritten[residual->id] = true;
    if (value) plan.values[value->id].buffer = residual ? plan[*residual].buffer : plan.buffers++;
  }
}

// The largest goes first, and each takes the lowest offset that is free.
PackedBuffers pack_buffers(const Plan& plan, std::span<const int64_t> sizes, int64_t piece, int rest) {
  std::vector<OpRange> lives = lifetimes(plan);
  for (OpRange& life : lives) life.end += rest;
  std::vector<int> order(sizes.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater{}, [&](int buffer) { return sizes[buffer]; });

  PackedBuffers packed{.offsets = std::vector<int64_t>(sizes.size())};
  std::vector<int> placed;  // by offset
  for (const int buffer : order) {
    const int64_t size = sizes[buffer];
    int64_t offset = 0;
    for (const int other : placed) {
      if (packed.offsets[other] >= offset + size) break;
      if (lives[other].end <= lives[buffer].begin || lives[buffer].end <= lives[other].begin) continue;
      offset = std::max(offset, packed.offsets[other] + sizes[other]);
      if (const int64_t room = piece - offset % piece; size > room && size <= piece) offset += room;
    }
    packed.offsets[buffer] = offset;
    packed.size = std::max(packed.size, offset + size);
    placed.insert(std::ranges::upper_bound(placed, offset, {}, [&](int other) { return packed.offsets[other]; }),
                  buffer);
  }
  return packed;
}

}  // namespace sluice
