#include "base/saved_text.h"

#include <algorithm>
#include <fstream>
#include <optional>

#include "base/error.h"
#include "base/os/encoding.h"

namespace sluice {

std::string to_utf8(std::string_view bytes, std::string_view source) {
  if (bytes.starts_with("\xef\xbb\xbf")) bytes.remove_prefix(3);
  const bool is_utf16 = bytes.starts_with("\xff\xfe") || bytes.starts_with("\xfe\xff");
  std::optional<std::string> text = is_utf16 ? os::utf16_to_utf8(bytes) : std::string(bytes);
  require(text && text->find('\0') == std::string::npos,
          "{} is not UTF-8, nor whole UTF-16 with a byte order mark; save it as UTF-8", source);
  return *std::move(text);
}

std::string decode_saved_text(std::string_view bytes, std::string_view source) {
  std::string text = to_utf8(bytes, source);
  size_t kept = std::min(text.find("\r\n"), text.size());
  for (size_t at = kept; at < text.size(); ++at) {
    if (text[at] != '\r' || text[at + 1] != '\n') text[kept++] = text[at];
  }
  text.resize(kept);
  return text;
}

std::string read_saved_text(const std::filesystem::path& path, std::string_view kind, size_t max_bytes) {
  std::error_code error;
  std::ifstream file(path, std::ios::binary);
  require(file && !std::filesystem::is_directory(path, error), "cannot read the {} {}", kind, path.string());
  std::string bytes(max_bytes + 1, '\0');
  bytes.resize(file.read(bytes.data(), std::ssize(bytes)).gcount());
  require(bytes.size() <= max_bytes, "the {} {} is larger than {} MiB", kind, path.string(), max_bytes >> 20);
  return decode_saved_text(bytes, path.string());
}

}  // namespace sluice
