#pragma once

#include <span>
#include <string>
#include <variant>
#include <vector>

#include "cli/arguments.h"

namespace sluice::cli {

// The command line has been answered, as with help.
struct Exit {
  int status = 0;
};

// A command is its arguments and their rows in arguments.h, its name in command_line.cpp, and an `execute`.
using Command = std::variant<Exit, RunArguments, ServeArguments, BenchArguments, InspectArguments, LogitsArguments,
                             TokenizeArguments, PerplexityArguments, PullArguments, ListArguments, RemoveArguments,
                             DevicesArguments, CheckArguments>;

constexpr int kWrongUsage = 2;  // the exit status after a UsageError

// `words` excludes the program's name. Sets the log's style, and logs which flags have no effect.
Command parse_command_line(const std::vector<std::string>& words);

// The arguments of `serve` with a preset, which lies over the variables and under ServeArguments::words. Logs nothing.
ServeArguments parse_serve(const std::vector<std::string>& words, std::span<const KeyValue> preset);

}  // namespace sluice::cli
