#pragma once

// The settings of a conversation. Each chat API takes the others' spellings too, and llama.cpp's and vLLM's.

#include "server/field.h"
#include "text/chat/conversation.h"

namespace sluice::server {

// With the schema in it, as Responses and Anthropic have it, or under "json_schema".
ResponseFormat read_format(const Field& format);
// From whichever field of the body has it.
ResponseFormat find_format(const Field& body);

void read_effort(const Field& effort, Conversation& conversation);

// In the response.
bool shows_reasoning(const Field& body);

// Call once the messages are read. What `conversation` already has, from an item of its history, stands.
void read_chat_settings(const Field& body, Conversation& conversation);

}  // namespace sluice::server
