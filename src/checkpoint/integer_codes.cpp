// W4A16 folders, as compressed-tensors writes them.

#include <cmath>
#include <cstring>

#include "checkpoint/blocks.h"
#include "checkpoint/conversion.h"
#include "checkpoint/printable.h"

namespace sluice {
namespace {

using Block = blocks::Q4_0;

constexpr std::string_view kQuantization = "config.quantization_config.";
constexpr int kCodesInWord = 8;

[[noreturn]] void refuse(std::string_view what) {
  fail("the compressed-tensors model has {}; of integer weights sluice reads only symmetric 4-bit ones (W4A16)", what);
}

void check_scheme(const Settings& settings) {
  const auto packing = settings.get<std::string>(fmt::format("{}format", kQuantization), "");
  if (packing != "pack-quantized") refuse(fmt::format("the format '{}'", printable(packing)));
  for (const auto& entry : settings.entries()) {
    const std::string& key = entry.first;
    if (!key.starts_with(kQuantization)) continue;
    const auto has = [&](std::string_view part) { return key.find(part) != std::string::npos; };
    if (key.ends_with(".weights.num_bits") && settings.get<int>(key) != 4)
      refuse(fmt::format("weights of {} bits", settings.get<int>(key)));
    if (key.ends_with(".weights.type") && settings.get<std::string>(key) != "int") refuse("floating-point codes");
    if (key.ends_with(".weights.symmetric") && !settings.get<bool>(key)) refuse("zero points");
    if (has("put_activations.")) refuse("quantized activations");
    if (has(".kv_cache_scheme.")) refuse("a quantized cache");
  }
}

// A file's word has eight consecutive codes, lowest first, with 8 for zero.
void convert_row(const std::byte* codes, std::span<const float> scales, std::span<Block> row) {
  for (size_t index = 0; index < row.size(); ++index) {
    std::array<uint8_t, Block::kWeights / 2> bytes;
    std::memcpy(bytes.data(), codes + index * bytes.size(), bytes.size());
    row[index].d = float_to_f16(scales[index / (row.size() / scales.size())]);
    for (int i = 0; i < 8; ++i) {
      row[index].low[2 * i] = (bytes[i] & 15) | bytes[8 + i] << 4;
      row[index].low[2 * i + 1] = bytes[i] >> 4 | (bytes[8 + i] & 0xf0);
    }
  }
}

void convert(std::string name, const Tensor& codes, const Tensor& scales, ConvertedTensors& out) {
  const int64_t columns = codes.columns * kCodesInWord;
  require(codes.type == "I32" && scales.format && scales.rows == codes.rows,
          "the tensors {} and {} do not fit each other", codes.source_name, scales.source_name);
  if (columns % (scales.columns * Block::kWeights) != 0)
    refuse(fmt::format("groups that are not a multiple of {} in {}", Block::kWeights, codes.source_name));
  std::vector<float> row_scales(scales.columns);
  std::vector<Block> row(columns / Block::kWeights);
  out.begin(std::move(name), {codes.source_name, "", Format::Q4_0, codes.rows, columns});
  for (int64_t index = 0; index < codes.rows; ++index) {
    decode(*scales.format, scales.data + stored_bytes(*scales.format, index * scales.columns), row_scales);
    for (const float scale : row_scales)
      require(std::abs(scale) <= 65504, "the tensor {} has a scale beyond F16's range", scales.source_name);
    convert_row(codes.data + index * columns / 2, row_scales, row);
    out.append(std::as_bytes(std::span(row)));
  }
}

}  // namespace

void convert_int4(const Settings& settings, Tensors& stored, ConvertedTensors& out) {
  check_scheme(settings);
  std::vector<std::string> modules;
  for (const auto& [name, tensor] : stored) {
    if (name.ends_with(".weight_g_idx")) refuse("columns in the order of their activations (g_idx)");
    if (name.ends_with(".weight_packed")) modules.push_back(name.substr(0, name.rfind('.')));
  }
  for (const std::string& module : modules) {
    const auto codes = stored.extract(module + ".weight_packed");
    const auto scales = stored.extract(module + ".weight_scale");
    require(!scales.empty(), "the model lacks the tensor {}.weight_scale", printable(module));
    stored.erase(module + ".weight_shape");
    convert(module + ".weight", codes.mapped(), scales.mapped(), out);
  }
}

}  // namespace sluice
