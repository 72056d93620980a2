#pragma once

// A conversation's messages in the order and form that every template gets.

#include <span>
#include <string_view>
#include <vector>

#include "text/chat/chat_template.h"
#include "text/chat/conversation.h"

namespace sluice {

// Results come out right after their calls and in the same order, since most templates print no ids.
std::vector<Turn> make_turns(std::span<const ChatMessage> messages, const ReplyFormat& format);

void append_paragraph(jinja::Text& text, const jinja::Text& more, std::string_view separator = "\n\n");
// <tag>, the body and </tag>, each on its own line.
jinja::Text tagged(std::string_view tag, const jinja::Text& body);
// Makes a result that cannot follow its call a message of the user's.
void give_to_user(Turn& result);

}  // namespace sluice
