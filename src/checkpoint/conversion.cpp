#include "checkpoint/conversion.h"

#include <algorithm>
#include <array>

#include "base/machine.h"

namespace sluice {
namespace {

constexpr std::string_view kConfig = "config.quantization_config.";

// These are for engines that round activations or the cache, which sluice keeps finer. They change no weight.
constexpr auto kCalibrations = std::to_array<std::string_view>(
    {".input_scale", ".input_global_scale", "activation_scale", ".q_scale", ".k_scale", ".v_scale"});

std::string setting(const Settings& settings, std::string_view key) {
  return settings.get<std::string>(fmt::format("{}{}", kConfig, key), "");
}

bool has_integer_codes(const Settings& settings) {
  constexpr auto kFloatFormats = std::to_array<std::string_view>(
      {"float-quantized", "naive-quantized", "nvfp4-pack-quantized", "mixed-precision"});
  return setting(settings, "quant_method") == "compressed-tensors" &&
         std::ranges::count(kFloatFormats, setting(settings, "format")) == 0;
}

// An FP8 table in shards has one scale for them all, so it can stay in its files as it is.
void keep_fp8_tables(Tensors& stored) {
  for (auto& [name, tensor] : stored) {
    const size_t shard = name.rfind(".shard_");
    if (tensor.type == "F8_E4M3" && shard != std::string::npos &&
        stored.contains(name.substr(0, shard) + ".weight_scale"))
      tensor.format = Format::F8_E4M3;
  }
}

// Memory that runs out under a file in RAM gives no error: the kernel kills a process.
void require_room(const Tensors& stored) {
  int64_t bytes = 0;
  for (const auto& [name, tensor] : stored) {
    const int64_t elements = tensor.rows * tensor.columns;
    if (tensor.type == "F8_E4M3" && !tensor.format) bytes += name.ends_with("_scale") ? elements : 2 * elements;
    if (tensor.type == "U8" && name.find(".weight") != std::string::npos) bytes += elements;
    if (tensor.type == "I32") bytes += elements * 9 / 2;
  }
  if (bytes == 0) return;
  const int64_t free = usable_memory().free_bytes;
  require(bytes <= free, "the folder's weights take {} MiB once converted, and {} MiB of RAM are free; use a GGUF file",
          bytes >> 20, free >> 20);
}

}  // namespace

bool is_converted(const Settings& settings) {
  const std::string method = setting(settings, "quant_method");
  // Older versions of ModelOpt name only their algorithm.
  if (method.empty()) return !setting(settings, "quant_algo").empty();
  return method == "compressed-tensors" || method == "fp8" || method == "modelopt";
}

void convert_weights(const Settings& settings, Contents& stored) {
  const bool names_a_method = !setting(settings, "quant_method").empty();
  if (names_a_method && !is_converted(settings)) return;
  for (const auto& [key, entry] : settings.entries()) {
    require(!key.starts_with(kConfig) || key.find(".transform_config.config_groups.") == std::string::npos,
            "the model's quantization_config has transforms, which sluice does not implement");
  }
  keep_fp8_tables(stored.tensors);
  require_room(stored.tensors);
  ConvertedTensors converted;
  if (has_integer_codes(settings)) {
    convert_int4(settings, stored.tensors, converted);
  } else {
    std::erase_if(stored.tensors, [](const auto& named) {
      return std::ranges::any_of(kCalibrations, [&](std::string_view end) { return named.first.ends_with(end); });
    });
    convert_nvfp4(stored.tensors, converted);
    convert_fp8(settings, stored.tensors, converted);
  }
  std::move(converted).move_into(stored);
}

void ConvertedTensors::begin(std::string name, Tensor tensor) {
  if (!file_) file_.emplace(os::File::in_memory("the model's weights"));
  tensor.type = traits(tensor.format.value()).name;
  tensors_.emplace_back(std::move(name), std::move(tensor));
}

void ConvertedTensors::append(std::span<const std::byte> bytes) {
  file_->write_at(size_, bytes);
  size_ += bytes.size();
}

void ConvertedTensors::move_into(Contents& contents) && {
  if (!file_) return;
  const std::byte* data = contents.files.emplace_back(*std::move(file_)).bytes().data();
  for (auto& [name, tensor] : tensors_) {
    tensor.data = data;
    data += stored_bytes(*tensor.format, tensor.rows * tensor.columns);
    contents.tensors.insert_or_assign(name, std::move(tensor));
  }
}

}  // namespace sluice
