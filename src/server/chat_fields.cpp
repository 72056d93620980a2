#include "server/chat_fields.h"

#include "base/error.h"

namespace sluice::server {

MessageRole read_role(const Field& role) {
  const std::string name = role.string();
  if (name == "system") return MessageRole::System;
  if (name == "developer") return MessageRole::Developer;
  if (name == "user") return MessageRole::User;
  if (name == "assistant") return MessageRole::Assistant;
  if (name == "tool" || name == "function") return MessageRole::Tool;
  role.refuse("must be system, developer, user, assistant or tool");
}

std::string read_text(const Field& content) {
  if (content.is_string()) return content.string();
  if (content && !content.is_array()) content.refuse("must be a string or a list of parts");
  std::string text;
  for (const Field& part : content.items()) append_lines(text, read_text_part(part));
  return text;
}

std::string read_text_part(const Field& part) {
  if (part.is_string()) return part.string();
  const std::string type = part["type"].string_or("text");
  if (type.ends_with("text")) return part["text"].string();
  if (type == "refusal") return part["refusal"].string();
  if (type == "tool_reference") return part["tool_name"].string();
  if (type == "search_result") return read_text(part["content"]);
  if (type == "document") {
    const Field source = part["source"];
    if (source["type"].string() == "text") return source["data"].string();
    if (source["type"].string() == "content") return read_text(source["content"]);
  }
  if (type.find("image") != std::string::npos) {
    part.refuse("is an image, and images are not supported: this server reads text only");
  }
  part.refuse(fmt::format("is of type {}, which is not supported: this server reads text only", type));
}

void append_lines(std::string& text, const std::string& lines) {
  if (!text.empty() && !lines.empty()) text += '\n';
  text += lines;
}

std::string read_arguments(const Field& arguments) {
  if (!arguments) return "{}";
  return arguments.is_string() ? arguments.string() : arguments.json_text();
}

ResponseFormat read_format(const Field& format) {
  const std::string type = format["type"].string_or("text");
  if (type == "text") return {};
  if (type != "json_object" && type != "json_schema") format["type"].refuse("must be text, json_object or json_schema");
  const Field schema = format["json_schema"]["schema"].otherwise(format["schema"]);
  if (!schema) return {ResponseFormat::Kind::JsonObject};
  return {ResponseFormat::Kind::JsonSchema, schema.object_text()};
}

void read_chat_settings(const Field& body, const Field& effort, Conversation& conversation) {
  if (effort) {
    conversation.reasoning_effort = parse_reasoning_effort(effort.string());
    if (!conversation.reasoning_effort) effort.refuse("must be none, minimal, low, medium, high, xhigh or max");
  }
  conversation.reasoning_budget = body["reasoning_budget"].otherwise(body["thinking_budget_tokens"]).integer();
  conversation.template_kwargs = body["chat_template_kwargs"].object_text();
  conversation.parallel_tool_calls = body["parallel_tool_calls"].boolean().value_or(true);
  conversation.add_generation_prompt = body["add_generation_prompt"].boolean().value_or(true);
}

}  // namespace sluice::server
