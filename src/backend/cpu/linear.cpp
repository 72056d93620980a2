// The ops that multiply by dense matrices.

#include <algorithm>

#include "backend/cpu/ops.h"

namespace sluice::cpu {
namespace {

// Shares a product among the threads, calling body(panels, first token, the operand's slice from there).
// A prompt is cut along its tokens too. Cut by panels alone, a small matrix would leave each of many threads with a
// panel or two, for which it would fetch every token from the other cores' caches.
template <class Body>
void share_product(const Context& context, Value out, const Operand& in, int64_t panels, const Body& body) {
  ThreadPool& pool = context.pool;
  const int blocks = ceil_div(in.tokens, in.block_tokens());
  if (blocks <= 1)
    return share_panels(pool, panels, 1, context.weights.after(out), [&](PanelRange range) { body(range, 0, in); });
  // kStreams neighbouring panels meet every block before the next ones do, so they are read from memory once.
  pool.for_ranges(round_up(panels, kStreams) * blocks, 1, [&](int64_t begin, int64_t end, int /*thread*/) {
    while (begin < end) {
      const int64_t patch = begin / kStreams;
      const int64_t panel = patch / blocks * kStreams + begin % kStreams;
      const int64_t count = std::min(end, (patch + 1) * kStreams) - begin;
      const int token = static_cast<int>(patch % blocks) * in.block_tokens();
      body(PanelRange{panel, panel + count}, token, in.slice(token, std::min(in.block_tokens(), in.tokens - token)));
      begin += count;
    }
  });
}

}  // namespace

struct Products::Reads {
  bool floats = false;
  bool bytes = false;

  Reads& add(const Weight& weight) {
    bytes = bytes || is_quantized(weight);
    floats = floats || !is_quantized(weight);
    return *this;
  }
};

Products::Products(const Capacity& capacity, Carver& carver) {
  int64_t normalized = 0;
  int64_t quantized = 0;
  const auto admit = [&](const Input& input) {
    const ValueInfo& value = capacity.plan[input.value];
    if (input.norm)
      normalized = std::max(normalized, std::max<int64_t>(capacity.rows(value), capacity.threads) * value.width);
    quantized = std::max(quantized, capacity.rows(value) * (value.width / kSpan));
  };
  for (const Op& op : capacity.plan.ops) {
    if (const auto* linear = std::get_if<Linear>(&op)) admit(linear->in);
    if (const auto* gated = std::get_if<GatedLinear>(&op)) admit(gated->in);
    if (const auto* heads = std::get_if<HeadLinear>(&op)) admit({heads->in});
  }
  normalized_ = carver.take<float>(normalized);
  quantized_ = carver.take<QuantizedSpan>(quantized);
}

Operand Products::prepare(const Context& context, const Input& input, Reads reads) const {
  const int width = context.plan[input.value].width;
  const Rows in = context[input.value];
  const Operand operand{input.norm ? Rows{normalized_, width} : in, quantized_, width, context.rows(input.value)};
  if (!input.norm && !reads.bytes) return operand;
  context.pool.for_ranges(operand.tokens, 8, [&](int64_t begin, int64_t end, int thread) {
    // Where no weight reads the floats, a thread's tokens pass through one row, which stays in its cache.
    Operand mine = operand;
    if (input.norm && !reads.floats) mine.floats = {operand.floats[thread], 0};
    for (auto token = static_cast<int>(begin); token < end; ++token) {
      if (const auto& norm = input.norm) {
        context.kernels.rms_norm(in[token], norm->weight.data(), norm->epsilon, width, mine.floats[token]);
      }
      if (reads.bytes) mine.quantize(context.kernels, token);
    }
  });
  return operand;
}

void Products::run(const Context& context, const Linear& linear) const {
  int64_t panel_total = 0;
  Reads reads;
  for (const Projection& part : linear.parts) {
    panel_total += panel_count(part.weight);
    reads.add(part.weight);
  }
  const Operand operand = prepare(context, linear.in, reads);

  const auto multiply_panels = [&](PanelRange range, int token, const Operand& in) {
    Rows out{context[linear.out][token], context[linear.out].stride};
    for (const auto& [weight, bias] : linear.parts) {
      const int64_t panels = panel_count(weight);
      if (range.begin < panels && range.end > 0) {
        // A residual is already in the output's buffer.
        multiply(context.kernels, in, {weight, context.weights[weight], bias.empty() ? nullptr : bias.data()}, range,
                 out, linear.residual.has_value());
      }
      range = {range.begin - panels, range.end - panels};
      out.data += weight.rows;
    }
  };
  const VocabularyGap gap = linear.out == context.plan.shortlists.logits ? context.step.gap : VocabularyGap{};
  const int64_t first_skipped = gap.begin / kPanelRows;
  const int64_t skipped = gap.size() / kPanelRows;
  share_product(context, linear.out, operand, panel_total - skipped,
                [&](PanelRange range, int token, const Operand& in) {
                  if (range.begin < first_skipped)
                    multiply_panels({range.begin, std::min(range.end, first_skipped)}, token, in);
                  if (range.end > first_skipped)
                    multiply_panels({std::max(range.begin, first_skipped) + skipped, range.end + skipped}, token, in);
                });
}

void Products::run(const Context& context, const GatedLinear& gated) const {
  const Operand operand = prepare(context, gated.in, Reads().add(gated.gate).add(gated.up));
  const Factor gate{gated.gate, context.weights[gated.gate]};
  const Factor up{gated.up, context.weights[gated.up]};
  const Rows out = context[gated.out];
  share_product(context, gated.out, operand, panel_count(gated.gate),
                [&](PanelRange range, int token, const Operand& in) {
                  multiply_gated(context.kernels, in, gate, up, gated.gating, range, {out[token], out.stride});
                });
}

void Products::run(const Context& context, const HeadLinear& linear) const {
  const Rows in = context[linear.in];
  const Rows out = context[linear.out];
  const int tokens = context.rows(linear.in);
  const int64_t heads = std::ssize(linear.matrices);
  context.pool.for_each(heads, [&](int64_t head, int /*thread*/) {
    const Weight& weight = linear.matrices[head];
    const auto columns = static_cast<int>(weight.columns);
    const Operand operand{{in.data + head * (in.stride / heads), in.stride},
                          quantized_ + head * tokens * (columns / kSpan),
                          columns,
                          tokens};
    const Rows to{out.data + head * (out.stride / heads), out.stride};
    for (int token = 0; token < tokens; ++token) {
      if (is_quantized(weight)) operand.quantize(context.kernels, token);
      std::copy_n(operand.floats[token] + columns, in.stride / heads - columns, to[token] + weight.rows);
    }
    multiply(context.kernels, operand, {weight, context.weights[weight]}, {0, panel_count(weight)}, to, false);
  });
}

}  // namespace sluice::cpu
