#pragma once

// Fits a conversation to what a template can take, keeping all that was said.

#include <span>
#include <vector>

#include "text/chat/chat_template.h"
#include "text/chat/conversation.h"

namespace sluice {

// Results come out right after their calls and in the same order, since most templates print no ids.
std::vector<Turn> make_turns(std::span<const ChatMessage> messages, const ReplyFormat& format);

// For a template that does not show tools: writes them, and how to call one, into the system message.
void describe_tools(std::vector<Turn>& turns, const std::vector<Tool>& tools, const CallFormat& format);

// For one that does not show calls: writes them into the assistant's text in the Hermes format, and their results into
// user messages.
void spell_out_calls(std::vector<Turn>& turns);

void fit_turns(std::vector<Turn>& turns, const TemplateTraits& traits);

}  // namespace sluice
