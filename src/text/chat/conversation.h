#pragma once

// What a chat request asks for, whichever API it came through. Fields that hold JSON hold it as text.

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace sluice {

enum class MessageRole { System, Developer, User, Assistant, Tool };

inline std::optional<MessageRole> role_named(std::string_view name) {
  if (name == "system") return MessageRole::System;
  if (name == "developer") return MessageRole::Developer;
  if (name == "user") return MessageRole::User;
  if (name == "assistant") return MessageRole::Assistant;
  if (name == "tool") return MessageRole::Tool;
  return std::nullopt;
}

struct ToolCall {
  std::string id;
  std::string name;
  std::string arguments;  // should be a JSON object; anything else is still shown to the model

  bool operator==(const ToolCall&) const = default;
};

struct ImageFile {
  std::string name;  // by which a refusal calls it
  std::string bytes;
};

struct ChatImage {
  size_t offset = 0;  // the bytes of its message's content that come before it
  std::shared_ptr<const ImageFile> file;
};

struct ChatMessage {
  MessageRole role = MessageRole::User;
  std::string content;
  std::string reasoning;             // Assistant
  std::vector<ToolCall> tool_calls;  // Assistant
  std::string tool_call_id;          // Tool: the call that this answers
  std::string name;                  // Tool: the tool's name, found through tool_call_id if empty. Else the speaker's
  bool is_error = false;             // Tool: the call failed, which the model is told
  std::vector<ChatImage> images;     // User and Tool: by ascending offset
};

struct Tool {
  std::string name;
  std::string description;
  std::string parameters;  // a JSON schema; empty: no parameters
  bool strict = false;     // a keyword that cannot be enforced fails the request, and is not relaxed
};

struct ToolChoice {
  enum class Mode { Auto, None, Required, Named };
  Mode mode = Mode::Auto;
  std::string name;  // Named
};

struct ResponseFormat {
  enum class Kind { Text, JsonObject, JsonSchema };
  Kind kind = Kind::Text;
  std::string schema;   // JsonSchema
  bool strict = false;  // as a tool's
};

// In ascending order. None turns reasoning off; the others become the nearest level that the template knows.
enum class ReasoningEffort { None, Minimal, Low, Medium, High, XHigh, Max };

// From the APIs' spelling: "none", "minimal", "low", "medium", "high", "xhigh" or "max".
std::optional<ReasoningEffort> parse_reasoning_effort(std::string_view name);

struct Conversation {
  std::vector<ChatMessage> messages;  // a last assistant message without tool calls is continued
  std::vector<Tool> tools;
  ToolChoice tool_choice;
  bool parallel_tool_calls = true;
  ResponseFormat response_format;
  std::optional<bool> thinking;                     // unset: the template's default, or what the effort implies
  std::optional<ReasoningEffort> reasoning_effort;  // unset: the template's default
  std::optional<int> reasoning_budget;              // in tokens; negative: no limit; unset: the codec's default
  std::string template_kwargs;                      // a JSON object of template variables, laid over the codec's
  bool add_generation_prompt = true;                // false: the messages alone, and nothing is continued
};

}  // namespace sluice
