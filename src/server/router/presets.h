#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "setup/option_table.h"

namespace sluice::server {

// A section of llama.cpp's INI file. The one named * is for every model.
struct Preset {
  std::string name;
  std::vector<KeyValue> settings;
};

// In the file's order. Fails, naming `source` and the line, at one that is no section, setting or comment.
std::vector<Preset> parse_presets(std::string_view text, std::string_view source);

}  // namespace sluice::server
