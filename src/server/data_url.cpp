#include "server/data_url.h"

#include <openssl/evp.h>

#include <optional>
#include <utility>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/strings.h"

namespace sluice::server {
namespace {

// It may come in lines, as the base64 command writes it, and without its padding.
std::optional<std::string> decode_base64(std::string text) {
  std::erase_if(text, [](char c) { return c == '\n' || c == '\r' || c == ' '; });
  text.erase(text.find_last_not_of('=') + 1);
  if (text.size() % 4 == 1 || text.find('=') != std::string::npos) return std::nullopt;
  const size_t size = text.size() * 3 / 4;
  text.resize(round_up(text.size(), size_t{4}), '=');
  std::string bytes(text.size() / 4 * 3, '\0');
  const int decoded =
      EVP_DecodeBlock(reinterpret_cast<unsigned char*>(bytes.data()),
                      reinterpret_cast<const unsigned char*>(text.data()), static_cast<int>(text.size()));
  if (decoded != std::ssize(bytes)) return std::nullopt;
  bytes.resize(size);
  return bytes;
}

}  // namespace

std::string read_data_url(std::string_view text) {
  const bool is_url = to_lower_ascii(text.substr(0, 5)) == "data:";
  if (is_url) {
    const size_t comma = text.find(',');
    require(comma != std::string_view::npos && to_lower_ascii(text.substr(0, comma)).ends_with(";base64"),
            "has a data: URL that is not of the form data:TYPE;base64,BYTES");
    text.remove_prefix(comma + 1);
  }
  std::optional<std::string> bytes = decode_base64(std::string(text));
  require(bytes || !is_url, "has a data: URL whose bytes are not valid base64");
  require(bytes.has_value(),
          "is neither a data: URL nor base64; the server fetches no URL and opens no path, so send the image's bytes");
  return std::move(*bytes);
}

}  // namespace sluice::server
