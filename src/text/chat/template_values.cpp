#include "text/chat/template_values.h"

#include <fmt/core.h>

#include <array>
#include <map>
#include <string>
#include <string_view>
#include <utility>

#include "text/chat/image_marks.h"
#include "text/jinja/json.h"

namespace sluice {
namespace {

using jinja::Dict;
using jinja::Items;
using jinja::Text;
using jinja::Value;

constexpr std::array<const char*, 5> kRoleNames = {"system", "system", "user", "assistant", "tool"};

Value input(std::string_view text) { return Text(text, jinja::Origin::Input); }

Value call_value(const ToolCall& call, bool as_text) {
  const Value arguments = arguments_value(call);
  Dict function = {{"name", input(call.name)}, {"arguments", as_text ? Value(jinja::to_json(arguments)) : arguments}};
  return Dict{{"id", input(call.id)}, {"type", "function"}, {"function", std::move(function)}};
}

Value content_value(const Turn& turn, const TemplateTraits& traits) {
  const bool shows_images = turn.role == MessageRole::Tool ? traits.shows_result_images : traits.shows_user_images;
  if (shows_images && !marked_images(turn.content).empty()) return content_parts(turn.content);
  const Text text = turn.role == MessageRole::Assistant ? with_tags_shielded(turn.content, traits.tags)
                                                        : with_placeholders(turn.content, traits.image_placeholder);
  return traits.needs_parts ? Value(content_parts(text)) : Value(text);
}

// Templates build special tokens from roles, so a role is not input.
Value message_value(const Turn& turn, const TemplateTraits& traits) {
  Dict message = {{"role", kRoleNames.at(static_cast<size_t>(turn.role))}, {"content", content_value(turn, traits)}};
  if (traits.needs_null_content && !turn.calls.empty() && turn.content.empty()) message.set("content", jinja::None{});
  if (!turn.name.empty()) message.set("name", input(turn.name));
  if (!turn.reasoning.empty() || (traits.needs_reasoning && turn.role == MessageRole::Assistant)) {
    const Value reasoning = with_tags_shielded(Text(turn.reasoning, jinja::Origin::Input), traits.tags);
    message.set("reasoning_content", reasoning);
    message.set(traits.reasoning_key, reasoning);
    if (traits.takes_reasoning_as_part && !turn.reasoning.empty()) {
      message.set("content", Items{Dict{{"type", "thinking"}, {"thinking", reasoning}},
                                   Dict{{"type", "text"}, {"text", with_tags_shielded(turn.content, traits.tags)}}});
    }
  }
  if (turn.role == MessageRole::Tool) message.set("tool_call_id", input(turn.call_id));
  Items calls;
  for (const ToolCall& call : turn.calls) calls.push_back(call_value(call, traits.needs_argument_text));
  if (!calls.empty()) message.set("tool_calls", std::move(calls));
  return message;
}

Text python_call(const ToolCall& call) {
  Text text(call.name, jinja::Origin::Input);
  text.append("(");
  const char* separator = "";
  const Value arguments = arguments_value(call);
  for (const auto& [key, value] : arguments.dict()) {
    text.append(std::exchange(separator, ", "));
    text.append(key.text());
    text.append("=");
    if (value.is_bool()) {
      text.append(value.truthy() ? "True" : "False");
    } else {
      text.append(value.is_none() ? Text("None") : jinja::to_json(value));
    }
  }
  text.append(")");
  return text;
}

void write_calls_into_text(Turn& turn, CallsInText format) {
  const bool lfm2 = format == CallsInText::Lfm2;
  const char* before = lfm2 ? "<|tool_call_start|>[" : "<|tool_call|>[";
  for (const ToolCall& call : std::exchange(turn.calls, {})) {
    turn.content.append(std::exchange(before, ", "));
    turn.content.append(lfm2 ? python_call(call) : call_json(call));
  }
  turn.content.append(lfm2 ? "]<|tool_call_end|>" : "]");
}

}  // namespace

Items message_values(const std::vector<Turn>& turns, const TemplateTraits& traits) {
  Items messages;
  std::map<std::string, std::string> named_ids;
  size_t calls = 0;
  for (Turn turn : turns) {
    if (traits.calls_in_text != CallsInText::No && !turn.calls.empty())
      write_calls_into_text(turn, traits.calls_in_text);
    if (traits.needs_named_ids) {
      for (ToolCall& call : turn.calls) {
        const std::string id = fmt::format("functions.{}:{}", call.name, calls++);
        if (id.size() <= kMaxToolName) named_ids[call.id] = id;
        call.id = id;
      }
      if (named_ids.contains(turn.call_id)) turn.call_id = named_ids[turn.call_id];
    }
    messages.push_back(message_value(turn, traits));
  }
  return messages;
}

Value tool_value(const Tool& tool, Value parameters) {
  Dict function = {
      {"name", input(tool.name)}, {"description", input(tool.description)}, {"parameters", std::move(parameters)}};
  return Dict{{"type", "function"}, {"function", std::move(function)}};
}

Value arguments_value(const ToolCall& call) {
  const auto parse = [](std::string_view json) {
    return jinja::parse_json(json, jinja::Origin::Input).value_or(Value());
  };
  Value arguments = parse(call.arguments);
  if (arguments.is_string()) arguments = parse(arguments.string());  // encoded twice
  if (arguments.is_dict()) return arguments;
  if (call.arguments.empty() || arguments.is_none()) return Dict();
  return Dict{{"input", input(call.arguments)}};
}

Text call_json(const ToolCall& call) {
  return jinja::to_json(Dict{{"name", input(call.name)}, {"arguments", arguments_value(call)}});
}

}  // namespace sluice
