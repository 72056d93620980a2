#include "server/chat_fields.h"

#include <algorithm>
#include <optional>

#include "base/error.h"
#include "server/content.h"
#include "server/foreign_fields.h"

namespace sluice::server {
namespace {

// vLLM takes a schema as an object or as its text.
ResponseFormat schema_format(const Field& schema) {
  return {ResponseFormat::Kind::JsonSchema, schema.is_string() ? schema.string() : schema.object_text()};
}

ResponseFormat read_structured_outputs(const Field& outputs) {
  for (const char* name : {"regex", "choice", "grammar", "structural_tag", "whitespace_pattern"}) {
    refuse_unless_neutral(outputs[name], "null", "use a JSON schema");
  }
  for (const char* name : {"disable_any_whitespace", "disable_additional_properties"}) {
    refuse_unless_neutral(outputs[name], "false", "only the schema holds the reply");
  }
  if (outputs["json"]) return schema_format(outputs["json"]);
  return {outputs["json_object"].boolean() == true ? ResponseFormat::Kind::JsonObject : ResponseFormat::Kind::Text};
}

void read_reasoning(const Field& body, Conversation& conversation) {
  const Field reasoning = body["reasoning"];
  const Field thinking = body["thinking"];
  if (!conversation.reasoning_effort) {
    read_effort(body["reasoning_effort"].otherwise(reasoning["effort"]).otherwise(body["output_config"]["effort"]),
                conversation);
  }
  conversation.thinking = body["enable_thinking"].otherwise(reasoning["enabled"]).boolean();
  if (thinking)
    conversation.thinking = thinking.is_boolean() ? thinking.boolean() : thinking["type"].string() != "disabled";
  if (conversation.thinking && conversation.reasoning_effort == ReasoningEffort::None) conversation.thinking = false;

  Field budget =
      thinking.is_object() ? thinking["budget_tokens"].otherwise(reasoning["max_tokens"]) : reasoning["max_tokens"];
  for (const char* name : {"reasoning_budget", "thinking_budget_tokens", "thinking_token_budget"}) {
    budget = budget.otherwise(body[name]);
  }
  conversation.reasoning_budget = budget.integer();
  // For llama.cpp, -1 there asks for the server's own budget.
  if (const std::optional<int> tokens = body["reasoning_budget_tokens"].integer(); tokens >= 0) {
    conversation.reasoning_budget = tokens;
  }

  const Field format = body["reasoning_format"];
  if (const std::string name = format.string_or("auto"); name != "auto" && name != "deepseek" && name != "parsed") {
    format.refuse("must be auto or deepseek: only --reasoning-format puts reasoning in the content");
  }
}

void read_continuation(const Field& body, Conversation& conversation) {
  conversation.add_generation_prompt = body["add_generation_prompt"].boolean().value_or(true);
  const Field field = body["continue_final_message"];
  if (!field) return;
  const bool ends_with_assistant = conversation.messages.back().role == MessageRole::Assistant;
  if (field.is_string() || *field.boolean()) {
    if (!ends_with_assistant) field.refuse("needs a last message of the assistant's");
    conversation.add_generation_prompt = true;  // with which the codec continues that message
  } else if (ends_with_assistant && conversation.add_generation_prompt) {
    conversation.messages.push_back({.role = MessageRole::Assistant});
  }
}

}  // namespace

ResponseFormat read_format(const Field& format) {
  const std::string type = format["type"].string_or("text");
  if (type != "text" && type != "json_object" && type != "json_schema") {
    format["type"].refuse("must be text, json_object or json_schema");
  }
  const Field wrapper = format["json_schema"];
  Field schema = wrapper["schema"].otherwise(format["schema"]);
  const auto is_keyword = [](const Field& member) {
    return member && member.key() != "name" && member.key() != "description" && member.key() != "strict";
  };
  if (!schema && std::ranges::any_of(wrapper.members(), is_keyword)) schema = wrapper;  // sent without its wrapper

  if (schema && format["type"].string_or("") != "text") {
    const bool strict = wrapper["strict"].otherwise(format["strict"]).boolean().value_or(false);
    return {ResponseFormat::Kind::JsonSchema, schema.object_text(), strict};
  }
  if (type == "json_schema") format.refuse("is of type json_schema, but has no `schema`");
  return {type == "text" ? ResponseFormat::Kind::Text : ResponseFormat::Kind::JsonObject};
}

ResponseFormat find_format(const Field& body) {
  ResponseFormat found;
  const auto take = [&](const Field& field, ResponseFormat (*read)(const Field&)) {
    const ResponseFormat format = field ? read(field) : ResponseFormat();
    if (!format.schema.empty() && !found.schema.empty() && format.schema != found.schema) {
      field.refuse("is a second schema, and a reply can follow only one");
    }
    if (format.kind > found.kind) found = format;
  };
  take(body["response_format"], read_format);
  take(body["text"]["format"], read_format);
  take(body["output_config"]["format"], read_format);
  take(body["output_format"], read_format);
  take(body["json_schema"], schema_format);
  take(body["guided_json"], schema_format);
  take(body["structured_outputs"], read_structured_outputs);
  return found;
}

void read_effort(const Field& effort, Conversation& conversation) {
  if (!effort) return;
  conversation.reasoning_effort = parse_reasoning_effort(effort.string());
  if (!conversation.reasoning_effort) effort.refuse("must be none, minimal, low, medium, high, xhigh or max");
}

bool shows_reasoning(const Field& body) {
  return body["include_reasoning"].boolean() != false && body["reasoning"]["exclude"].boolean() != true;
}

void read_chat_settings(const Field& body, Conversation& conversation) {
  constexpr std::string_view kForRawPrompts = "it is for /v1/completions";
  refuse_unless_neutral(body["echo"], "false", kForRawPrompts);
  refuse_unless_neutral(body["suffix"], R"("")", kForRawPrompts);
  refuse_unless_neutral(body["add_special_tokens"], "false", kForRawPrompts);
  refuse_unless_neutral(body["n_indent"], "0", kForRawPrompts);
  if (body["t_max_predict_ms"].integer() > 0) refuse_unless_neutral(body["t_max_predict_ms"], "0", kForRawPrompts);

  drop_billing_lines(conversation.messages);
  read_reasoning(body, conversation);
  read_continuation(body, conversation);
  conversation.response_format = find_format(body);
  conversation.template_kwargs = body["chat_template_kwargs"].object_text();
  conversation.parallel_tool_calls = body["parallel_tool_calls"].boolean().value_or(true);
}

}  // namespace sluice::server
