#pragma once

#include <filesystem>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

#include "checkpoint/settings.h"

namespace sluice {

// Parses a JSON object from an untrusted file, which messages call `source`.
nlohmann::json parse_json_object(std::string_view text, std::string_view source);

// A JSON file as settings. Nested keys are joined by dots. An array of integers is one entry, and any other array's
// elements are keyed by their index. Python's Infinity is a string.
Settings read_json_settings(const std::filesystem::path& path);

}  // namespace sluice
