#pragma once

// Each command writes its result to standard output and all else to standard error, and throws if it fails.

#include "cli/arguments.h"

namespace sluice::cli {

void execute(const RunArguments& arguments);
void execute(const ServeArguments& arguments);
void execute(const BenchArguments& arguments);
void execute(const InspectArguments& arguments);
void execute(const LogitsArguments& arguments);
void execute(const TokenizeArguments& arguments);
void execute(const PerplexityArguments& arguments);
void execute(const PullArguments& arguments);
void execute(const ListArguments& arguments);
void execute(const RemoveArguments& arguments);
void execute(const DevicesArguments& arguments);
void execute(const CheckArguments& arguments);

}  // namespace sluice::cli
