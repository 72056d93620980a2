#pragma once

// Small jobs on text, a byte at a time.

#include <algorithm>
#include <string>
#include <string_view>
#include <vector>

namespace sluice {

inline bool is_one_of(char c, std::string_view set) { return set.find(c) != std::string_view::npos; }
inline bool is_ascii_digit(char c) { return c >= '0' && c <= '9'; }
inline bool starts_character(char utf8_byte) { return (utf8_byte & 0xc0) != 0x80; }

inline std::string to_lower_ascii(std::string_view text) {
  std::string lower(text);
  for (char& letter : lower) {
    if (letter >= 'A' && letter <= 'Z') letter += 'a' - 'A';
  }
  return lower;
}

inline std::string_view trim_spaces(std::string_view text) {
  constexpr std::string_view kSpaces = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(kSpaces), text.size()));
  return text.substr(0, text.find_last_not_of(kSpaces) + 1);
}

inline std::string replace_all(std::string_view text, std::string_view from, std::string_view to) {
  std::string result;
  for (size_t at = 0; (at = text.find(from)) != std::string_view::npos; text.remove_prefix(at + from.size())) {
    result.append(text.substr(0, at)).append(to);
  }
  return result.append(text);
}

// The parts between separators, trimmed, less the empty ones.
inline std::vector<std::string> split_list(std::string_view text, char separator) {
  std::vector<std::string> parts;
  while (!text.empty()) {
    const size_t end = std::min(text.find(separator), text.size());
    if (const std::string_view part = trim_spaces(text.substr(0, end)); !part.empty()) parts.emplace_back(part);
    text.remove_prefix(std::min(end + 1, text.size()));
  }
  return parts;
}

}  // namespace sluice
