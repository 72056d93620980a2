#include "checkpoint/json.h"

#include <algorithm>
#include <limits>
#include <nlohmann/json.hpp>

#include "base/saved_text.h"
#include "checkpoint/model_file.h"
#include "checkpoint/printable.h"

namespace sluice {
namespace {

using nlohmann::json;

// A parsed document is many times the size of its text. The largest real ones are indexes of 200,000 tensors.
constexpr size_t kMaxBytes = 32 << 20;
constexpr ptrdiff_t kMaxValues = 1 << 21;
// This also bounds the depth of the recursion.
constexpr size_t kMaxKeyBytes = 512;
constexpr size_t kMaxJsonSettings = 1 << 16;

bool is_integer(const json& value) {
  return value.is_number_integer() &&
         !(value.is_number_unsigned() && value.get<uint64_t>() > std::numeric_limits<int64_t>::max());
}

void flatten(const json& value, const std::string& key, const std::filesystem::path& path, Settings& settings) {
  if (key.size() > kMaxKeyBytes || settings.entries().size() > kMaxJsonSettings) {
    fail("{} is nested too deeply, or has too many settings", path.string());
  }
  if (value.is_null()) return settings.set(key, std::monostate{});
  if (value.is_boolean()) return settings.set(key, value.get<bool>());
  if (is_integer(value)) return settings.set(key, value.get<int64_t>());
  if (value.is_number()) return settings.set(key, value.get<double>());
  if (value.is_string()) return settings.set(key, value.get<std::string>());
  if (value.is_array() && std::all_of(value.begin(), value.end(), is_integer)) {
    return settings.set(key, value.get<std::vector<int64_t>>());
  }
  for (const auto& item : value.items()) flatten(item.value(), key + "." + item.key(), path, settings);
}

// Python's json module writes an endless number as a bare word, which JSON has no place for. It becomes a string.
std::string with_infinities_quoted(std::string_view text) {
  std::string result;
  bool in_string = false;
  while (!text.empty()) {
    const std::string_view word = text.starts_with('-') ? "-Infinity" : "Infinity";
    if (!in_string && text.starts_with(word)) {
      result += fmt::format("\"{}\"", word);
      text.remove_prefix(word.size());
      continue;
    }
    if (text.front() == '"') in_string = !in_string;
    const std::string_view item = text.substr(0, text.front() == '\\' ? 2 : 1);
    result += item;
    text.remove_prefix(item.size());
  }
  return result;
}

}  // namespace

json parse_json_object(std::string_view text, std::string_view source) {
  const auto begins_value = [](char c) { return c == ',' || c == '[' || c == '{'; };
  require(text.size() <= kMaxBytes && std::ranges::count_if(text, begins_value) <= kMaxValues,
          "{} is too large: it has {} bytes of JSON", source, text.size());
  json document;
  try {
    document = json::parse(decode_saved_text(text, source));
  } catch (const json::exception& error) {
    const std::string_view message = error.what();
    fail("{} is not valid JSON: {}", source, printable(message.substr(message.find(' ') + 1)));
  }
  require(document.is_object(), "{} is not a JSON object", source);
  return document;
}

Settings read_json_settings(const std::filesystem::path& path) {
  const MappedFile file = map_model_file(path);
  require(file.text().size() <= kMaxBytes, "{} is too large: it has {} bytes of JSON", path.string(),
          file.text().size());
  const std::string text = with_infinities_quoted(decode_saved_text(file.text(), path.string()));
  const json document = parse_json_object(text, path.string());
  Settings settings;
  for (const auto& item : document.items()) flatten(item.value(), item.key(), path, settings);
  return settings;
}

}  // namespace sluice
