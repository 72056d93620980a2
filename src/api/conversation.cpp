#include "api/conversation.h"

#include <memory>
#include <utility>

#include "api/structs.h"

namespace sluice::api {
namespace {

MessageRole read_role(const std::string& name) {
  if (const std::optional<MessageRole> role = role_named(name)) return *role;
  fail("a role is system, developer, user, assistant or tool, not '{}'", name);
}

ChatImage read_image(const sluice_image& image, std::string name) {
  const std::span bytes = span_of(static_cast<const char*>(image.data), image.length, "an image's data");
  return {image.offset, std::make_shared<const ImageFile>(ImageFile{std::move(name), {bytes.begin(), bytes.end()}})};
}

ChatMessage read_message(const sluice_message& given, size_t index) {
  ChatMessage message{.role = read_role(string_or(given.role)),
                      .content = string_or(given.content),
                      .reasoning = string_or(given.reasoning),
                      .tool_call_id = string_or(given.tool_call_id),
                      .name = string_or(given.name),
                      .is_error = given.is_error != 0};
  for (const sluice_tool_call& call : read_structs(given.tool_calls, given.tool_call_count, "tool_calls")) {
    message.tool_calls.push_back({string_or(call.id), string_or(call.name), string_or(call.arguments, "{}")});
  }
  require(message.role == MessageRole::Assistant || message.tool_calls.empty(),
          "messages[{}] has calls, but is not the assistant's", index);
  for (const sluice_image& image : read_structs(given.images, given.image_count, "images")) {
    message.images.push_back(read_image(image, fmt::format("messages[{}].images[{}]", index, message.images.size())));
  }
  return message;
}

ToolChoice read_tool_choice(const std::string& name) {
  if (name == "auto") return {};
  if (name == "none") return {ToolChoice::Mode::None};
  if (name == "required") return {ToolChoice::Mode::Required};
  return {ToolChoice::Mode::Named, name};
}

}  // namespace

Conversation read_conversation(const sluice_conversation* conversation) {
  const sluice_conversation given = read_struct(conversation, "conversation");
  require(given.message_count > 0, "the conversation has no messages");
  Conversation result{.tool_choice = read_tool_choice(string_or(given.tool_choice, "auto")),
                      .reasoning_budget = optional_at(given.reasoning_budget),
                      .template_kwargs = string_or(given.template_kwargs)};
  for (const sluice_message& message : read_structs(given.messages, given.message_count, "messages")) {
    result.messages.push_back(read_message(message, result.messages.size()));
  }
  for (const sluice_tool& tool : read_structs(given.tools, given.tool_count, "tools")) {
    result.tools.push_back(
        {string_or(tool.name), string_or(tool.description), string_or(tool.parameters), tool.strict != 0});
  }
  if (given.json_schema != nullptr) result.response_format = {ResponseFormat::Kind::JsonSchema, given.json_schema};
  if (given.reasoning_effort != nullptr) {
    result.reasoning_effort = parse_reasoning_effort(given.reasoning_effort);
    require(result.reasoning_effort.has_value(),
            "reasoning_effort is none, minimal, low, medium, high, xhigh or max, not '{}'", given.reasoning_effort);
  }
  return result;
}

}  // namespace sluice::api
