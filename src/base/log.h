#pragma once

#include <fmt/core.h>

#include <functional>
#include <string>
#include <string_view>
#include <utility>

namespace sluice::log {

enum class Level { Debug, Info, Warning };
using Sink = std::function<void(Level, std::string_view)>;

struct Style {
  Level least = Level::Info;  // lines below it are left out
  bool timestamps = true;     // whether start_timestamps has effect
  std::string file;           // that gets every line too
  bool needs_file = true;     // set_style fails if it cannot be written
};

void set_style(const Style& style);
// Later lines begin with the local time.
void start_timestamps();
// Writes `line` and starts timestamps as one act: whoever has read it finds the time on every line after it.
void announce(std::string_view line);
// What each line begins with after the time, to tell apart the processes that share a log.
void set_prefix(std::string prefix);

// Lines go to standard error until a sink is set; an empty sink restores that. While nobody reads standard error,
// lines are dropped and counted, so that no caller waits.
void set_sink(Sink sink);
// For a line that has been shown in another way.
void write_to_file(std::string_view line);
bool is_enabled(Level level);
void write(Level level, std::string_view line);

// Shown with -v.
template <class... Args>
void debug(fmt::format_string<Args...> message, Args&&... args) {
  if (is_enabled(Level::Debug)) write(Level::Debug, fmt::format(message, std::forward<Args>(args)...));
}

template <class... Args>
void info(fmt::format_string<Args...> message, Args&&... args) {
  write(Level::Info, fmt::format(message, std::forward<Args>(args)...));
}

template <class... Args>
void warn(fmt::format_string<Args...> message, Args&&... args) {
  write(Level::Warning, fmt::format(message, std::forward<Args>(args)...));
}

}  // namespace sluice::log
