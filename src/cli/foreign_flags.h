#pragma once

#include <string>
#include <vector>

#include "setup/option_table.h"

namespace sluice::cli {

// Users paste their llama.cpp command lines. This adds a hidden row for each of llama.cpp's options that the table
// lacks. One that changes no result adds to `notices` why it has no effect, and any other is refused with the reason.
void declare_foreign_flags(OptionTable& table, bool serving, std::vector<std::string>& notices);

}  // namespace sluice::cli
