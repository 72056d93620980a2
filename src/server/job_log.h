#pragma once

// What the log says of a request. It has neither prompts nor keys.

#include <string>
#include <string_view>

#include "engine/request.h"
#include "server/warnings.h"

namespace sluice::server {

// Agents do not show a response's warnings, and send the same request again and again.
void log_once(const Warnings& warnings);

// A line every few seconds while a prompt is read.
class ProgressLog {
 public:
  void note(std::string_view path, const Usage& usage);

 private:
  Clock::time_point logged_;
};

// Where the cached part of a prompt came from, and why there was no more of it.
std::string explain_cache(const Usage& usage, const Request& request);

}  // namespace sluice::server
