// The arithmetic in plain loops, for any processor.

#include "backend/cpu/stored/kernels.h"

#include <cstring>
#include <span>

#include "base/half.h"

namespace sluice::cpu {
namespace {

using int8::kSpanColumns;
using int8::kStripColumns;
using int8::kStripSpans;
using Chain = std::array<float, kStripSpans>;
using RowSums = std::array<std::array<Chain, int8::kChains>, kTokensAtOnce>;

struct DecodedGroup {
  std::array<int8_t, kSpanColumns> codes;
  int columns;
  float scale;
  bool has_offset;
  float offset;
};

void add_group(const DecodedGroup& group, const StoredProduct& product, int column, RowSums& sums) {
  const int span = column / kSpanColumns % kStripSpans;
  for (int token = 0; token < product.tokens; ++token) {
    const Strip& in = product.in[token][column / kStripColumns];
    const int8_t* values = &in.rounded[span][column % kSpanColumns];
    int32_t dot = 0;
    int32_t total = 0;
    for (int i = 0; i < group.columns; ++i) {
      dot += group.codes[i] * values[i];
      total += values[i];
    }
    float& sum = sums[token][column / kStripColumns % int8::kChains][span];
    sum = std::fma(static_cast<float>(dot), group.scale * in.scales[span], sum);
    if (group.has_offset) sum = std::fma(group.offset, in.scales[span] * static_cast<float>(total), sum);
  }
}

template <class Block>
void add_row(std::type_identity<Block> /*type*/, const StoredProduct& product, const std::byte* row, RowSums& sums) {
  for (int column = 0; column < product.columns; column += Block::kWeights, row += sizeof(Block)) {
    Block block;
    std::memcpy(&block, row, sizeof block);
    for (int index = 0; index < Block::kWeights / Block::kGroup; ++index) {
      DecodedGroup group{
          {}, Block::kGroup, scale_of_group(block, index), kHasOffsets<Block>, offset_of_group(block, index)};
      for (int i = 0; i < Block::kGroup; ++i)
        group.codes[i] = static_cast<int8_t>(signed_code(block, index * Block::kGroup + i));
      add_group(group, product, column + index * Block::kGroup, sums);
    }
  }
}

void add_unquantized_row(Format format, const StoredProduct& product, const std::byte* row, RowSums& sums) {
  std::array<float, kStripColumns> weights;
  for (int first = 0; first < product.columns; first += kStripColumns) {
    const int count = std::min(kStripColumns, product.columns - first);
    decode(format, row + stored_bytes(format, first), std::span(weights).first(count));
    for (int i = 0; i < count; ++i) {
      const float weight = f16_to_float(float_to_f16(weights[i] * product.f16_scale));
      for (int token = 0; token < product.tokens; ++token) {
        float& sum = sums[token][first / kStripColumns % int8::kChains][i % kStripSpans];
        sum = std::fma(weight, product.in[token][first / kStripColumns].values[i], sum);
      }
    }
  }
}

template <Format kFormat>
void add_row(std::type_identity<Unquantized<kFormat>> /*type*/, const StoredProduct& product, const std::byte* row,
             RowSums& sums) {
  add_unquantized_row(kFormat, product, row, sums);
}

void multiply(Format format, const StoredProduct& product) {
  for (int row = 0; row < product.rows; ++row) {
    RowSums sums{};
    visit_block(format, [&](auto type) { add_row(type, product, product.data + row * product.row_bytes, sums); });
    for (int token = 0; token < product.tokens; ++token) {
      float total = 0;
      for (const Chain& x : sums[token]) total += ((x[0] + x[1]) + (x[2] + x[3])) + ((x[4] + x[5]) + (x[6] + x[7]));
      product.out[token][row] = total;
    }
  }
}

}  // namespace

const StoredKernels& portable_stored_kernels() {
  static constexpr StoredKernels kKernels{multiply, round_span, finish_sums, gate_values};
  return kKernels;
}

}  // namespace sluice::cpu
