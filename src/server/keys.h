#pragma once

#include <optional>
#include <string>
#include <vector>

namespace sluice::server {

// The API keys of `--api-key LIST`, or without it of SLUICE_API_KEY and LLAMA_API_KEY, and those of a key file's text.
// Fails if any of these is given but has no key: that is most likely an unset variable, and would open the server.
std::vector<std::string> read_keys(const std::optional<std::string>& list, const std::optional<std::string>& file_text);

}  // namespace sluice::server
