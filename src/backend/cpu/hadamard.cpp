#include <algorithm>
#include <cmath>

#include "backend/cpu/ops.h"

namespace sluice::cpu {

void transform_hadamard(std::span<float> row, int order) {
  if (order == 0) return;
  for (size_t distance = 1; distance < static_cast<size_t>(order); distance *= 2) {
    for (size_t first = 0; first < row.size(); first += 2 * distance) {
      for (size_t i = first; i < first + distance; ++i) {
        const float sum = row[i] + row[i + distance];
        row[i + distance] = row[i] - row[i + distance];
        row[i] = sum;
      }
    }
  }
  const float scale = 1 / std::sqrt(static_cast<float>(order));
  for (float& x : row) x *= scale;
}

void run(const Context& context, const Hadamard& op) {
  const int width = context.plan[op.out].width;
  context.pool.for_ranges(context.rows(op.out), 4, [&](int64_t begin, int64_t end, int /*thread*/) {
    for (int64_t row = begin; row < end; ++row) {
      const std::span out(context[op.out][row], width);
      std::copy_n(context[op.in][row], width, out.begin());
      transform_hadamard(out, op.order);
    }
  });
}

}  // namespace sluice::cpu
