#pragma once

// The models that a server without -m can load.

#include <chrono>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "server/router/presets.h"

namespace sluice::server {

struct ModelFile {
  std::string name;
  std::filesystem::path path;
  bool is_cached = false;  // by the hub, under its name
};

struct CatalogEntry {
  std::string name;
  std::vector<std::string> aliases;
  std::filesystem::path path;  // empty if only its settings say where it is
  bool is_cached = false;
  std::vector<KeyValue> settings;  // options, which lie under the command line's
  bool loads_on_startup = false;
  std::chrono::seconds stop_timeout{10};
  std::pair<std::filesystem::file_time_type, uintmax_t> version;  // its file's time and size

  // Whether `asked` is its name in another case, without its :QUANT, or with one that -hf takes for the same file.
  bool is_meant_by(std::string_view asked) const;
  bool loads_like(const CatalogEntry& other) const;
};

// Each GGUF file in the folder, and each folder in it that holds one model. Those that would share a name go by their
// paths within the folder. Fails if it cannot be read.
std::vector<ModelFile> find_models(const std::filesystem::path& folder);

// By name. A later file replaces an earlier one of its name. A preset adds to the file of its name, or stands alone.
// Fails if an alias is taken.
std::vector<CatalogEntry> make_catalog(std::span<const ModelFile> files, std::span<const Preset> presets);

}  // namespace sluice::server
