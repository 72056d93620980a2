#pragma once

// White space and escapes, as the parsers of replies need them.

#include <fmt/core.h>

#include <string>
#include <string_view>

#include "base/strings.h"

namespace sluice {

inline bool is_json_space(char c) { return c == ' ' || c == '\n' || c == '\t' || c == '\r'; }
inline bool is_word_byte(char c) {
  return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9') || c == '_';
}
inline bool contains(std::string_view text, std::string_view part) { return text.find(part) != std::string_view::npos; }

// Appends one byte of a JSON string's contents.
inline void append_escaped(std::string& out, char c) {
  if (const size_t i = std::string_view("\"\\\n\r\t").find(c); i != std::string_view::npos) {
    out += {'\\', "\"\\nrt"[i]};
  } else if (static_cast<unsigned char>(c) < 0x20) {
    out += fmt::format("\\u{:04x}", static_cast<int>(c));
  } else {
    out += c;
  }
}

inline std::string json_string(std::string_view text) {
  std::string out = "\"";
  for (const char c : text) append_escaped(out, c);
  return out + '"';
}

}  // namespace sluice
