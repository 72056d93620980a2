#pragma once

#include "cli/dialogue.h"

namespace sluice::cli {

// Reads messages and commands at the terminal until the user leaves.
// The first message goes on from `begun`.
void chat_at_terminal(Engine& engine, Dialogue& dialogue, const ChatMessage& begun);

}  // namespace sluice::cli
