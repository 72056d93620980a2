#pragma once

// The grammars that follow from a reply's format and a request.

#include <optional>

#include "text/chat/conversation.h"
#include "text/chat/reply_rules.h"
#include "text/grammar/form.h"

namespace sluice {

// One block of calls, to the tools that the rules name.
grammar::Form calls_form(const Conversation& conversation, const ReplyRules& rules);

grammar::Form answer_form(const ResponseFormat& response);

// What response_format and tool_choice make of the whole reply, its reasoning included. None if it is free.
std::optional<grammar::Form> reply_form(const Conversation& conversation, const ReplyRules& rules, bool may_reason);

}  // namespace sluice
