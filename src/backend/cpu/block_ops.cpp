// The ops of a drafter that guesses a block at once.

#include <algorithm>
#include <cmath>

#include "backend/cpu/ops.h"

namespace sluice::cpu {

void run(const Context& context, const BlockConvolution& op) {
  const int64_t width = context.plan[op.in].width;
  const int64_t taps = std::ssize(op.taps) / width;
  const int64_t groups = width / op.group;
  context.pool.for_each(context.rows(op.out), [&](int64_t row, int /*thread*/) {
    const FlatRow& token = context.tokens[row];
    float* out = context[op.out][row];
    std::fill_n(out, width, 0.0F);
    for (int64_t tap = 0; tap < taps && tap <= token.position - token.run->position; ++tap) {
      const float* in = context[op.in][row - tap];
      const float* weights = &op.taps[tap * width];
      const float* offsets = context[op.offsets][row] + op.first_offset + tap * groups;
      for (int64_t group = 0; group < groups; ++group) {
        for (int64_t i = group * op.group; i < (group + 1) * op.group; ++i)
          out[i] += (weights[i] + offsets[group]) * in[i];
      }
    }
  });
}

void run(const Context& context, const Candidates& op) {
  context.pool.for_each(context.rows(op.out), [&](int64_t row, int /*thread*/) {
    const float* logits = context[op.logits][row];
    float* ids = context[op.out][row];
    float* best = ids + op.count;
    std::fill_n(ids, op.count, 0.0F);
    std::fill_n(best, op.count, -INFINITY);
    for (int id = 0; id < context.plan[op.logits].width; ++id) {
      if (!(logits[id] > best[op.count - 1])) continue;
      int rank = op.count - 1;
      for (; rank > 0 && logits[id] > best[rank - 1]; --rank) {
        best[rank] = best[rank - 1];
        ids[rank] = ids[rank - 1];
      }
      best[rank] = logits[id];
      ids[rank] = static_cast<float>(id);
    }
    if (op.extra) std::copy_n(context[*op.extra][row], context.plan[*op.extra].width, best + op.count);
  });
}

}  // namespace sluice::cpu
