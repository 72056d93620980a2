// The ops that pick rows: of an embedding table, and of a step.

#include <algorithm>

#include "backend/cpu/ops.h"

namespace sluice::cpu {

void run(const Context& context, const Embed& embed) {
  const Weight& table = embed.table;
  const Rows out = context[embed.out];
  // A table that is also the output head is read from its panels, so that the file's copy stays out of memory.
  const Panels panels = context.weights[table];
  const auto decode_row = context.kernels.for_format(table.format).decode_row;
  context.pool.for_ranges(context.rows(embed.out), 4, [&](int64_t begin, int64_t end, int /*thread*/) {
    for (int64_t row = begin; row < end; ++row) {
      const Token token = context.tokens[row].token;
      if (panels.data != nullptr) {
        decode_row(panels[token / kPanelRows], token % kPanelRows, static_cast<int>(table.columns), out[row]);
      } else {
        decode(table.format, table.row(token), {out[row], static_cast<size_t>(table.columns)});
      }
      for (float& x : std::span(out[row], table.columns)) x *= embed.scale;
    }
  });
}

void run(const Context& context, const SelectRows& select) {
  const Rows in = context[select.in];
  const Rows out = context[select.out];
  for (int row = 0; row < context.rows(select.out); ++row) {
    std::copy_n(in[context.step.outputs[row].row], context.plan[select.in].width, out[row]);
  }
}

}  // namespace sluice::cpu
