#include "server/message_input.h"

#include <utility>

#include "server/api_error.h"
#include "server/chat_fields.h"
#include "server/content.h"
#include "server/foreign_fields.h"
#include "server/json.h"

namespace sluice::server {
namespace {

// A hosted tool's result may be JSON of its own shape.
ChatMessage read_result(const Field& block, std::string_view type, Attachments attachments) {
  const Field content = block["content"];
  ChatMessage result{.role = MessageRole::Tool,
                     .tool_call_id = block["tool_use_id"].string_or(""),
                     .is_error = block["is_error"].boolean() == true || block["status"].string_or("") == "failed"};
  if (type == "tool_result" || type == "mcp_tool_result") {
    add_content(result, content, {.can_see = attachments.can_see, .noted = true});
  } else {
    result.content = to_text(read_record(content));
  }
  return result;
}

void change_tools(const Field& change, Toolbox& toolbox) {
  const Field tool = change["tool"];
  if (change["type"].string() == "tool_removal") {
    toolbox.remove(tool);
  } else if (tool["definition"]) {  // any other is among the request's tools, which are all shown
    toolbox.add(tool["definition"]);
  }
}

bool is_empty(const ChatMessage& message) {
  return message.content.empty() && message.images.empty() && message.reasoning.empty() && message.tool_calls.empty();
}

// The results of tools, which here are blocks of a message, are messages of their own in a template.
void read_blocks(const Field& blocks, MessageRole role, Attachments attachments, Toolbox& toolbox,
                 std::vector<ChatMessage>& messages) {
  ChatMessage message{.role = role};
  const size_t before = messages.size();
  for (const Field& block : blocks.items()) {
    const std::string type = block["type"].string();
    if (type == "thinking") {
      append_lines(message.reasoning, block["thinking"].string_or(""));
    } else if (type.ends_with("tool_use")) {
      if (role != MessageRole::Assistant) block.refuse("is a call, which only the assistant's message can have");
      message.tool_calls.push_back({block["id"].string_or(""), block["name"].string(), read_arguments(block["input"])});
    } else if (type.ends_with("tool_result")) {
      // A hosted tool's result follows its call within the assistant's message.
      if (!message.tool_calls.empty()) messages.push_back(std::exchange(message, {.role = role}));
      messages.push_back(read_result(block, type, attachments));
    } else if (type == "tool_addition" || type == "tool_removal") {
      change_tools(block, toolbox);
    } else if (type == "compaction") {
      add_text(message, block["content"].string_or(""));
      for (const Field& change : block["tool_changes"].items()) change_tools(change, toolbox);
    } else if (type != "redacted_thinking" && type != "fallback") {  // which hold nothing that a model could read
      add_part(message, block, attachments);
    }
  }
  if (!is_empty(message) || (messages.size() == before && role != MessageRole::System)) {
    messages.push_back(std::move(message));
  }
}

}  // namespace

Conversation read_message_request(const Field& body, Toolbox& toolbox, bool can_see) {
  refuse_unless_neutral(body["compaction"], "null", "ask for a summary in a message");
  if (body["thread"]["previous_message_id"]) {
    // On this code, the official tool runner sends the whole history by itself.
    throw ApiError(400,
                   "`thread.previous_message_id` is not supported: this server stores nothing; send the whole history",
                   "thread_unsupported_request");
  }

  Conversation conversation;
  std::vector<ChatMessage>& messages = conversation.messages;
  if (std::string system = read_text(body["system"]); !system.empty()) {
    messages.push_back({.role = MessageRole::System, .content = std::move(system)});
  }
  toolbox.add_all(body["tools"]);

  const std::vector<Field> fields = body["messages"].items();
  const AttachmentRule attachments(fields, can_see);
  for (size_t index = 0; index < fields.size(); ++index) {
    const Field& field = fields[index];
    const MessageRole role = read_role(field["role"]);
    read_effort(field["output_config"]["effort"], conversation);
    if (field["clear_at"].string_or("") == "next_user_message" && index < attachments.last_user_message()) continue;
    if (field["content"].is_array()) {
      read_blocks(field["content"], role, attachments(index, role), toolbox, messages);
    } else if (field["content"] || !field["output_config"]) {
      messages.push_back({.role = role, .content = field["content"].string()});
    }
  }
  if (fields.empty() || messages.empty()) body["messages"].refuse("must have at least one message");

  read_chat_settings(body, conversation);
  toolbox.offer(body["tool_choice"], conversation);
  return conversation;
}

}  // namespace sluice::server
