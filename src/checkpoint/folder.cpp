#include "checkpoint/folder.h"

#include <array>
#include <utility>

#include "checkpoint/conversion.h"
#include "checkpoint/json.h"
#include "checkpoint/model_file.h"
#include "checkpoint/safetensors.h"

namespace sluice {
namespace {

namespace fs = std::filesystem;

// The hub's cache keeps a model in models--OWNER--NAME/snapshots/COMMIT.
std::string model_name(const fs::path& folder) {
  std::error_code ignored;
  const fs::path resolved = fs::canonical(folder, ignored);
  const std::string repository = resolved.parent_path().parent_path().filename();
  if (!repository.starts_with("models--")) return resolved.filename();
  return repository.substr(repository.rfind("--") + 2);
}

[[noreturn]] void fail_without_config(const fs::path& folder) {
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, ignored)) {
    require(entry.path().extension() != ".gguf", "{} has no config.json; to run a GGUF file, pass the file, such as {}",
            folder.string(), entry.path().string());
  }
  require(!is_listed(folder / "snapshots"), "{} is a repository in the hub's cache; use -hf, or pass a model in {}",
          folder.string(), (folder / "snapshots").string());
  fail("{} is not a model folder: it has no config.json", folder.string());
}

// Adds a JSON file's setting under another key. Messages name it as the file does.
void add_setting(const Settings& file, std::string_view file_stem, std::string_view from, const std::string& to,
                 Settings& settings) {
  settings.set_source_name(to, fmt::format("{} in {}.json", from, file_stem));
  const auto found = file.entries().find(from);
  if (found != file.entries().end()) settings.set(to, found->second);
}

void add_config(const Settings& config, Settings& settings) {
  constexpr std::string_view kText = "text_config.";
  for (const auto& [key, entry] : config.entries()) add_setting(config, "config", key, "config." + key, settings);
  for (const auto& [key, entry] : config.entries()) {
    if (!key.starts_with(kText)) continue;
    const std::string inner = key.substr(kText.size());
    const auto outer = config.entries().find(inner);
    const bool outer_prevails = outer != config.entries().end() && outer->second != Settings::Entry{};
    if (!outer_prevails) add_setting(config, "config", key, "config." + inner, settings);
  }
  add_setting(config, "config", "model_type", "general.architecture", settings);
  settings.get<std::string>("general.architecture");  // fails if there is none
}

void add_generation_config(const Settings& config, Settings& settings) {
  constexpr auto kSampling = std::to_array<std::pair<std::string_view, std::string_view>>({
      {"temperature", "temp"},
      {"top_k", "top_k"},
      {"top_p", "top_p"},
      {"min_p", "min_p"},
      {"repetition_penalty", "penalty_repeat"},
  });
  constexpr std::string_view kStem = "generation_config";
  for (const auto& [key, entry] : config.entries()) {
    add_setting(config, kStem, key, fmt::format("{}.{}", kStem, key), settings);
  }
  for (const auto& [from, to] : kSampling) {
    add_setting(config, kStem, from, fmt::format("general.sampling.{}", to), settings);
  }
  if (!settings.get<bool>("generation_config.do_sample", true)) settings.set("general.sampling.temp", 0.0);
}

}  // namespace

Contents read_folder(const fs::path& folder) {
  Settings settings;
  if (const fs::path config = folder / "config.json"; is_listed(config)) {
    add_config(read_json_settings(config), settings);
  } else if (!is_listed(folder / "tokenizer.json")) {
    fail_without_config(folder);
  }
  if (const fs::path config = folder / "generation_config.json"; is_listed(config)) {
    add_generation_config(read_json_settings(config), settings);
  }
  settings.set("general.name", model_name(folder));

  Contents stored = read_safetensors(folder);
  convert_weights(settings, stored);
  return {std::move(stored.files), std::move(settings), std::move(stored.tensors)};
}

}  // namespace sluice
