#pragma once

#include "cli/dialogue.h"
#include "cli/line_editor.h"

namespace sluice::cli {

// Reads messages and commands at the terminal until the user leaves.
// The first message goes on from `begun`.
void chat_at_terminal(LineEditor& editor, Engine& engine, Dialogue& dialogue, const ChatMessage& begun);

}  // namespace sluice::cli
