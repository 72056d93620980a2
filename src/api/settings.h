#pragma once

#include <string_view>
#include <vector>

#include "api/structs.h"
#include "setup/option_table.h"

namespace sluice::api {

// From "key=value", or a key alone for a switch that is on.
inline std::vector<KeyValue> read_settings(const char* const* texts, size_t count) {
  std::vector<KeyValue> settings;
  for (const char* text : span_of(texts, count, "settings")) {
    const std::string_view setting = &pointee(text, "a setting");
    const size_t equals = setting.find('=');
    const bool alone = equals == std::string_view::npos;
    settings.push_back(
        {std::string(setting.substr(0, equals)), std::string(alone ? "on" : setting.substr(equals + 1)), alone});
  }
  return settings;
}

}  // namespace sluice::api
