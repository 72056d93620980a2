#include "base/log.h"

#include <array>
#include <atomic>
#include <cerrno>
#include <chrono>
#include <cstring>
#include <ctime>
#include <filesystem>
#include <fstream>
#include <mutex>

#include "base/error.h"
#include "base/os/file.h"
#include "base/os/process.h"

namespace sluice::log {
namespace {

using namespace std::chrono_literals;

// How long a full pipe is waited for, once, before its reader is taken to have stopped.
constexpr std::chrono::milliseconds kPatience = 250ms;

std::atomic<Level> least_level = Level::Info;

std::mutex mutex;  // over all that follows
Sink current_sink;
bool allows_timestamps = true;
bool has_timestamps = false;
std::string line_prefix;
std::string copy_path;
std::ofstream copy_file;
int64_t dropped_lines = 0;

std::string timestamp() {
  const auto now = std::chrono::system_clock::now();
  const std::tm local = os::local_time(std::chrono::system_clock::to_time_t(now));
  std::array<char, 32> text{};
  std::strftime(text.data(), text.size(), "%Y-%m-%d %H:%M:%S", &local);
  return fmt::format("{}.{:03} ", text.data(), now.time_since_epoch() / 1ms % 1000);
}

std::string decorate(Level level, std::string_view line) {
  return fmt::format("{}{}{}{}\n", has_timestamps ? timestamp() : "", line_prefix,
                     level == Level::Warning ? "warning: " : "", line);
}

void write_or_drop(std::string text) {
  if (dropped_lines > 0) {
    const std::string notice = fmt::format("{} lines were dropped while nobody read the log", dropped_lines);
    text.insert(0, decorate(Level::Warning, notice));
  }
  const bool written = os::write_standard_error(text, dropped_lines > 0 ? 0ms : kPatience);
  dropped_lines = written ? 0 : dropped_lines + 1;
}

// A file is opened anew for each line, since it may have been rotated, or its disk been full. A pipe is not.
void copy_to_file(std::string_view text) {
  if (copy_path.empty()) return;
  if (std::error_code absent; !std::filesystem::is_other(copy_path, absent)) {
    if (std::ofstream anew(copy_path, std::ios::app); anew.is_open()) copy_file = std::move(anew);
  }
  copy_file << text << std::flush;
}

void write_locked(Level level, std::string_view line) {
  if (current_sink) return current_sink(level, line);
  std::string text = decorate(level, line);
  copy_to_file(text);
  write_or_drop(std::move(text));
}

}  // namespace

void set_style(const Style& style) {
  const std::lock_guard lock(mutex);
  least_level = style.least;
  allows_timestamps = style.timestamps;
  const bool does_without = style.file.empty() || (!style.needs_file && os::is_pipe_without_reader(style.file));
  copy_file = does_without ? std::ofstream() : std::ofstream(style.file, std::ios::app);
  require(style.file.empty() || copy_file.is_open() || !style.needs_file, "cannot write the log to {}: {}", style.file,
          std::strerror(errno));
  copy_path = style.file;
}

void start_timestamps() {
  const std::lock_guard lock(mutex);
  has_timestamps = allows_timestamps;
}

void announce(std::string_view line) {
  const std::lock_guard lock(mutex);
  if (is_enabled(Level::Info)) write_locked(Level::Info, line);
  has_timestamps = allows_timestamps;
}

void set_prefix(std::string prefix) {
  const std::lock_guard lock(mutex);
  line_prefix = std::move(prefix);
}

void set_sink(Sink sink) {
  const std::lock_guard lock(mutex);
  current_sink = std::move(sink);
}

void write_to_file(std::string_view line) {
  const std::lock_guard lock(mutex);
  copy_to_file(decorate(Level::Info, line));
}

bool is_enabled(Level level) { return level >= least_level; }

void write(Level level, std::string_view line) {
  if (!is_enabled(level)) return;
  const std::lock_guard lock(mutex);
  write_locked(level, line);
}

}  // namespace sluice::log
