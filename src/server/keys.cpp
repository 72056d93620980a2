#include "server/keys.h"

#include <algorithm>
#include <cstdlib>
#include <string_view>

#include "base/error.h"
#include "base/log.h"
#include "base/strings.h"

namespace sluice::server {

std::vector<std::string> read_keys(const std::optional<std::string>& list,
                                   const std::optional<std::string>& file_text) {
  std::vector<std::string> keys;
  const auto add = [&](std::string_view source, const std::vector<std::string>& found) {
    require(!found.empty(), "the API key is empty: {} has none; give one, or leave it out", source);
    keys.insert(keys.end(), found.begin(), found.end());
  };
  if (list) {
    add("--api-key", split_list(*list, ','));
  } else {
    for (const char* variable : {"SLUICE_API_KEY", "LLAMA_API_KEY"}) {
      if (const char* value = std::getenv(variable)) add(variable, split_list(value, ','));
    }
  }
  if (file_text) {
    std::vector<std::string> lines = split_list(*file_text, '\n');
    std::erase_if(lines, [](const std::string& line) { return line.starts_with('#'); });
    if (std::ranges::any_of(lines, [](const std::string& line) { return line.find(" #") != std::string::npos; })) {
      log::warn("a key in --api-key-file has \" #\", which is part of it; a comment needs a line of its own");
    }
    add("--api-key-file", lines);
  }
  return keys;
}

}  // namespace sluice::server
