#include "models/vision/tower_reader.h"

#include <algorithm>
#include <cmath>

#include "checkpoint/json.h"
#include "checkpoint/model_file.h"
#include "checkpoint/printable.h"
#include "models/names.h"

namespace sluice::models::vision {
namespace {

using Channels = std::array<float, Image::kChannels>;

std::string_view without(std::string_view prefix, std::string_view name) {
  return name.starts_with(prefix) ? name.substr(prefix.size()) : name;
}

bool begins_with_any(std::string_view name, const std::vector<std::string_view>& beginnings) {
  return std::ranges::any_of(beginnings, [&](std::string_view beginning) { return name.starts_with(beginning); });
}

// None for a tensor that is no part of the tower.
std::optional<std::string> name_in_folder(std::string_view stored, const FolderNames& names) {
  std::string_view name = without("model.", stored);
  if (!begins_with_any(name, names.modules)) return std::nullopt;
  for (const std::string_view wrapper : {"vision_tower.", "vision_model.", "visual."}) name = without(wrapper, name);
  if (begins_with_any(name, names.unread)) return std::nullopt;
  return renamed(name, names.weights).value_or(std::string(stored));
}

// transformers 5 saves them within processor_config.json, and prefers those.
Settings read_processor(const std::filesystem::path& folder) {
  constexpr std::string_view kWithin = "image_processor.";
  Settings settings;
  if (const auto path = folder / "processor_config.json"; is_listed(path)) {
    const Settings whole = read_json_settings(path);
    for (const auto& [key, entry] : whole.entries()) {
      if (key.starts_with(kWithin)) settings.set(key.substr(kWithin.size()), entry);
    }
  }
  const auto path = folder / "preprocessor_config.json";
  return settings.entries().empty() && is_listed(path) ? read_json_settings(path) : settings;
}

// JSON gives one number, a list of integers, or a key for each element of any other list.
Channels channels_of(const Settings& settings, std::string_view key, Channels values) {
  const auto found = settings.entries().find(key);
  const Settings::Entry entry = found == settings.entries().end() ? Settings::Entry{} : found->second;
  const auto take = [&](const auto& list) {
    require(list.size() == values.size(), "the setting {} must have a number for each of three channels", key);
    std::ranges::transform(list, values.begin(), [](auto value) { return static_cast<float>(value); });
  };
  if (const auto* floats = std::get_if<std::vector<float>>(&entry)) {
    take(*floats);
  } else if (const auto* integers = std::get_if<std::vector<int64_t>>(&entry)) {
    take(*integers);
  } else {
    for (size_t i = 0; i < values.size(); ++i)
      values[i] = settings.get<float>(fmt::format("{}.{}", key, i), settings.get<float>(key, values[i]));
  }
  return values;
}

}  // namespace

TowerReader::TowerReader(const Checkpoint& checkpoint, const FolderNames& names) : checkpoint_(checkpoint) {
  NamedContents contents;
  for (const auto& [stored, tensor] : checkpoint.tensors()) {
    if (is_folder()) {
      if (std::optional<std::string> name = name_in_folder(stored, names)) contents.add(*std::move(name), tensor);
    } else if (!begins_with_any(stored, {"a.", "mm.a."})) {  // those encode sound
      contents.add(stored, tensor);
    }
  }
  tensors_ = std::move(contents.tensors);
  require(!tensors_.empty(), "{} has no weights of an image encoder", checkpoint.path().string());
  if (is_folder()) processor_ = read_processor(checkpoint.path());
  require(processor_.get("do_resize", true), "the image processor has do_resize off, which sluice does not implement");
}

std::string TowerReader::key_of(SettingKeys keys) const {
  return is_folder() ? fmt::format("config.vision_config.{}", keys.folder) : fmt::format("clip.vision.{}", keys.gguf);
}

int TowerReader::count(SettingKeys keys, int fallback, int limit) const {
  const std::string key = key_of(keys);
  const int value = settings().get<int>(key, fallback);
  require(value >= 1 && value <= limit, "the image encoder's setting {} is {}; it must be from 1 to {}",
          settings().source_name(key), value, limit);
  return value;
}

float TowerReader::positive(SettingKeys keys, float fallback) const {
  const std::string key = key_of(keys);
  const auto value = settings().get<float>(key, fallback);
  require(value > 0, "the image encoder's setting {} is {}; it must be above 0", settings().source_name(key), value);
  return value;
}

Activation TowerReader::activation(std::string_view key) const {
  if (!is_folder()) return settings().get("clip.use_silu", false) ? Activation::Silu : Activation::Gelu;
  const auto name = settings().get<std::string>(key_of({.folder = key}), "gelu_pytorch_tanh");
  if (name == "gelu_pytorch_tanh" || name == "gelu_new") return Activation::Gelu;
  if (name == "gelu") return Activation::GeluErf;
  require(name == "silu", "the image encoder's {} is \"{}\"; sluice implements GELU and SiLU", key, printable(name));
  return Activation::Silu;
}

Filter TowerReader::filter(Filter usual) const {
  constexpr std::array kByPillowsCode{Filter::Lanczos, Filter::Bilinear, Filter::Bicubic};
  const std::optional<int> code = processor_.find<int>("resample");
  if (!code) return usual;
  require(*code >= 1 && *code <= 3, "the image processor's resample is {}; sluice implements 1, 2 and 3", *code);
  return kByPillowsCode[*code - 1];
}

void TowerReader::read_normalization(Tower::Traits& traits, bool usually_normalizes) const {
  if (processor_.get("do_normalize", usually_normalizes)) {
    const Settings& given = is_folder() ? processor_ : settings();
    const std::string prefix = is_folder() ? "" : "clip.vision.";
    traits.mean = channels_of(given, prefix + "image_mean", {0.5, 0.5, 0.5});
    traits.deviation = channels_of(given, prefix + "image_std", {0.5, 0.5, 0.5});
  }
  // A folder may scale values by something other than 1 / 255.
  const float gain = 255 * (processor_.get("do_rescale", true) ? processor_.get("rescale_factor", 1.0F / 255) : 1);
  for (int channel = 0; channel < Image::kChannels; ++channel) {
    traits.mean[channel] /= gain;
    traits.deviation[channel] /= gain;
    require(std::isfinite(traits.mean[channel]) && std::isnormal(traits.deviation[channel]),
            "the image processor's image_std and rescale_factor must not be 0");
  }
}

Weight TowerReader::whole(std::string_view name) {
  const auto found = tensors_.find(name);
  require(found != tensors_.end(), "the image encoder in {} lacks the weight {}", checkpoint_.path().string(), name);
  used_.emplace(name);
  return as_weight(found->second);
}

std::vector<float> TowerReader::whole_values(std::string_view name) {
  const Weight tensor = whole(name);
  std::vector<float> values(tensor.rows * tensor.columns);
  decode(tensor.format, tensor.data, values);
  return values;
}

std::vector<float> TowerReader::bias(std::string_view name) {
  const std::string whole_name = fmt::format("{}.bias", name);
  return has_whole(whole_name) ? whole_values(whole_name) : std::vector<float>{};
}

Projection TowerReader::projection(std::string_view name) { return {matrix(name), bias(name)}; }

Projection TowerReader::flattened(std::string_view name, int columns) {
  Projection flat = projection(name);
  Weight& weight = flat.weight;
  const int64_t elements = weight.rows * weight.columns;
  require(elements % columns == 0 && columns % weight.columns == 0, "weight {} does not have rows of {}", weight.name,
          columns);
  weight.rows = elements / columns;
  weight.columns = columns;
  return flat;
}

Norm TowerReader::norm(std::string_view name, float epsilon, Norm::Kind kind) {
  return {whole_values(fmt::format("{}.weight", name)), epsilon, kind, bias(name)};
}

void TowerReader::require_all_used() const {
  for (const auto& [name, tensor] : tensors_) {
    require(
        used_.contains(name),
        "the image encoder has the weight {}, which sluice does not use; running without it would give wrong results",
        tensor.source_name);
  }
}

}  // namespace sluice::models::vision
