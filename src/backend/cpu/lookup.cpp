// The ops that pick rows: of an embedding table, of a step, and of a port.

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

Ports::Ports(const Capacity& capacity, Carver& carver) {
  for (const Port& port : capacity.plan.ports) {
    ports_.push_back({carver.take<float>(port_rows(port, capacity.limits) * port.width), port.width});
    if (port.to_host) to_host_ = ports_.back().data;
  }
}

void Ports::run(const Context& context, const Feed& feed) const {
  for (int row = 0; row < context.rows(feed.out); ++row) {
    std::copy_n(ports_[feed.port][context.tokens[row].port_row()], context.plan[feed.out].width,
                context[feed.out][row]);
  }
}

void Ports::run(const Context& context, const Emit& emit) const {
  for (int row = 0; row < context.rows(emit.in); ++row) {
    const int port_row = context.outputs[row].port_row;
    if (port_row >= 0) std::copy_n(context[emit.in][row], context.plan[emit.in].width, ports_[emit.port][port_row]);
  }
}

}  // namespace sluice::cpu
