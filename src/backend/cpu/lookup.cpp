// The ops that pick rows: of an embedding table, of a step, and of a port.

#include <algorithm>
#include <functional>

#include "backend/cpu/ops.h"

namespace sluice::cpu {
namespace {

int index_of(const FlatRow& row, Embed::Index index) {
  switch (index) {
    case Embed::Index::Token: break;
    case Embed::Index::Position: return row.position;
    case Embed::Index::Segment: return row.segment();
    case Embed::Index::Row: return row.turn().cell.row;
    case Embed::Index::Column: return row.turn().cell.column;
  }
  return row.token;
}

}  // namespace

Lookups::Lookups(const Capacity& capacity, Carver& carver) {
  int64_t width = 0;
  for (const Op& op : capacity.plan.ops) {
    const auto* embed = std::get_if<Embed>(&op);
    if (embed != nullptr && embed->residual) width = std::max(width, embed->table.columns);
  }
  scratch_ = {carver.take<float>(capacity.threads * width), width};
}

void Lookups::run(const Context& context, const Embed& embed) const {
  const Weight& table = embed.table;
  const Rows out = context[embed.out];  // which holds the residual
  const float scale = embed.scale * table.scale;
  // A table that is also the output head is read from its panels, so that the file's copy stays out of memory.
  const Panels panels = context.weights[table];
  const auto decode_row = context.kernels.for_format(table.format).decode_row;
  context.pool.for_ranges(context.rows(embed.out), 4, [&](int64_t begin, int64_t end, int thread) {
    for (int64_t row = begin; row < end; ++row) {
      const int index = index_of(context.tokens[row], embed.index);
      const std::span found(embed.residual ? scratch_[thread] : out[row], table.columns);
      if (panels.data != nullptr) {
        decode_row(panels[index / kPanelRows], index % kPanelRows, static_cast<int>(table.columns), found.data());
      } else {
        decode(table.format, table.row(index), found);
      }
      for (float& x : found) x *= scale;
      if (embed.residual) std::transform(found.begin(), found.end(), out[row], out[row], std::plus{});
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

void run(const Context& context, const Pool& op) {
  const Rows in = context[op.in];
  const int width = context.plan[op.in].width;
  context.pool.for_each(context.rows(op.out), [&](int64_t output, int /*thread*/) {
    const int64_t own = context.token_index(op.out, output);
    const auto [before, after] = context.run_around(context.tokens[own]);
    float* out = context[op.out][output];
    std::copy_n(in[op.kind == Pool::Kind::Last ? own + after : own - before], width, out);
    if (op.kind != Pool::Kind::Mean) return;
    for (int64_t row = own - before + 1; row <= own + after; ++row) {
      for (int i = 0; i < width; ++i) out[i] += in[row][i];
    }
    for (int i = 0; i < width; ++i) out[i] /= static_cast<float>(before + 1 + after);
  });
}

Ports::Ports(const Capacity& capacity, Carver& carver) {
  for (const Port& port : capacity.plan.ports) {
    ports_.push_back({carver.take<float>(port_rows(port, capacity.limits) * port.width), port.width});
    if (port.to_host) to_host_ = ports_.back().data;
  }
}

void Ports::run(const Context& context, const Feed& feed) const {
  const bool relays = context.plan.ports[feed.port].relays;
  for (int row = 0; row < context.rows(feed.out); ++row) {
    const int port_row = relays ? row : context.tokens[row].port_row();
    std::copy_n(ports_[feed.port][port_row], context.plan[feed.out].width, context[feed.out][row]);
  }
}

void Ports::run(const Context& context, const Emit& emit) const {
  const bool relays = context.plan.ports[emit.port].relays;
  for (int row = 0; row < context.rows(emit.in); ++row) {
    const int port_row = relays ? row : context.outputs[row].port_row;
    if (port_row >= 0) std::copy_n(context[emit.in][row], context.plan[emit.in].width, ports_[emit.port][port_row]);
  }
}

}  // namespace sluice::cpu
