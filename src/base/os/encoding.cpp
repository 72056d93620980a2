#include "base/os/encoding.h"

#include <iconv.h>

#include <cstdint>

#include "base/error.h"

namespace sluice::os {

std::optional<std::string> utf16_to_utf8(std::string_view bytes) {
  std::string text(bytes.size() / 2 * 3, '\0');  // two bytes become three at most
  iconv_t converter = iconv_open("UTF-8", "UTF-16");
  require(reinterpret_cast<intptr_t>(converter) != -1, "this system's iconv cannot read UTF-16");
  char* from = const_cast<char*>(bytes.data());
  char* to = text.data();
  size_t unread = bytes.size();
  size_t room = text.size();
  iconv(converter, &from, &unread, &to, &room);
  iconv_close(converter);
  if (unread > 0) return std::nullopt;
  text.resize(text.size() - room);
  return text;
}

}  // namespace sluice::os
