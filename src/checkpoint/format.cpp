#include "checkpoint/format.h"

#include <array>
#include <cstring>

#include "checkpoint/codebook_blocks.h"
#include "checkpoint/level_blocks.h"

namespace sluice {
namespace {

template <class Block>
constexpr FormatTraits quantized(Format format, std::string_view name, uint32_t gguf_type) {
  return {format, name, gguf_type, Block::kWeights, sizeof(Block)};
}

// In the order of the enumeration.
constexpr std::array kFormats = {
    FormatTraits{Format::F32, "F32", 0, 1, 4},
    FormatTraits{Format::F16, "F16", 1, 1, 2},
    FormatTraits{Format::BF16, "BF16", 30, 1, 2},
    quantized<blocks::Q4_0>(Format::Q4_0, "Q4_0", 2),
    quantized<blocks::Q4_1>(Format::Q4_1, "Q4_1", 3),
    quantized<blocks::Q5_0>(Format::Q5_0, "Q5_0", 6),
    quantized<blocks::Q5_1>(Format::Q5_1, "Q5_1", 7),
    quantized<blocks::Q8_0>(Format::Q8_0, "Q8_0", 8),
    quantized<blocks::Q4_K>(Format::Q4_K, "Q4_K", 12),
    quantized<blocks::Q5_K>(Format::Q5_K, "Q5_K", 13),
    quantized<blocks::Q6_K>(Format::Q6_K, "Q6_K", 14),
    quantized<blocks::Q2_K>(Format::Q2_K, "Q2_K", 10),
    quantized<blocks::Q3_K>(Format::Q3_K, "Q3_K", 11),
    quantized<blocks::IQ1_S>(Format::IQ1_S, "IQ1_S", 19),
    quantized<blocks::IQ1_M>(Format::IQ1_M, "IQ1_M", 29),
    quantized<blocks::IQ2_XXS>(Format::IQ2_XXS, "IQ2_XXS", 16),
    quantized<blocks::IQ2_XS>(Format::IQ2_XS, "IQ2_XS", 17),
    quantized<blocks::IQ2_S>(Format::IQ2_S, "IQ2_S", 22),
    quantized<blocks::IQ3_XXS>(Format::IQ3_XXS, "IQ3_XXS", 18),
    quantized<blocks::IQ3_S>(Format::IQ3_S, "IQ3_S", 21),
    quantized<blocks::IQ4_NL>(Format::IQ4_NL, "IQ4_NL", 20),
    quantized<blocks::IQ4_XS>(Format::IQ4_XS, "IQ4_XS", 23),
    quantized<blocks::MXFP4>(Format::MXFP4, "MXFP4", 39),
    quantized<blocks::NVFP4>(Format::NVFP4, "NVFP4", 40),
    quantized<blocks::TQ1_0>(Format::TQ1_0, "TQ1_0", 34),
    quantized<blocks::TQ2_0>(Format::TQ2_0, "TQ2_0", 35),
    quantized<blocks::Q1_0>(Format::Q1_0, "Q1_0", 41),
    quantized<blocks::Q2_0>(Format::Q2_0, "Q2_0", 42),
    FormatTraits{Format::F8_E4M3, "F8_E4M3", 43, 1, 1},
};

template <class T>
T read_and_advance(const std::byte*& stored) {
  T value;
  std::memcpy(&value, stored, sizeof value);
  stored += sizeof value;
  return value;
}

template <class Bits, float (*kWiden)(Bits)>
void decode_floats(const std::byte* stored, std::span<float> values) {
  for (float& value : values) value = kWiden(read_and_advance<Bits>(stored));
}

template <class Block>
float scale_of(const Block& block, int group) {
  if constexpr (requires { block.scale_byte(group); }) {
    return Block::widen(block.scale_byte(group));
  } else {
    return f16_to_float(blocks::d_bits(block)) * static_cast<float>(block.group_scale(group));
  }
}

template <class Block>
float unscaled(const Block& block, int i) {
  if constexpr (blocks::HasCodebook<Block>) {
    const int entry = i / Block::kWidth;
    const float level = Block::kUnit * static_cast<float>(Block::level(block.entry(entry), i % Block::kWidth));
    if constexpr (Block::kSigns == blocks::Signs::None) {
      return level + (block.lowered(entry) ? -blocks::kIq1Shift : blocks::kIq1Shift);
    } else {
      return blocks::negative(block, i) ? -level : level;
    }
  } else if constexpr (blocks::HasLevels<Block>) {
    return static_cast<float>(Block::kLevels[block.code(i)]);
  } else {
    return static_cast<float>(block.code(i) - Block::kZero);
  }
}

template <class Block>
void decode_blocks(const std::byte* stored, std::span<float> values) {
  for (size_t first = 0; first < values.size(); first += Block::kWeights) {
    const auto block = read_and_advance<Block>(stored);
    for (int group = 0; group < Block::kWeights / Block::kGroup; ++group) {
      const float scale = scale_of(block, group);
      const float offset = block.offset(group);
      for (int i = group * Block::kGroup; i < (group + 1) * Block::kGroup; ++i) {
        values[first + i] = scale * unscaled(block, i) + offset;
      }
    }
  }
}

}  // namespace

std::span<const FormatTraits> all_formats() { return kFormats; }

const FormatTraits& traits(Format format) { return kFormats.at(static_cast<size_t>(format)); }

int64_t stored_bytes(Format format, int64_t weights) {
  return weights / traits(format).block_weights * traits(format).block_bytes;
}

void decode(Format format, const std::byte* stored, std::span<float> values) {
  switch (format) {
    case Format::F32: std::memcpy(values.data(), stored, values.size_bytes()); return;
    case Format::F16: return decode_floats<uint16_t, f16_to_float>(stored, values);
    case Format::BF16: return decode_floats<uint16_t, bf16_to_float>(stored, values);
    case Format::Q4_0: return decode_blocks<blocks::Q4_0>(stored, values);
    case Format::Q4_1: return decode_blocks<blocks::Q4_1>(stored, values);
    case Format::Q5_0: return decode_blocks<blocks::Q5_0>(stored, values);
    case Format::Q5_1: return decode_blocks<blocks::Q5_1>(stored, values);
    case Format::Q8_0: return decode_blocks<blocks::Q8_0>(stored, values);
    case Format::Q4_K: return decode_blocks<blocks::Q4_K>(stored, values);
    case Format::Q5_K: return decode_blocks<blocks::Q5_K>(stored, values);
    case Format::Q6_K: return decode_blocks<blocks::Q6_K>(stored, values);
    case Format::Q2_K: return decode_blocks<blocks::Q2_K>(stored, values);
    case Format::Q3_K: return decode_blocks<blocks::Q3_K>(stored, values);
    case Format::IQ1_S: return decode_blocks<blocks::IQ1_S>(stored, values);
    case Format::IQ1_M: return decode_blocks<blocks::IQ1_M>(stored, values);
    case Format::IQ2_XXS: return decode_blocks<blocks::IQ2_XXS>(stored, values);
    case Format::IQ2_XS: return decode_blocks<blocks::IQ2_XS>(stored, values);
    case Format::IQ2_S: return decode_blocks<blocks::IQ2_S>(stored, values);
    case Format::IQ3_XXS: return decode_blocks<blocks::IQ3_XXS>(stored, values);
    case Format::IQ3_S: return decode_blocks<blocks::IQ3_S>(stored, values);
    case Format::IQ4_NL: return decode_blocks<blocks::IQ4_NL>(stored, values);
    case Format::IQ4_XS: return decode_blocks<blocks::IQ4_XS>(stored, values);
    case Format::MXFP4: return decode_blocks<blocks::MXFP4>(stored, values);
    case Format::NVFP4: return decode_blocks<blocks::NVFP4>(stored, values);
    case Format::TQ1_0: return decode_blocks<blocks::TQ1_0>(stored, values);
    case Format::TQ2_0: return decode_blocks<blocks::TQ2_0>(stored, values);
    case Format::Q1_0: return decode_blocks<blocks::Q1_0>(stored, values);
    case Format::Q2_0: return decode_blocks<blocks::Q2_0>(stored, values);
    case Format::F8_E4M3: return decode_floats<uint8_t, e4m3_to_float>(stored, values);
  }
}

}  // namespace sluice
