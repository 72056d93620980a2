#pragma once

#include <chrono>
#include <memory>

#include "text/chat/reply.h"

namespace sluice::server {

// Where an editor wants a completion to end. 0 is no limit.
struct LineLimits {
  int least_indent = 0;               // before the text of a new line with fewer spaces and tabs
  std::chrono::milliseconds time{0};  // after the first line to end this long after the first token
};

// For a reader of raw text. A limit ends the reply as an empty stop string would.
std::unique_ptr<ReplyReader> limit_lines(std::unique_ptr<ReplyReader> reader, const LineLimits& limits);

}  // namespace sluice::server
