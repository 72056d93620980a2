#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "base/token.h"
#include "text/chat/conversation.h"
#include "text/jinja/text.h"

namespace sluice {

class Tokenizer;

// For each place in a prompt where a message begins, the reply included: how many of `tokens` come before it, in
// ascending order. That is after the message's header and before any reasoning, which templates drop in later turns.
// It may miss a message that the template rewrites. `images` are where their spellings lie in the prompt.
std::vector<int> find_boundaries(const jinja::Text& prompt, std::span<const jinja::Text::Range> images,
                                 std::span<const ChatMessage> messages, std::string_view reasoning_tag,
                                 const Tokenizer& tokenizer, std::span<const Token> tokens);

}  // namespace sluice
