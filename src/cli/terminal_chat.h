#pragma once

#include "cli/dialogue.h"

namespace sluice::cli {

// Reads messages and commands at the terminal until the user leaves.
void chat_at_terminal(Engine& engine, Dialogue& dialogue);

}  // namespace sluice::cli
