// The ops on several residual streams.

#include <algorithm>
#include <cmath>

#include "backend/cpu/ops.h"

namespace sluice::cpu {

void run(const Context& context, const MixStreams& op) {
  constexpr int kPiece = 256;
  const int width = context.plan[op.out].width;
  const int streams = context.plan[op.in].width / width;
  const int pieces = ceil_div(width, kPiece);
  context.pool.for_ranges(int64_t{context.rows(op.out)} * pieces, 4, [&](int64_t begin, int64_t end, int /*thread*/) {
    std::array<float, kPiece> gates{};
    for (int64_t task = begin; task < end; ++task) {
      const int64_t row = task / pieces;
      const int64_t first = task % pieces * kPiece;
      const auto count = static_cast<int>(std::min<int64_t>(kPiece, width - first));
      std::array<float, kPiece> sums{};
      for (int64_t column = first; column < int64_t{streams} * width; column += width) {
        std::copy_n(context[op.gates][row] + column, count, gates.begin());
        context.kernels.activate(Activation::Sigmoid, gates.data(), round_up(count, kPanelRows));
        const float* in = context[op.in][row] + column;
        for (int i = 0; i < count; ++i) sums[i] += in[i] * gates[i];
      }
      float* out = context[op.out][row] + first;
      for (int i = 0; i < count; ++i) out[i] = sums[i] / static_cast<float>(streams);
    }
  });
}

void run(const Context& context, const SpreadStreams& op) {
  const int width = context.plan[op.in].width;
  const int streams = context.plan[op.out].width / width;
  context.pool.for_ranges(int64_t{context.rows(op.out)} * streams, 4, [&](int64_t begin, int64_t end, int /*thread*/) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t row = task / streams;
      const int64_t stream = task % streams;
      const float share = op.gates ? op.gain / (1 + std::exp(-context[*op.gates][row][stream])) : 1;
      const float* in = context[op.in][row];
      float* out = context[op.out][row] + stream * width;  // which holds the residual
      if (!op.residual) std::fill_n(out, width, 0.0F);
      for (int i = 0; i < width; ++i) out[i] += in[i] * share;
    }
  });
}

void run(const Context& context, const MatchStreams& op) {
  const int streams = context.plan[op.out].width;
  const int width = context.plan[op.first].width / streams;
  context.pool.for_each(int64_t{context.rows(op.out)} * streams, [&](int64_t task, int /*thread*/) {
    const float* first = context[op.first][task / streams] + task % streams * width;
    const float* second = context[op.second][task / streams] + task % streams * width;
    float match = 0;
    for (int i = 0; i < width; ++i) match += first[i] * second[i];
    match /= std::sqrt(static_cast<float>(width));
    context[op.out].data[task] = match == 0 ? 0 : std::copysign(std::sqrt(std::max(std::abs(match), 1e-6F)), match);
  });
}

}  // namespace sluice::cpu
