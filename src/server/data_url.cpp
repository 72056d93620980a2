#include "server/data_url.h"

#include <optional>
#include <utility>

#include "base/base64.h"
#include "base/error.h"
#include "base/strings.h"

namespace sluice::server {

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
