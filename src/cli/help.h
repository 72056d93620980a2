#pragma once

// --help and the shells' completions, from the table of options.

#include <string>
#include <string_view>
#include <vector>

#include "setup/option_table.h"

namespace sluice::cli {

struct CommandHelp {
  std::string name;
  std::string summary;
  std::vector<const char*> examples;
};

std::string program_help(const std::vector<CommandHelp>& commands);
std::string command_help(const CommandHelp& command, const OptionTable& table);

// What may follow the word `previous`, one a line: its values, or else flags. Nothing if it takes any text or a file.
std::string completions(const OptionTable& table, std::string_view previous);

}  // namespace sluice::cli
