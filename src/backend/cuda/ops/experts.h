#pragma once

// What a mixture of experts needs around its products. An assignment is one of a token's chosen experts, and a line is
// the row that it gets in an operand whose blocks each belong to one expert.

#include "backend/cuda/device/operand.h"
#include "backend/cuda/device/runtime.h"

namespace sluice::cuda {

constexpr int kMaxExperts = 2048;

// As Routing in plan/ops.h.
struct RouteArgs {
  const float* logits = nullptr;
  float* routes = nullptr;
  int tokens = 0;
  int experts = 0;
  int used = 0;
  bool sigmoid = false;
  const float* selection_bias = nullptr;
  int groups = 1;
  int groups_used = 1;
  int group_best = 1;
  bool renormalize = false;
  float scale = 1;
  const float* expert_scales = nullptr;
};
void route(const Queue& queue, const RouteArgs& args);

struct Assignments {
  const float* routes = nullptr;
  int tokens = 0;
  int used = 0;
  int32_t* lines = nullptr;  // of each assignment; null: its own index

  constexpr int count() const { return tokens * used; }
  constexpr int expert(int index) const { return static_cast<int>(routes[index + index / used * used]); }
  constexpr int64_t line(int index) const { return lines != nullptr ? lines[index] : index; }
};

// Gives every assignment a line, and says whose each block is. The order within an expert is left to chance, since a
// row's bits do not depend on where it lies.
struct GroupArgs {
  Assignments assignments;
  int experts = 0;
  int block_rows = 0;
  int blocks = 0;
  float* block_experts = nullptr;
  int32_t* block_tokens = nullptr;
  int32_t* filled_blocks = nullptr;

  // The most blocks that any routing can fill.
  static int blocks_for(int assignments, int experts, int block_rows);
};
void group_by_expert(const Queue& queue, const GroupArgs& args);

// Copies each token's row, and its scale if it has one, to its lines.
struct ScatterArgs {
  Assignments assignments;
  Operand in;
  Operand out;
  const float* token_scales = nullptr;
  float* line_scales = nullptr;
};
void scatter_to_lines(const Queue& queue, const ScatterArgs& args);

// out = the weighted rows of each token's lines, added in the order of its routes, plus what is there if `accumulate`
struct MixArgs {
  Assignments assignments;
  const float* rows = nullptr;
  int width = 0;
  float* out = nullptr;
  bool accumulate = false;
};
void combine_experts(const Queue& queue, const MixArgs& args);

}  // namespace sluice::cuda
