// FP8 and NVFP4 folders, as transformers, compressed-tensors and ModelOpt write them.

#include <algorithm>
#include <array>
#include <cmath>

#include "base/arithmetic.h"
#include "base/half.h"
#include "checkpoint/conversion.h"
#include "checkpoint/level_blocks.h"

namespace sluice {
namespace {

constexpr std::string_view kFp8 = "F8_E4M3";

std::optional<Tensor> take(Tensors& tensors, const std::string& name) {
  auto node = tensors.extract(name);
  return node ? std::optional(std::move(node.mapped())) : std::nullopt;
}

std::vector<float> values_of(const Tensor& scales) {
  require(scales.format.has_value(), "the tensor {} is {}; sluice reads such scales in F32, F16 or BF16",
          scales.source_name, scales.type);
  std::vector<float> values(scales.rows * scales.columns);
  decode(*scales.format, scales.data, values);
  return values;
}

// In a folder each byte has two neighbouring codes, the first in its low half.
void append_nvfp4_rows(const Tensor& codes, const Tensor& scales, ConvertedTensors& out) {
  using Block = blocks::NVFP4;
  constexpr int kGroups = Block::kWeights / Block::kGroup;
  constexpr int kHalf = Block::kGroup / 2;
  std::vector<Block> row(2 * codes.columns / Block::kWeights);
  for (int64_t index = 0; index < codes.rows; ++index) {
    const auto* from = reinterpret_cast<const uint8_t*>(codes.data + index * codes.columns);
    for (int64_t group = 0; group < scales.columns; ++group, from += kHalf) {
      Block& block = row[group / kGroups];
      block.scales[group % kGroups] = std::to_integer<uint8_t>(scales.data[index * scales.columns + group]);
      const auto code = [&](int i) { return from[i / 2] >> (i % 2 * 4) & 15; };
      for (int i = 0; i < kHalf; ++i) {
        block.low[group % kGroups * kHalf + i] = static_cast<uint8_t>(code(i) | code(i + kHalf) << 4);
      }
    }
    out.append(std::as_bytes(std::span(row)));
  }
}

// The rows and columns that share a scale.
struct Tile {
  int64_t rows = 0;
  int64_t columns = 0;
};

std::optional<Tile> stated_tile(const Settings& settings) {
  for (const auto& [key, entry] : settings.entries()) {
    const auto* sizes = std::get_if<std::vector<int64_t>>(&entry);
    const bool is_tile =
        key.ends_with("quantization_config.weight_block_size") || key.ends_with("weights.block_structure");
    const auto is_sound = [](int64_t size) { return size > 0 && size <= 1 << 20; };
    if (is_tile && sizes != nullptr && sizes->size() == 2 && std::ranges::all_of(*sizes, is_sound)) {
      return Tile{sizes->front(), sizes->back()};
    }
  }
  return std::nullopt;
}

Tile tile_of(const Tensor& codes, const Tensor& scales, std::optional<Tile> stated) {
  if (stated && scales.rows == ceil_div(codes.rows, stated->rows) &&
      scales.columns == ceil_div(codes.columns, stated->columns)) {
    return *stated;
  }
  // One for the matrix, for each expert in it, or for each row.
  const int64_t count = scales.rows * scales.columns;
  const bool is_by_rows = count == 1 || count == codes.rows || (!stated && scales.columns == 1);
  require(is_by_rows && codes.rows % count == 0 && std::min(scales.rows, scales.columns) == 1,
          "the tensors {} and {} do not fit each other", codes.source_name, scales.source_name);
  return {codes.rows / count, codes.columns};
}

using HalfTable = std::array<uint16_t, 256>;

// Each E4M3 code times `scale`, in F16.
HalfTable scaled_codes(float scale) {
  HalfTable table{};
  for (size_t code = 0; code < table.size(); ++code)
    table[code] = float_to_f16(e4m3_to_float(static_cast<uint8_t>(code)) * scale);
  return table;
}

void append_fp8_rows(const Tensor& codes, std::span<const float> scales, Tile tile, ConvertedTensors& out) {
  std::vector<HalfTable> tables(ceil_div(codes.columns, tile.columns));
  std::vector<uint16_t> row(codes.columns);
  for (int64_t index = 0; index < codes.rows; ++index) {
    if (index % tile.rows == 0) {
      std::ranges::transform(scales.subspan(index / tile.rows * tables.size(), tables.size()), tables.begin(),
                             scaled_codes);
    }
    const auto* from = reinterpret_cast<const uint8_t*>(codes.data + index * codes.columns);
    for (int64_t first = 0; first < codes.columns; first += tile.columns) {
      const HalfTable& table = tables[first / tile.columns];
      const int64_t end = std::min(first + tile.columns, codes.columns);
      for (int64_t column = first; column < end; ++column) row[column] = table[from[column]];
    }
    out.append(std::as_bytes(std::span(row)));
  }
}

}  // namespace

void convert_nvfp4(Tensors& stored, ConvertedTensors& out) {
  std::vector<std::string> modules;
  for (const auto& [name, tensor] : stored) {
    if (name.ends_with(".weight_scale_2") || name.ends_with(".weight_global_scale")) {
      modules.push_back(name.substr(0, name.rfind('.')));
    }
  }
  for (const std::string& module : modules) {
    // ModelOpt multiplies by its factor, and compressed-tensors divides by its own.
    const bool divides = stored.contains(module + ".weight_global_scale");
    const Tensor global = take(stored, module + (divides ? ".weight_global_scale" : ".weight_scale_2")).value();
    const std::optional<Tensor> codes = take(stored, module + (divides ? ".weight_packed" : ".weight"));
    const std::optional<Tensor> scales = take(stored, module + ".weight_scale");
    require(codes && scales && codes->type == "U8" && scales->type == kFp8 && scales->rows == codes->rows &&
                scales->columns * blocks::NVFP4::kGroup == 2 * codes->columns && global.rows * global.columns == 1,
            "the tensor {} does not belong to a matrix in NVFP4", global.source_name);
    require(2 * codes->columns % blocks::NVFP4::kWeights == 0,
            "the NVFP4 matrix {} has {} columns, not a multiple of {}", codes->source_name, 2 * codes->columns,
            blocks::NVFP4::kWeights);

    out.begin(module + ".weight", {codes->source_name, "", Format::NVFP4, codes->rows, 2 * codes->columns});
    append_nvfp4_rows(*codes, *scales, out);
    const float factor = divides ? 1 / values_of(global).front() : values_of(global).front();
    out.begin(module + ".scale", {global.source_name, "", Format::F32});
    out.append(std::as_bytes(std::span(&factor, 1)));
  }
}

void convert_fp8(const Settings& settings, Tensors& stored, ConvertedTensors& out) {
  constexpr float kLargestScale = 65504.0F / 448;  // F16's greatest value over E4M3's
  std::vector<std::string> names;
  for (const auto& [name, tensor] : stored) {
    if (tensor.type == kFp8) names.push_back(name);
  }
  const std::optional<Tile> stated = stated_tile(settings);
  for (const std::string& name : names) {
    // In spite of its name, _scale_inv multiplies too.
    const std::string scales_name = stored.contains(name + "_scale_inv") ? name + "_scale_inv" : name + "_scale";
    if (!stored.contains(scales_name)) continue;  // the reader refuses its type
    const std::vector<float> scales = values_of(stored.at(scales_name));
    const Tensor scale_tensor = take(stored, scales_name).value();
    const Tensor codes = take(stored, name).value();
    require(std::ranges::all_of(scales, [](float scale) { return std::abs(scale) <= kLargestScale; }),
            "the tensor {} has a scale that takes its weights beyond F16's range", scale_tensor.source_name);
    const Tile tile = tile_of(codes, scale_tensor, stated);
    out.begin(name, {codes.source_name, "", Format::F16, codes.rows, codes.columns});
    append_fp8_rows(codes, scales, tile, out);
  }
}

}  // namespace sluice
