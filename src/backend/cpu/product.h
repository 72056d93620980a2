#pragma once

// A product and how threads share it, which dense layers and experts have in common.

#include "backend/cpu/kernels.h"
#include "backend/cpu/weights.h"

namespace sluice::cpu {

constexpr int kMostBlockTokens = 128;

inline bool is_quantized(const Weight& weight) { return traits(weight.format).block_weights > 1; }
inline int64_t panel_count(const Weight& weight) { return ceil_div(weight.rows, kPanelRows); }

// A product's input: rows of floats, and room for the 8-bit copy that a quantized weight multiplies.
struct Operand {
  Rows floats;
  QuantizedSpan* quantized;
  int width;
  int tokens;

  // Tokens that pass a panel together: enough to pay for decoding it, and few enough to stay in the core's own caches.
  int block_tokens() const { return width <= 4096 ? kMostBlockTokens : kMostBlockTokens / 2; }

  Operand slice(int first, int count) const {
    return {{floats[first], floats.stride}, quantized + int64_t{first} * (width / kSpan), width, count};
  }
  // A token's spans. A slice's 8-bit copy is laid out for that slice alone.
  Strided<QuantizedSpan> spans(int token) const;
  // Those of its columns that lie in [begin, end), which are multiples of kSpan.
  void quantize(const Kernels& kernels, int token, int64_t begin = 0, int64_t end = INT64_MAX) const;
};

struct Factor {
  const Weight& weight;
  Panels panels;
  const float* bias = nullptr;
};

// Panels [begin, end), less those that the matrix does not have.
struct PanelRange {
  int64_t begin;
  int64_t end;
};

// Shares panels among the threads, calling body(range). Few tokens wait for memory, which a thread reads at full speed
// only from kStreams panels at once. Ranges start at multiples of `grain`, which divides kStreams.
template <class Body>
void share_panels(ThreadPool& pool, int64_t panels, int grain, const Upcoming& upcoming, const Body& body) {
  pool.for_shares(panels, grain, kStreams, upcoming, [&](int64_t begin, int64_t end) { body({begin, end}); });
}

// out (+)= factor * in
void multiply(const Kernels& kernels, const Operand& in, const Factor& factor, PanelRange range, Rows out,
              bool accumulate);
// out = activation(factor * in)
void multiply_activated(const Kernels& kernels, const Operand& in, const Factor& factor, Activation activation,
                        PanelRange range, Rows out);
// out = gated(gate * in, up * in)
void multiply_gated(const Kernels& kernels, const Operand& in, const Factor& gate, const Factor& up,
                    const Gating& gating, PanelRange range, Rows out);

}  // namespace sluice::cpu
