#include "checkpoint/hub/environment.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <fstream>
#include <initializer_list>
#include <sstream>

#include "base/error.h"
#include "base/saved_text.h"
#include "base/strings.h"

namespace sluice::hub {
namespace {

namespace fs = std::filesystem;

// The first of these that is set and not empty.
std::string variable(std::initializer_list<const char*> names, std::string fallback = {}) {
  for (const char* name : names) {
    const char* value = std::getenv(name);
    if (value != nullptr && *value != '\0') return value;
  }
  return fallback;
}

fs::path folder(std::initializer_list<const char*> names, const fs::path& fallback) {
  const std::string path = variable(names, fallback);
  return path.starts_with("~/") ? variable({"HOME"}, ".") + path.substr(1) : path;
}

fs::path home_folder() { return folder({"HF_HOME"}, folder({"XDG_CACHE_HOME"}, "~/.cache") / "huggingface"); }

bool is_true(const std::string& value) {
  const std::string word = to_lower_ascii(value);
  return word == "1" || word == "on" || word == "yes" || word == "true";
}

}  // namespace

std::string read_word(const fs::path& path) {
  std::array<char, 4096> start{};
  const size_t size = std::ifstream(path, std::ios::binary).read(start.data(), start.size()).gcount();
  std::string word;
  std::istringstream(decode_saved_text({start.data(), size}, path.string())) >> word;
  return word;
}

fs::path cache_folder() { return folder({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}, home_folder() / "hub"); }

Environment Environment::read(const std::string& token) {
  Environment result{.cache = cache_folder()};

  result.endpoint = variable({"HF_ENDPOINT"}, "https://huggingface.co");
  require(result.endpoint.starts_with("https://") || result.endpoint.starts_with("http://"),
          "HF_ENDPOINT must begin with https:// or http://");
  while (result.endpoint.ends_with('/')) result.endpoint.pop_back();

  // One word, so that a stray line break cannot reach the request's headers.
  std::istringstream(token.empty() ? variable({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"}) : token) >> result.token;
  if (result.token.empty()) result.token = read_word(folder({"HF_TOKEN_PATH"}, home_folder() / "token"));

  result.offline = is_true(variable({"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"}));
  const long stall_seconds = std::strtol(variable({"HF_HUB_DOWNLOAD_TIMEOUT"}).c_str(), nullptr, 10);
  if (stall_seconds > 0) result.stall_seconds = std::min(stall_seconds, 3600L);
  result.ca_file = variable({"REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE"});
  result.ca_folder = variable({"SSL_CERT_DIR"});
  return result;
}

}  // namespace sluice::hub
