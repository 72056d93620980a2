#include <algorithm>
#include <cmath>

#include "backend/cpu/ops.h"

namespace sluice::cpu {
namespace {

// A row goes through in pieces of this many columns, which the gate's kernel may overrun.
constexpr int kPiece = 256;
using Piece = std::array<float, kPiece>;

// The mean of term(x) over the row, in partial sums that the compiler keeps in vectors.
float mean_of(std::span<const float> row, const auto& term) {
  std::array<float, kPanelRows> sums{};
  size_t i = 0;
  for (; i + kPanelRows <= row.size(); i += kPanelRows) {
    for (size_t lane = 0; lane < kPanelRows; ++lane) sums[lane] += term(row[i + lane]);
  }
  float total = 0;
  for (const float x : row.subspan(i)) total += term(x);
  for (const float part : sums) total += part;
  return total / static_cast<float>(row.size());
}

// What a norm does to a group before its weights: (x - mean) * factor.
struct Standardization {
  float mean = 0;
  float factor = 1;

  static Standardization of(const Norm& norm, std::span<const float> group) {
    const float mean = norm.kind == Norm::Kind::Layer ? mean_of(group, [](float x) { return x; }) : 0;
    const float variance = mean_of(group, [mean](float x) { return (x - mean) * (x - mean); });
    return {mean, 1 / std::sqrt(variance + norm.epsilon)};
  }
};

// Columns [first, first + width) of a row, which are one group of the norm if there is one.
void combine_group(const Context& context, const Combine& op, int64_t row, int first, int width) {
  const std::span<const float> in(context[op.in][row] + op.first_column + first, width);
  const auto [mean, factor] = op.norm ? Standardization::of(*op.norm, in) : Standardization{};
  Piece x{};
  Piece gate{};
  for (int start = 0; start < width; start += kPiece) {
    const int count = std::min(kPiece, width - start);
    std::copy_n(&in[start], count, x.begin());
    if (op.norm) {
      const size_t at = first % op.norm->weight.size() + start;
      const float* weight = &op.norm->weight[at];
      for (int i = 0; i < count; ++i) x[i] = (x[i] - mean) * factor * weight[i];
      if (!op.norm->bias.empty()) {
        const float* bias = &op.norm->bias[at];
        for (int i = 0; i < count; ++i) x[i] += bias[i];
      }
    }
    if (op.activation != Activation::Identity)
      context.kernels.activate(op.activation, x.data(), round_up(count, kPanelRows));
    if (op.gate) {
      const Rows gates = context[*op.gate];
      for (int i = 0; i < count; ++i) gate[i] = gates[row][gates.stride == 1 ? 0 : first + start + i];
      context.kernels.apply_gate(op.gating, gate.data(), x.data(), round_up(count, kPanelRows));
      x = gate;
    }
    float* out = context[op.out][row] + first + start;  // which holds the residual
    if (op.residual) {
      for (int i = 0; i < count; ++i) x[i] += out[i];
    }
    for (int i = 0; i < count; ++i) out[i] = x[i] * op.scale;
    if (op.softcap != 0) {
      for (int i = 0; i < count; ++i) out[i] = op.softcap * std::tanh(out[i] / op.softcap);
    }
  }
}

}  // namespace

void run(const Context& context, const Combine& op) {
  constexpr int kTaskColumns = 8192;
  const int width = context.plan[op.out].width;
  const int length = op.norm ? op.norm->group_size() : std::min(width, kTaskColumns);
  const int groups = ceil_div(width, length);
  context.pool.for_ranges(int64_t{context.rows(op.out)} * groups, ceil_div(kTaskColumns, length),
                          [&](int64_t begin, int64_t end, int /*thread*/) {
                            for (int64_t index = begin; index < end; ++index) {
                              const int first = static_cast<int>(index % groups) * length;
                              combine_group(context, op, index / groups, first, std::min(length, width - first));
                            }
                          });
}

}  // namespace sluice::cpu
