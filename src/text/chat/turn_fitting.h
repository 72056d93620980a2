#pragma once

// Fits a conversation to what a template can take, keeping all that was said.

#include <vector>

#include "text/chat/chat_template.h"

namespace sluice {

// For a template that does not show tools: writes them, and how to call one, into the system message.
void describe_tools(std::vector<Turn>& turns, const std::vector<Tool>& tools, const CallFormat& format);

// For one that does not show calls: writes them into the assistant's text in the Hermes format, and their results into
// user messages.
void spell_out_calls(std::vector<Turn>& turns);

void fit_turns(std::vector<Turn>& turns, const TemplateTraits& traits);

}  // namespace sluice
