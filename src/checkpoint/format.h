#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

namespace sluice {

// How a row of weights, or of the cache, is stored.
enum class Format : uint8_t {
  F32,
  F16,
  BF16,
  Q4_0,
  Q4_1,
  Q5_0,
  Q5_1,
  Q8_0,
  Q4_K,
  Q5_K,
  Q6_K,
  Q2_K,
  Q3_K,
  IQ1_S,
  IQ1_M,
  IQ2_XXS,
  IQ2_XS,
  IQ2_S,
  IQ3_XXS,
  IQ3_S,
  IQ4_NL,
  IQ4_XS,
  MXFP4,
  NVFP4,
  TQ1_0,
  TQ2_0,
  Q1_0,
  Q2_0,
  F8_E4M3
};

struct FormatTraits {
  Format format;
  std::string_view name;
  uint32_t gguf_type;
  int block_weights;
  int block_bytes;
};

std::span<const FormatTraits> all_formats();
const FormatTraits& traits(Format format);

// `weights` is a multiple of the format's block.
int64_t stored_bytes(Format format, int64_t weights);

// The exact values of whole blocks. `stored` needs no alignment.
void decode(Format format, const std::byte* stored, std::span<float> values);

}  // namespace sluice
