#include "reference/random_weights.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/half.h"

namespace sluice::reference {
namespace {

// What it takes to give a block of random bytes a sensible size.
struct BlockShape {
  int scale_at;     // in bytes, if the scale is an F16; a second one, if any, follows
  float deviation;  // of the weights, when the scale is 1
  float centring;   // the second F16 over the scale, for weights around zero; 0: there is none
};

BlockShape block_shape(Format format) {
  switch (format) {
    case Format::Q4_0: return {0, 4.6F, 0};
    case Format::Q4_1: return {0, 4.6F, -7.5F};
    case Format::Q5_0: return {0, 9.2F, 0};
    case Format::Q5_1: return {0, 9.2F, -15.5F};
    case Format::Q8_0: return {0, 74, 0};
    case Format::Q4_K: return {0, 260, 7.5F};
    case Format::Q5_K: return {0, 530, 15.5F};
    case Format::Q6_K: return {208, 1370, 0};
    case Format::Q2_K: return {80, 14, 1.5F};
    case Format::Q3_K: return {108, 43, 0};
    case Format::IQ1_S: return {0, 7.3F, 0};
    case Format::IQ1_M: return {0, 7.3F, 0};
    case Format::IQ2_XXS: return {0, 52, 0};
    case Format::IQ2_XS: return {0, 52, 0};
    case Format::IQ2_S: return {0, 52, 0};
    case Format::IQ3_XXS: return {0, 142, 0};
    case Format::IQ3_S: return {0, 141, 0};
    case Format::IQ4_NL: return {0, 67, 0};
    case Format::IQ4_XS: return {0, 1250, 0};
    case Format::MXFP4: return {0, 5.9F, 0};
    case Format::NVFP4: return {0, 5.9F, 0};
    case Format::TQ1_0: return {52, 0.82F, 0};
    case Format::TQ2_0: return {64, 1.2F, 0};
    case Format::Q1_0: return {0, 1, 0};
    case Format::Q2_0: return {0, 1.2F, 0};
    case Format::F8_E4M3:
    case Format::F32:
    case Format::F16:
    case Format::BF16: break;
  }
  return {};
}

void put(std::byte* to, uint16_t bits) { std::memcpy(to, &bits, sizeof bits); }

std::byte nearest_e4m3(float value) {
  uint8_t code = 0;
  while (code < 0x7e && e4m3_to_float(code) + e4m3_to_float(code + 1) < 2 * std::abs(value)) ++code;
  return static_cast<std::byte>(value < 0 ? code | 0x80 : code);
}

}  // namespace

void set_scales(Format format, std::byte* block, float scale, float second) {
  if (format == Format::MXFP4) {
    block[0] = static_cast<std::byte>(std::lround(std::log2(std::abs(scale))) + 128);
  } else if (format == Format::NVFP4) {
    // Each group keeps its mantissa.
    const auto exponent = static_cast<std::byte>(std::clamp(std::ilogb(scale) + 8, 0, 14) << 3);
    for (int group = 0; group < 4; ++group) block[group] = (block[group] & std::byte{7}) | exponent;
  } else if (format == Format::IQ1_M) {
    for (int quarter = 0; quarter < 4; ++quarter) {
      std::byte& top = block[49 + 2 * quarter];
      top = (top & std::byte{15}) | static_cast<std::byte>(float_to_f16(scale) >> 4 * quarter << 4);
    }
  } else {
    const BlockShape shape = block_shape(format);
    put(block + shape.scale_at, float_to_f16(scale));
    if (shape.centring != 0) put(block + shape.scale_at + 2, float_to_f16(second));
  }
}

std::vector<float> RandomWeights::values(int64_t count, float deviation, float mean) {
  std::vector<float> values(count);
  for (float& value : values) {
    const uint64_t bits = engine_();  // four uniform numbers
    const auto sum = static_cast<float>((bits & 0xffff) + (bits >> 16 & 0xffff) + (bits >> 32 & 0xffff) + (bits >> 48));
    value = mean + deviation * std::sqrt(3.0F) * (sum / 0xffff - 2);
  }
  return values;
}

std::vector<Token> RandomWeights::tokens(int count, int vocabulary) {
  std::vector<Token> tokens(count);
  for (Token& token : tokens) token = static_cast<Token>(engine_() % vocabulary);
  return tokens;
}

std::span<std::byte> RandomWeights::allocate(Weight& weight) {
  weight.name = fmt::format("{} {}x{}", traits(weight.format).name, weight.rows, weight.columns);
  const auto bytes = std::span(storage_.emplace_back(weight.bytes() + 1)).subspan(1);
  weight.data = bytes.data();
  return bytes;
}

Weight RandomWeights::from_values(Format format, int64_t columns, std::span<const float> values) {
  Weight weight{.format = format, .rows = std::ssize(values) / columns, .columns = columns};
  const std::span<std::byte> bytes = allocate(weight);
  if (format == Format::F32) {
    std::memcpy(bytes.data(), values.data(), bytes.size());
    return weight;
  }
  if (format == Format::F8_E4M3) {
    std::ranges::transform(values, bytes.begin(), nearest_e4m3);
    return weight;
  }
  for (size_t i = 0; i < values.size(); ++i) {
    put(&bytes[2 * i], format == Format::F16 ? float_to_f16(values[i]) : float_to_bf16(values[i]));
  }
  return weight;
}

Weight RandomWeights::table(int64_t rows, int64_t columns, float deviation) {
  return from_values(Format::F32, columns, values(rows * columns, deviation));
}

Weight RandomWeights::identity(Format format, int64_t size) {
  std::vector<float> ones(size * size);
  for (int64_t i = 0; i < size; ++i) ones[i * size + i] = 1;
  return from_values(format, size, ones);
}

Weight RandomWeights::matrix(Format format, int64_t rows, int64_t columns, float gain) {
  const float deviation = gain / std::sqrt(static_cast<float>(columns));
  if (traits(format).block_weights == 1) return from_values(format, columns, values(rows * columns, deviation));

  Weight weight{.format = format, .rows = rows, .columns = columns};
  const std::span<std::byte> bytes = allocate(weight);
  for (std::byte& byte : bytes) byte = static_cast<std::byte>(engine_());
  const BlockShape shape = block_shape(format);
  std::uniform_real_distribution<float> vary(0.6F, 1.4F);
  for (size_t block = 0; block < bytes.size(); block += traits(format).block_bytes) {
    const float sign = engine_() % 2 == 0 ? 1 : -1;
    const float scale = sign * vary(engine_) * deviation / shape.deviation;
    set_scales(format, &bytes[block], scale, shape.centring != 0 ? scale * shape.centring * vary(engine_) : 0);
  }
  return weight;
}

}  // namespace sluice::reference
