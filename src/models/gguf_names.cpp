// A GGUF file has llama.cpp's names already, unless another converter wrote it.

#include <algorithm>
#include <array>

#include "models/names.h"

namespace sluice::models {
namespace {

// Ollama keeps a model's encoders and their projectors in the same file.
constexpr auto kEncoderTensors = std::to_array<std::string_view>({"v.", "a.", "mm."});
constexpr auto kEncoderSettings = std::to_array<std::string_view>(
    {"vision.", "vision_", "audio.", "audio_", "mm.", "image_token_", "spatial_merge_size", "multimodal_projector_"});
// It also keeps a drafting head under the names of the model's folder.
constexpr std::string_view kUnconvertedHead = "mtp.";
constexpr Rename kRenormalization = {"norm_top_k_prob", "expert_weights_norm"};

// These are for engines that round activations to 4 bits, or the cache to 8. They change no weight.
constexpr auto kCalibrations = std::to_array<std::string_view>({".input_scale", ".k_scale", ".v_scale"});

bool starts_with_any(std::string_view name, std::span<const std::string_view> beginnings) {
  return std::ranges::any_of(beginnings, [&](std::string_view beginning) { return name.starts_with(beginning); });
}

bool is_unread(std::string_view tensor) {
  return starts_with_any(tensor, kEncoderTensors) || tensor.starts_with(kUnconvertedHead) ||
         std::ranges::any_of(kCalibrations, [&](std::string_view ending) { return tensor.ends_with(ending); });
}

std::string weight_name(const std::string& stored, const GgufAliases& aliases) {
  constexpr std::string_view kLayers = "blk.";
  const size_t start = stored.starts_with(kLayers) ? stored.find('.', kLayers.size()) + 1 : 0;
  const auto alias = renamed(std::string_view(stored).substr(start), aliases.weights);
  return alias ? stored.substr(0, start) + *alias : stored;
}

Settings name_settings(const Settings& stored, Renames aliases) {
  const std::string prefix = stored.get<std::string>("general.architecture") + ".";
  aliases.push_back(kRenormalization);
  Settings settings;
  for (const auto& [key, entry] : stored.entries()) {
    const std::string_view name = key.starts_with(prefix) ? std::string_view(key).substr(prefix.size()) : "";
    if (starts_with_any(name, kEncoderSettings)) continue;
    const auto alias = std::ranges::find(aliases, name, &Rename::stored);
    if (alias == aliases.end()) {
      settings.set(key, entry);
    } else if (const std::string usual = prefix + std::string(alias->read); !stored.contains(usual)) {
      settings.set(usual, entry);
      settings.set_source_name(usual, key);
    }
  }
  return settings;
}

}  // namespace

NamedContents name_gguf(const Checkpoint& checkpoint, const GgufAliases& aliases) {
  NamedContents contents{.settings = name_settings(checkpoint.settings(), aliases.settings)};
  for (const auto& [name, tensor] : checkpoint.tensors()) {
    if (!is_unread(name)) contents.add(weight_name(name, aliases), tensor);
  }
  return contents;
}

bool is_from_ollama(const Checkpoint& checkpoint) {
  if (checkpoint.is_folder()) return false;
  const Settings& settings = checkpoint.settings();
  const auto architecture = settings.get<std::string>("general.architecture", "");
  if (architecture == "clip") return false;  // llama.cpp's encoders have files of their own
  const auto is_encoder = [](const auto& named) { return starts_with_any(named.first, kEncoderTensors); };
  return std::ranges::any_of(checkpoint.tensors(), is_encoder) ||
         settings.contains(fmt::format("{}.{}", architecture, kRenormalization.stored)) ||
         settings.contains("tokenizer.ggml.add_padding_token") || architecture == "gptoss";
}

}  // namespace sluice::models
