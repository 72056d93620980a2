#include "text/chat/reply_form.h"

#include <utility>

#include "base/error.h"
#include "text/chat/characters.h"
#include "text/chat/tools.h"
#include "text/jinja/json.h"

namespace sluice {
namespace {

using grammar::Form;
using Mode = ToolChoice::Mode;

Form literal(std::string_view text) { return Form::literal(std::string(text)); }

// The model writes the recipient after the channel, and the template, in the history, before it.
Form harmony_header(const std::string& name) {
  const std::string recipient = " to=functions." + name;
  const std::string channel = "<|channel|>commentary";
  const Form type = Form::choice({literal(""), literal(" json"), literal(" <|constrain|>json")});
  return Form::sequence(
      {Form::choice({literal(channel + recipient), literal(recipient + channel)}), type, literal(harmony::kMessage)});
}

Form name_form(const std::string& name, CallFormat format) {
  switch (format) {
    case CallFormat::Hermes:
    case CallFormat::Llama3:
    case CallFormat::MistralList: return literal(json_string(name));
    case CallFormat::Harmony: return harmony_header(name);
    case CallFormat::Mistral:
      return Form::sequence(
          {literal(name), Form::optional(Form::sequence({literal("[CALL_ID]"), Form::word(kMistralIdLength)}))});
    default: return literal(name);
  }
}

Form arguments_form(const Tool& tool, CallFormat format) {
  // Arguments are an object even where the schema forgets to say so.
  jinja::Dict object = parameters_schema(tool).dict();
  if (!object.find_name("type")) object.set("type", "object");
  const std::string schema(jinja::to_json(std::move(object)).view());
  if (format == CallFormat::QwenXml) return Form::tagged_members(schema, "<parameter=", ">\n", "\n</parameter>\n");
  if (format == CallFormat::Glm)
    return Form::tagged_members(schema, "<arg_key>", "</arg_key><arg_value>", "</arg_value>");
  return format == CallFormat::Gemma ? Form::raw_json(schema, std::string(kGemmaQuote)) : Form::json(schema);
}

Form calls_form(const Conversation& conversation, CallFormat format) {
  const CallSyntax& syntax = call_syntax(format);
  const bool named = conversation.tool_choice.mode == Mode::Named;
  std::vector<Form> options;
  for (const Tool& tool : conversation.tools) {
    if (named && tool.name != conversation.tool_choice.name) continue;
    options.push_back(
        Form::sequence({name_form(tool.name, format), literal(syntax.after_name), arguments_form(tool, format)}));
  }
  require(!named || !options.empty(), "tool_choice names '{}', which is not among the tools",
          conversation.tool_choice.name);
  require(!options.empty(), "tool_choice requires a call, but there are no tools");
  const Form call = Form::sequence({Form::choice(std::move(options)), literal(syntax.close)});
  const bool single = named || !conversation.parallel_tool_calls || syntax.next_open.empty();
  const Form others = single ? literal("") : Form::repeat(Form::sequence({literal(syntax.next_open), call}));
  return Form::sequence({literal(syntax.first_open), call, others, literal(syntax.last_close)});
}

Form json_form(const ResponseFormat& response) {
  if (response.kind != ResponseFormat::Kind::JsonSchema) return Form::json_object();
  require(jinja::parse_json(response.schema, jinja::Origin::Input).has_value(), "the response's schema is not JSON");
  return Form::json(response.schema);
}

Form reasoning_form(const ReplyRules& rules, bool may_reason) {
  const Form rest = Form::sequence({Form::text_through(std::string(rules.reasoning_tags.close)),
                                    literal(rules.has_channels() ? harmony::kNextReply : "")});
  if (rules.first_phase == ReplyPhase::Reasoning) return rest;
  if (rules.first_phase == ReplyPhase::Content || !may_reason) return literal("");
  return Form::optional(Form::sequence({literal(rules.reasoning_tags.open), rest}));
}

}  // namespace

std::optional<Form> reply_form(const Conversation& conversation, const ReplyRules& rules, bool may_reason) {
  const Mode mode = conversation.tool_choice.mode;
  const bool must_call = mode == Mode::Required || mode == Mode::Named;
  if (!must_call && conversation.response_format.kind == ResponseFormat::Kind::Text) return std::nullopt;
  const bool before_header = rules.has_channels() && rules.first_phase != ReplyPhase::Content;
  const bool in_message = rules.has_channels() && !before_header;

  std::vector<Form> answers;
  if (!must_call) {
    answers.push_back(Form::sequence(
        {literal(before_header ? harmony::kAnswer : ""), Form::space(), json_form(conversation.response_format)}));
  }
  require(!must_call || !in_message, "the last assistant message does not begin as tool_choice requires");
  if (must_call || (mode == Mode::Auto && !conversation.tools.empty() && !in_message)) {
    answers.push_back(
        Form::sequence({before_header ? literal("") : Form::space(), calls_form(conversation, rules.call_format)}));
  }
  return Form::sequence({reasoning_form(rules, may_reason), Form::choice(std::move(answers))});
}

}  // namespace sluice
