#include "backend/cpu/product.h"

#include <algorithm>

#include "backend/cpu/prefetch.h"

namespace sluice::cpu {
namespace {

constexpr int kFewTokens = 16;
constexpr int kPatchRows = kStreams * kPanelRows;
constexpr int kPrefetchBytes = 1536;

// The part of a product that is computed at one go: a block of tokens, and up to kStreams evenly spaced panels.
struct Patch {
  int token;
  int tokens;
  int64_t panel;
  int64_t spacing;
  int panels;
  int64_t matrix_rows;

  // Calls body(first sum, first row of the matrix, rows) for each panel.
  template <class Body>
  void for_panels(const Body& body) const {
    for (int index = 0; index < panels; ++index) {
      const int64_t row = (panel + index * spacing) * kPanelRows;
      if (row + kPanelRows <= matrix_rows) {
        body(index * kPanelRows, row, std::integral_constant<int, kPanelRows>{});
      } else {
        body(index * kPanelRows, row, static_cast<int>(matrix_rows - row));
      }
    }
  }
};

// A patch's sums, a row for each token.
struct alignas(64) Sums : std::array<float, size_t{kMostBlockTokens} * kPatchRows> {
  Rows rows() { return {data(), kPatchRows}; }
};

// Covers every token and those of the panels in [begin, end) that the weight has. Few tokens wait for the weights, so
// the range is cut into kStreams parts that are read side by side. Many wait for their outputs, so a patch's are
// neighbours.
template <class Body>
void for_patches(const Weight& weight, int64_t begin, int64_t end, const Operand& in, const Body& body) {
  begin = std::max<int64_t>(begin, 0);
  end = std::min(end, panel_count(weight));
  const int64_t patches = ceil_div(end - begin, kStreams);
  const bool few = in.tokens <= kFewTokens;
  const int64_t spacing = few ? patches : 1;
  for (int64_t index = 0; index < patches; ++index) {
    const int64_t panel = begin + (few ? index : index * kStreams);
    const auto panels = static_cast<int>(std::min<int64_t>(kStreams, ceil_div(end - panel, spacing)));
    for (int token = 0; token < in.tokens; token += in.block_tokens()) {
      body(Patch{token, std::min(in.block_tokens(), in.tokens - token), panel, spacing, panels, weight.rows});
    }
  }
}

// Sets the patch's sums to its products, times the weight's scale, and their bias.
void multiply_patch(const Kernels& all, const Operand& in, const Factor& factor, const Patch& patch, Rows sums) {
  const FormatKernels kernels = all.for_format(factor.weight.format);
  const Panels& panels = factor.panels;
  // Zen 4 reads several streams faster by way of L2, but one by way of L1, and the float product may read only one.
  const CacheLevel level = kernels.float_product != nullptr ? CacheLevel::L1 : CacheLevel::L2;
  const PanelSet set{panels[patch.panel], patch.spacing * panels.panel_bytes, patch.panels, kPrefetchBytes, level};
  const Operand block = in.slice(patch.token, patch.tokens);
  if (kernels.float_product != nullptr) {
    kernels.float_product({block.floats, patch.tokens, set, in.width, sums});
  } else {
    kernels.int_product({{block.quantized, patch.tokens}, patch.tokens, set, in.width, sums});
  }
  if (const float scale = factor.weight.scale; scale != 1) {
    for (int token = 0; token < patch.tokens; ++token) {
      for (int i = 0; i < patch.panels * kPanelRows; ++i) sums[token][i] *= scale;
    }
  }
  for (int token = 0; token < patch.tokens && factor.bias != nullptr; ++token) {
    patch.for_panels([&](int first, int64_t row, auto rows) {
      float* __restrict to = sums[token] + first;
      for (int i = 0; i < rows; ++i) to[i] += factor.bias[row + i];
    });
  }
}

// Puts the sums of the patch's token `token` in their places.
void deliver(const Patch& patch, int token, ConstRows sums, Rows out, bool accumulate = false) {
  constexpr int kTokensAhead = 6;
  patch.for_panels([&](int first, int64_t row, auto rows) {
    if (token + kTokensAhead < patch.tokens) prefetch_to_write(out[patch.token + token + kTokensAhead] + row);
    const float* from = sums[token] + first;
    float* __restrict to = out[patch.token + token] + row;
    for (int i = 0; i < rows; ++i) to[i] = accumulate ? from[i] + to[i] : from[i];
  });
}

}  // namespace

Strided<QuantizedSpan> Operand::spans(int token) const {
  const int first = round_down(token, block_tokens());
  const Operand block = slice(first, std::min(block_tokens(), tokens - first));
  return {block.quantized + (token - first), block.tokens};
}

void Operand::quantize(const Kernels& kernels, int token, int64_t begin, int64_t end) const {
  const auto first = static_cast<int>(std::max<int64_t>(begin, 0));
  const auto columns = static_cast<int>(std::min<int64_t>(end, width)) - first;
  const Strided<QuantizedSpan> out = spans(token);
  kernels.quantize(floats[token] + first, columns / kSpan, out[first / kSpan], static_cast<int>(out.stride));
}

void multiply(const Kernels& kernels, const Operand& in, const Factor& factor, PanelRange range, Rows out,
              bool accumulate) {
  Sums sums;
  for_patches(factor.weight, range.begin, range.end, in, [&](const Patch& patch) {
    multiply_patch(kernels, in, factor, patch, sums.rows());
    for (int token = 0; token < patch.tokens; ++token) deliver(patch, token, sums.rows(), out, accumulate);
  });
}

void multiply_activated(const Kernels& kernels, const Operand& in, const Factor& factor, Activation activation,
                        PanelRange range, Rows out) {
  Sums sums;
  for_patches(factor.weight, range.begin, range.end, in, [&](const Patch& patch) {
    multiply_patch(kernels, in, factor, patch, sums.rows());
    for (int token = 0; token < patch.tokens; ++token) {
      kernels.activate(activation, sums.rows()[token], patch.panels * kPanelRows);
      deliver(patch, token, sums.rows(), out);
    }
  });
}

void multiply_gated(const Kernels& kernels, const Operand& in, const Factor& gate, const Factor& up,
                    const Gating& gating, PanelRange range, Rows out) {
  Sums gates;
  Sums ups;
  for_patches(gate.weight, range.begin, range.end, in, [&](const Patch& patch) {
    multiply_patch(kernels, in, gate, patch, gates.rows());
    multiply_patch(kernels, in, up, patch, ups.rows());
    for (int token = 0; token < patch.tokens; ++token) {
      kernels.apply_gate(gating, gates.rows()[token], ups.rows()[token], patch.panels * kPanelRows);
      deliver(patch, token, gates.rows(), out);
    }
  });
}

}  // namespace sluice::cpu
