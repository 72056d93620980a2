#pragma once

#include <string>
#include <vector>

#include "cli/command_line.h"

namespace sluice::cli {

// The commands share their rows, so that one command line serves them all. This adds to `notices` why each flag that
// was given and that this command does not read has no effect.
void note_idle_flags(const OptionTable& table, const Command& command, std::vector<std::string>& notices);

}  // namespace sluice::cli
