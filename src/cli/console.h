#pragma once

#include <fmt/core.h>

#include <cstdio>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>
#include <utility>

namespace sluice::cli {

// To standard output, at once. Fails if it cannot be written.
void write_result(std::string_view text);

template <class... Args>
void print(fmt::format_string<Args...> text, Args&&... args) {
  write_result(fmt::format(text, std::forward<Args>(args)...));
}

// To standard error, faint at a terminal.
void write_aside(std::string_view text);

// At a terminal, the UTF-8 text with its control characters made visible, but for line breaks and tabs. Else as it is.
std::string as_shown_on(std::FILE* stream, std::string_view text);

// As one line, whatever the message holds.
void print_error(std::string_view message);

// To standard output, as one line.
void print_json(const nlohmann::ordered_json& value);

// Quoted and escaped.
std::string json_string(std::string_view text);

// Each item as `show` gives it, with commas between.
template <class Items, class Show>
std::string join(const Items& items, Show show) {
  std::string text;
  for (const auto& item : items) text += (text.empty() ? "" : ", ") + show(item);
  return text;
}

}  // namespace sluice::cli
