#pragma once

// White space and escapes, as the parsers of replies need them.

#include <fmt/core.h>

#include <algorithm>
#include <string>
#include <string_view>

namespace sluice {

inline bool is_one_of(char c, std::string_view set) { return set.find(c) != std::string_view::npos; }
inline bool is_json_space(char c) { return c == ' ' || c == '\n' || c == '\t' || c == '\r'; }
inline bool is_word_byte(char c) {
  return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9') || c == '_';
}
inline bool contains(std::string_view text, std::string_view part) { return text.find(part) != std::string_view::npos; }

inline std::string_view trim(std::string_view text, std::string_view set = " \n\t\r") {
  text.remove_prefix(std::min(text.find_first_not_of(set), text.size()));
  return text.substr(0, text.find_last_not_of(set) + 1);
}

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
