#include "server/router/catalog.h"

#include <algorithm>
#include <map>
#include <system_error>

#include "base/error.h"
#include "base/strings.h"
#include "checkpoint/hub/selection.h"
#include "setup/arguments.h"

namespace sluice::server {
namespace {

namespace fs = std::filesystem;
using Entries = std::map<std::string, CatalogEntry>;  // by name

std::vector<fs::path> list_folder(const fs::path& folder, std::error_code& error) {
  std::vector<fs::path> paths;
  for (fs::directory_iterator each(folder, error); !error && each != fs::directory_iterator(); each.increment(error)) {
    if (!each->path().filename().string().starts_with('.')) paths.push_back(each->path());
  }
  std::ranges::sort(paths);
  return paths;
}

// A split file is known by its first part.
std::vector<ModelFile> gguf_models(std::span<const fs::path> paths) {
  constexpr std::string_view kFirstPart = "-00001-of-";
  constexpr size_t kPartSize = kFirstPart.size() + 5;
  std::vector<ModelFile> models;
  for (const fs::path& path : paths) {
    std::string name = path.stem().string();
    if (to_lower_ascii(path.extension().string()) != ".gguf" || hub::is_companion(name + ".gguf")) continue;
    if (name.size() > kPartSize && name.compare(name.size() - 9, 4, "-of-") == 0 &&
        name[name.size() - kPartSize] == '-') {
      if (name.compare(name.size() - kPartSize, kFirstPart.size(), kFirstPart) != 0) continue;
      name.resize(name.size() - kPartSize);
    }
    models.push_back({name, path});
  }
  return models;
}

// Takes out the keys that are the router's own, and no options.
void add_settings(const Preset& preset, CatalogEntry& entry) {
  OptionTable table;
  int stop_seconds = static_cast<int>(entry.stop_timeout.count());
  bool hides_cached = false;  // llama.cpp's; listing a model under both names does no harm
  table.add("--load-on-startup", "", entry.loads_on_startup, "");
  table.add("--stop-timeout", "SECONDS", stop_seconds, "").at_least(0);
  table.add("--dedup-cache-models", "", hides_cached, "");
  table.add("-a,--alias", "LIST", entry.aliases, "").variable("LLAMA_ARG_ALIAS");

  std::vector<KeyValue> own;
  for (const KeyValue& setting : preset.settings) {
    (table.find_key(setting.key) != nullptr ? own : entry.settings).push_back(setting);
  }
  try {
    table.take_settings(own);
    table.apply();
  } catch (const Error& error) {
    fail("the preset [{}]: {}", preset.name, error.what());
  }
  entry.stop_timeout = std::chrono::seconds(stop_seconds);
}

// A section may spell a cached model's :QUANT as -hf does.
CatalogEntry& entry_for(const std::string& section, Entries& entries) {
  const auto is_meant = [&](const auto& each) { return each.second.is_cached && each.second.is_meant_by(section); };
  if (!entries.contains(section) && section.find(':') != std::string::npos &&
      std::ranges::count_if(entries, is_meant) == 1) {
    return std::ranges::find_if(entries, is_meant)->second;
  }
  return entries.try_emplace(section, CatalogEntry{.name = section}).first->second;
}

fs::path file_of(const CatalogEntry& entry) {
  OptionTable table;
  ModelSource unused;
  declare(table, unused);
  fs::path file = entry.path;
  for (const auto& setting : entry.settings) {
    if (table.find_key(setting.key) == table.find_flag("--model")) file = setting.value;
  }
  return file;
}

void check_aliases(const Entries& entries) {
  std::map<std::string_view, std::string_view> bearers;
  for (const auto& [name, entry] : entries) bearers[name] = name;
  for (const auto& [name, entry] : entries) {
    for (const std::string& alias : entry.aliases) {
      const std::string_view bearer = bearers.try_emplace(alias, name).first->second;
      require(bearer == name, "the alias '{}' of {} already names {}", alias, name, bearer);
    }
  }
}

}  // namespace

bool CatalogEntry::is_meant_by(std::string_view asked) const {
  const auto begins_name = [&](std::string_view start) {
    return to_lower_ascii(name + ':').starts_with(to_lower_ascii(start) + ':');
  };
  const size_t colon = asked.find(':');
  if (begins_name(asked)) return true;
  if (!is_cached || colon == std::string_view::npos) return false;
  const std::string_view quant = asked.substr(colon + 1);
  return begins_name(asked.substr(0, colon)) && hub::names_format(quant) &&
         hub::has_quant(path.filename().string(), quant);
}

bool CatalogEntry::loads_like(const CatalogEntry& other) const {
  const auto same = [](const KeyValue& one, const KeyValue& two) {
    return one.key == two.key && one.value == two.value;
  };
  return path == other.path && version == other.version && std::ranges::equal(settings, other.settings, same);
}

std::vector<ModelFile> find_models(const fs::path& folder) {
  std::error_code error;
  const std::vector<fs::path> paths = list_folder(folder, error);
  require(!error, "cannot read the folder {}: {}", folder.string(), error.message());
  std::vector<ModelFile> models = gguf_models(paths);
  for (const fs::path& path : paths) {
    const std::vector<fs::path> inner = list_folder(path, error);
    std::vector<ModelFile> found = gguf_models(inner);
    const bool has_safetensors =
        std::ranges::any_of(inner, [](const fs::path& each) { return each.extension() == ".safetensors"; });
    if (found.size() == 1) found.front().name = path.filename().string();
    if (found.empty() && has_safetensors) found.push_back({path.filename().string(), path});
    models.insert(models.end(), found.begin(), found.end());
  }

  std::map<std::string, int> bearers;  // by name
  for (const ModelFile& model : models) ++bearers[model.name];
  for (ModelFile& model : models) {
    if (bearers[model.name] > 1) model.name = model.path.lexically_relative(folder).string();
  }
  return models;
}

std::vector<CatalogEntry> make_catalog(std::span<const ModelFile> files, std::span<const Preset> presets) {
  Entries entries;
  for (const ModelFile& file : files)
    entries[file.name] = {.name = file.name, .path = file.path, .is_cached = file.is_cached};
  std::vector<std::pair<const Preset*, CatalogEntry*>> sections;
  for (const Preset& preset : presets) {
    if (preset.name != "*") sections.emplace_back(&preset, &entry_for(preset.name, entries));
  }
  if (const auto common = std::ranges::find(presets, "*", &Preset::name); common != presets.end()) {
    for (auto& [name, entry] : entries) add_settings(*common, entry);
  }
  for (const auto& [preset, entry] : sections) add_settings(*preset, *entry);
  check_aliases(entries);

  std::vector<CatalogEntry> catalog;
  for (auto& [name, entry] : entries) {
    const fs::path file = file_of(entry);
    std::error_code absent;
    if (fs::is_regular_file(file, absent))
      entry.version = {fs::last_write_time(file, absent), fs::file_size(file, absent)};
    catalog.push_back(std::move(entry));
  }
  return catalog;
}

}  // namespace sluice::server
