#pragma once

// The inner loops of HostProducts: common/int8_arithmetic.h on rows as a file stores them.

#include <algorithm>
#include <array>
#include <type_traits>

#include "backend/common/int8_arithmetic.h"
#include "backend/host_products.h"
#include "backend/options.h"
#include "checkpoint/codebook_blocks.h"
#include "checkpoint/level_blocks.h"

namespace sluice::cpu {

// One token's activations over a strip, with zeros beyond the end of its row.
struct alignas(64) Strip {
  using Span = std::array<int8_t, int8::kSpanColumns>;
  std::array<Span, int8::kStripSpans> rounded;
  // The same in the orders of decode_fields.h.
  std::array<std::array<Span, 2>, int8::kStripSpans / 2> paired;
  std::array<Span, int8::kStripSpans> dealt;
  std::array<float, int8::kStripSpans> scales;
  std::array<std::array<int32_t, int8::kStripSpans>, 2> half_sums;
  alignas(64) std::array<float, int8::kStripColumns> values;
};

constexpr int kTokensAtOnce = 4;

// out[token][row] = the row's product with the token, for rows that follow one another
struct StoredProduct {
  const std::byte* data = nullptr;
  int64_t row_bytes = 0;
  int rows = 0;
  int columns = 0;
  float f16_scale = 1;
  int tokens = 0;
  std::array<const Strip*, kTokensAtOnce> in{};
  std::array<float*, kTokensAtOnce> out{};
};

struct StoredKernels {
  void (*multiply)(Format format, const StoredProduct& product);
  // Fills span `span` of a row with `count` values, and zeros after them.
  void (*round)(const float* values, int count, Strip* row, int span);
  // sums = fma(sums, scale, bias)
  void (*finish)(float* sums, int count, float scale, const float* bias);
  // up = gated(gate, up), or without gates activation(up)
  void (*gate)(const Gating& gating, const float* gate, float* up, int count);
};

// Every set gives the same bits.
const StoredKernels& best_stored_kernels(const BackendOptions& options);
const StoredKernels& portable_stored_kernels();
#if defined(__x86_64__)
const StoredKernels& avx2_stored_kernels();
const StoredKernels& avx512_stored_kernels();
#endif

// ---- What each set compiles for itself.

SLUICE_EVERYWHERE void round_span(const float* values, int count, Strip* row, int span) {
  Strip& strip = row[span / int8::kStripSpans];
  span %= int8::kStripSpans;
  std::array<float, int8::kSpanColumns> own{};
  std::copy_n(values, count, own.begin());
  uint32_t largest = 0;
  for (const float value : own) largest = std::max(largest, int8::magnitude_bits(value));
  const int8::SpanRounding rounding(largest);
  Strip::Span rounded;
  for (int i = 0; i < int8::kSpanColumns; ++i) rounded[i] = rounding(own[i]);
  for (int field = 0; field < 4; ++field) {
    int8_t* dealt = &strip.dealt[span / 2 % 2 * 4 + field][span / 4 * 16 + span % 2 * 8];
    for (int byte = 0; byte < 8; ++byte) dealt[byte] = rounded[4 * byte + field];
  }
  for (int half = 0; half < 2; ++half) {
    int32_t sum = 0;
    for (int i = 0; i < 16; ++i) sum += rounded[16 * half + i];
    strip.half_sums[half][span] = sum;
    std::copy_n(&rounded[16 * half], 16, &strip.paired[span % 4][half][span / 4 * 16]);
  }
  strip.rounded[span] = rounded;
  strip.scales[span] = rounding.scale;
  std::copy(own.begin(), own.end(), strip.values.begin() + ptrdiff_t{span} * int8::kSpanColumns);
}

SLUICE_EVERYWHERE void finish_sums(float* sums, int count, float scale, const float* bias) {
  for (int i = 0; i < count; ++i) sums[i] = fmaf(sums[i], scale, bias != nullptr ? bias[i] : 0);
}

SLUICE_EVERYWHERE void gate_values(const Gating& gating, const float* gate, float* up, int count) {
  for (int i = 0; i < count; ++i)
    up[i] = gate != nullptr ? int8::gated(gating, gate[i], up[i]) : int8::activated(gating.activation, up[i]);
}

// ---- Every block as scale * code + offset, with a code that fits a signed byte.

// IQ1_S shifts all of a group one way, which is an offset. IQ1_M shifts each entry, which is part of its codes.
template <class Block>
constexpr bool kHasOffsets = std::is_same_v<Block, blocks::IQ1_S> || requires(Block block) {
  block.m;
}
|| requires(Block block) { block.dmin; };

template <class Block>
constexpr int signed_code(const Block& block, int i) {
  if constexpr (blocks::HasLevels<Block>) {
    return Block::kLevels[block.code(i)];
  } else if constexpr (!blocks::HasCodebook<Block>) {
    return block.code(i) - Block::kZero;
  } else {
    const int level = Block::level(block.entry(i / Block::kWidth), i % Block::kWidth);
    if constexpr (Block::kSigns != blocks::Signs::None) {
      return blocks::negative(block, i) ? -level : level;
    } else {
      return 8 * level + (kHasOffsets<Block> ? 0 : block.lowered(i / 8) ? -1 : 1);
    }
  }
}

// What a step of the codes is worth beside the block's own scales.
template <class Block>
constexpr float code_unit() {
  if constexpr (blocks::HasCodebook<Block>) {
    return Block::kSigns == blocks::Signs::None ? blocks::kIq1Shift : Block::kUnit;
  } else {
    return 1;
  }
}

template <class Block>
constexpr float scale_of_group(const Block& block, int group) {
  if constexpr (requires { block.scale_byte(group); }) {
    return Block::widen(block.scale_byte(group));
  } else {
    return f16_to_float(blocks::d_bits(block)) * static_cast<float>(block.group_scale(group)) * code_unit<Block>();
  }
}

template <class Block>
constexpr float offset_of_group(const Block& block, int group) {
  if constexpr (std::is_same_v<Block, blocks::IQ1_S>) {
    return block.lowered(4 * group) ? -scale_of_group(block, group) : scale_of_group(block, group);
  } else {
    return block.offset(group);
  }
}

template <Format kFormat>
struct Unquantized {};

// Calls visit(std::type_identity<Block>) for the format's block.
template <class Visitor>
void visit_block(Format format, const Visitor& visit) {
  using std::type_identity;
  switch (format) {
    case Format::F32: return visit(type_identity<Unquantized<Format::F32>>{});
    case Format::F16: return visit(type_identity<Unquantized<Format::F16>>{});
    case Format::BF16: return visit(type_identity<Unquantized<Format::BF16>>{});
    case Format::F8_E4M3: return visit(type_identity<Unquantized<Format::F8_E4M3>>{});
    case Format::Q4_0: return visit(type_identity<blocks::Q4_0>{});
    case Format::Q4_1: return visit(type_identity<blocks::Q4_1>{});
    case Format::Q5_0: return visit(type_identity<blocks::Q5_0>{});
    case Format::Q5_1: return visit(type_identity<blocks::Q5_1>{});
    case Format::Q8_0: return visit(type_identity<blocks::Q8_0>{});
    case Format::Q4_K: return visit(type_identity<blocks::Q4_K>{});
    case Format::Q5_K: return visit(type_identity<blocks::Q5_K>{});
    case Format::Q6_K: return visit(type_identity<blocks::Q6_K>{});
    case Format::Q2_K: return visit(type_identity<blocks::Q2_K>{});
    case Format::Q3_K: return visit(type_identity<blocks::Q3_K>{});
    case Format::IQ1_S: return visit(type_identity<blocks::IQ1_S>{});
    case Format::IQ1_M: return visit(type_identity<blocks::IQ1_M>{});
    case Format::IQ2_XXS: return visit(type_identity<blocks::IQ2_XXS>{});
    case Format::IQ2_XS: return visit(type_identity<blocks::IQ2_XS>{});
    case Format::IQ2_S: return visit(type_identity<blocks::IQ2_S>{});
    case Format::IQ3_XXS: return visit(type_identity<blocks::IQ3_XXS>{});
    case Format::IQ3_S: return visit(type_identity<blocks::IQ3_S>{});
    case Format::IQ4_NL: return visit(type_identity<blocks::IQ4_NL>{});
    case Format::IQ4_XS: return visit(type_identity<blocks::IQ4_XS>{});
    case Format::MXFP4: return visit(type_identity<blocks::MXFP4>{});
    case Format::NVFP4: return visit(type_identity<blocks::NVFP4>{});
    case Format::TQ1_0: return visit(type_identity<blocks::TQ1_0>{});
    case Format::TQ2_0: return visit(type_identity<blocks::TQ2_0>{});
    case Format::Q1_0: return visit(type_identity<blocks::Q1_0>{});
    case Format::Q2_0: return visit(type_identity<blocks::Q2_0>{});
  }
}

}  // namespace sluice::cpu
