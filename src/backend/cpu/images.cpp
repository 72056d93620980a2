// Splice, Copy and Deliver.

#include <algorithm>

#include "backend/cpu/ops.h"

namespace sluice::cpu {
namespace {

void copy_columns(ThreadPool& pool, ConstRows from, Rows to, int rows, int columns, Bounds bounds, bool adds) {
  pool.for_ranges(rows, 16, [&](int64_t begin, int64_t end, int /*thread*/) {
    for (int64_t row = begin; row < end; ++row) {
      const float* __restrict in = from[row];
      float* __restrict out = to[row];
      for (int i = 0; i < columns; ++i) {
        const float x = std::min(std::max(in[i], bounds.lowest), bounds.highest);
        out[i] = adds ? out[i] + x : x;
      }
    }
  });
}

}  // namespace

MediaPort::MediaPort(const Capacity& capacity, Carver& carver)
    : layout_(capacity.plan, capacity.limits), floats_(carver.take<float>(layout_.size)) {}

void MediaPort::run(const Context& context, const Splice& op) const {
  const Rows out = context[op.out];  // which holds the residual
  for (const auto& [span, first_row, offset] : context.spans) {
    copy_columns(context.pool, {floats_ + offset + op.first_column, brought_width(context.plan, op)},
                 {out[first_row], out.stride}, span->count, context.plan[op.out].width, {}, op.adds);
  }
}

void MediaPort::run(const Context& context, const Deliver& op) const {
  copy_columns(context.pool, context[op.in],
               {floats_ + layout_.delivered + op.first_column, context.plan.image.row_width}, context.rows(op.in),
               context.plan[op.in].width, {}, false);
}

void run(const Context& context, const Copy& op) {
  const int columns = op.group * context.plan[op.in].width;
  const Rows out = context[op.out];
  copy_columns(context.pool, {context[op.in].data, columns}, {out.data + op.first_column, out.stride},
               context.rows(op.out), columns, op.bounds, false);
}

}  // namespace sluice::cpu
