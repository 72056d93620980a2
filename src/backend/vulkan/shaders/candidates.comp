#version 460
// The Candidates op, for one row. Each thread knows the best that is left of every kThreads-th logit. Once that is
// taken, the whole workgroup finds the thread's next.

#include "common.glsl"
#include "reduce.glsl"

layout(push_constant, std430) uniform Arguments {
  Floats logits;
  Floats extra;
  Floats target;
  uint vocabulary;
  uint extra_columns;
  uint count;
}
args;

// Each is a logit and its id, which F32 holds exactly.
bool precedes(vec2 a, vec2 b) { return a.x > b.x || a.x == b.x && a.y < b.y; }

// Of the logits at first, first + step and so on, the best that comes after `taken`.
vec2 best_after(vec2 taken, uint first, uint step) {
  vec2 best = vec2(kLowest, 0);
  for (uint id = first; id < args.vocabulary; id += step) {
    const vec2 each = vec2(args.logits.at[GROUP.x * args.vocabulary + id], id);
    if (precedes(taken, each) && precedes(each, best)) best = each;
  }
  return best;
}

vec2 group_best(vec2 own) {
  const float logit = group_max(own.x);
  return vec2(logit, -group_max(own.x == logit ? -own.y : kLowest));
}

void main() {
  const uint row = GROUP.x * (2 * args.count + args.extra_columns);
  for (uint i = THREAD; i < args.extra_columns; i += kThreads)
    args.target.at[row + 2 * args.count + i] = args.extra.at[GROUP.x * args.extra_columns + i];

  vec2 own = best_after(vec2(-kLowest, -1), THREAD, kThreads);
  for (uint rank = 0; rank < args.count; ++rank) {
    const vec2 best = group_best(own);
    const uint owner = uint(best.y) % kThreads;
    const vec2 next = group_best(best_after(best, owner + THREAD * kThreads, kThreads * kThreads));
    if (THREAD != owner) continue;
    own = next;
    args.target.at[row + rank] = best.y;
    args.target.at[row + args.count + rank] = best.x;
  }
}
