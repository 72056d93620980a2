#include "server/router/presets.h"

#include <algorithm>
#include <map>

#include "base/error.h"
#include "base/strings.h"

namespace sluice::server {
namespace {

// A comment's sign follows white space, so a path or a JSON string may have one.
std::string_view without_comment(std::string_view line) {
  for (size_t at = line.find_first_of(";#"); at != std::string_view::npos; at = line.find_first_of(";#", at + 1)) {
    if (at == 0 || line[at - 1] == ' ' || line[at - 1] == '\t') return line.substr(0, at);
  }
  return line;
}

}  // namespace

std::vector<Preset> parse_presets(std::string_view text, std::string_view source) {
  std::vector<Preset> presets;
  std::map<std::string_view, size_t> places;
  const auto section = [&](std::string_view name) {
    const auto [place, is_new] = places.emplace(name, presets.size());
    if (is_new) presets.push_back({std::string(name)});
    return place->second;
  };

  size_t current = 0;
  for (int number = 1; !text.empty(); ++number) {
    const size_t end = std::min(text.find('\n'), text.size());
    const std::string_view line = trim_spaces(without_comment(text.substr(0, end)));
    text.remove_prefix(std::min(end + 1, text.size()));
    if (line.empty()) continue;

    if (line.starts_with('[') && line.ends_with(']')) {
      const std::string_view name = trim_spaces(line.substr(1, line.size() - 2));
      require(!name.empty(), "{}, line {}: a section needs a name", source, number);
      current = section(name);
      continue;
    }
    const size_t equals = line.find('=');
    std::string_view key = trim_spaces(line.substr(0, equals));
    key.remove_prefix(std::min(key.find_first_not_of('-'), key.size()));  // as copied from a command line
    require(equals != std::string_view::npos && !key.empty(), "{}, line {}: expected [NAME] or KEY = VALUE", source,
            number);
    if (key == "version") continue;
    require(!presets.empty(), "{}, line {}: {} is in no section; put it under [*] for every model", source, number,
            key);
    presets[current].settings.push_back({.key = std::string(key),
                                         .value = std::string(trim_spaces(line.substr(equals + 1))),
                                         .section = static_cast<int>(current)});
  }
  return presets;
}

}  // namespace sluice::server
