#include "checkpoint/hub/reference.h"

#include <algorithm>
#include <cctype>
#include <vector>

#include "base/error.h"
#include "base/strings.h"
#include "checkpoint/hub/http.h"

namespace sluice::hub {
namespace {

constexpr size_t kNotFound = std::string_view::npos;

// Returns whether the text began with the hub's address.
bool remove_host(std::string_view& text) {
  for (const char* scheme : {"https://", "http://", ""}) {
    for (const char* host : {"huggingface.co/", "www.huggingface.co/", "hf.co/"}) {
      const std::string start = std::string(scheme) + host;
      if (to_lower_ascii(text.substr(0, start.size())) != start) continue;
      text.remove_prefix(start.size());
      return true;
    }
  }
  return false;
}

// OWNER/NAME, which may go on with /tree/main or /blob/main/FILE, and with a query.
Reference parse_page(std::string_view address) {
  constexpr std::string_view kFileQuery = "show_file_info=";
  const std::vector<std::string> parts = split_list(address.substr(0, address.find_first_of("?#")), '/');
  Reference page;
  for (size_t index = 0; index < parts.size(); ++index) {
    if (index == 2 || index == 3) continue;
    std::string& name = index < 2 ? page.repository : page.file;
    name += (name.empty() ? "" : "/") + parts[index];
  }
  if (parts.size() > 2) {
    const bool shows_files = parts[2] == "tree" || parts[2] == "blob" || parts[2] == "resolve";
    require(shows_files && parts.size() > 3, "'{}' is not the page of a model or of its files", address);
    require(parts[3] == "main", "only a repository's main branch can be named, not '{}'", parts[3]);
    if (parts[2] == "tree" && !page.file.empty()) page.quant = parts.back();  // quantizations have their own folders
    if (parts[2] == "tree") page.file.clear();
  }
  if (const size_t query = address.find(kFileQuery); query != kNotFound) {
    const std::string_view rest = address.substr(query + kFileQuery.size());
    page.file = rest.substr(0, rest.find_first_of("&#"));
  }
  page.file = to_lower_ascii(page.file).find(".gguf") != kNotFound ? unescape_path(page.file) : "";
  return page;
}

}  // namespace

Reference Reference::parse(std::string_view text) {
  std::string_view rest = trim_spaces(text);
  Reference result = remove_host(rest) ? parse_page(rest) : Reference{std::string(rest)};
  std::string& name = result.repository;
  if (const size_t colon = name.find(':'); colon != kNotFound) {
    result.quant = name.substr(colon + 1);
    name.resize(colon);
  }
  if (result.quant == "latest") result.quant.clear();
  const auto allowed = [](unsigned char c) {
    return std::isalnum(c) != 0 || c == '-' || c == '_' || c == '.' || c == '/';
  };
  // The cache spells the slash "--", so a name holding that could pass for another.
  const bool valid = is_safe_name(name) && std::all_of(name.begin(), name.end(), allowed) &&
                     name.find('/') == name.rfind('/') && name.find("--") == kNotFound &&
                     !result.quant.starts_with('/');
  require(valid, "'{}' does not name a model on the hub; the form is OWNER/NAME or OWNER/NAME:QUANT", text);
  return result;
}

std::string Reference::text() const {
  const std::string& part = file.empty() ? quant : file;
  return part.empty() ? repository : repository + ':' + part;
}

bool is_safe_name(std::string_view name) {
  const std::string path = fmt::format("/{}/", name);
  const auto forbidden = [](unsigned char c) { return c < ' ' || c == 0x7f || c == '\\'; };
  return std::none_of(name.begin(), name.end(), forbidden) && path.find("//") == kNotFound &&
         path.find("/./") == kNotFound && path.find("/../") == kNotFound;
}

}  // namespace sluice::hub
