// OpenAI's POST /v1/chat/completions, and llama.cpp's /apply-template, which takes the same request.

#include <algorithm>

#include "server/chat_fields.h"
#include "server/openai.h"
#include "server/toolbox.h"
#include "text/chat/codec.h"

namespace sluice::server {
namespace {

ToolCall read_tool_call(const Field& call) {
  const std::string id = call["id"].string_or("");
  if (const Field custom = call["custom"]) {
    return {id, custom["name"].string(), free_form_arguments(custom["input"].string_or(""))};
  }
  return {id, call["function"]["name"].string_or(""), read_arguments(call["function"]["arguments"])};
}

ChatMessage read_message(const Field& field) {
  ChatMessage message{.role = read_role(field["role"]),
                      .content = read_text(field["content"]),
                      .reasoning = field["reasoning_content"].otherwise(field["reasoning"]).string_or(""),
                      .tool_call_id = field["tool_call_id"].string_or(""),
                      .name = field["name"].string_or("")};
  for (const Field& call : field["tool_calls"].items()) message.tool_calls.push_back(read_tool_call(call));
  return message;
}

Conversation read_conversation(const Field& body, Toolbox& toolbox) {
  Conversation conversation;
  for (const Field& message : body["messages"].items()) conversation.messages.push_back(read_message(message));
  if (conversation.messages.empty()) body["messages"].refuse("must have at least one message");
  if (!body["functions"].items().empty()) body["functions"].refuse("is not supported; send `tools`, which replaced it");
  if (body["audio"]) body["audio"].refuse("is not supported: this server writes text only");
  toolbox.add(body["tools"]);
  toolbox.offer(body["tool_choice"], conversation);
  conversation.response_format = read_format(body["response_format"]);
  if (const Field schema = body["json_schema"]) {  // llama.cpp's
    conversation.response_format = {ResponseFormat::Kind::JsonSchema, schema.object_text()};
  }
  read_chat_settings(body, body["reasoning_effort"].otherwise(body["reasoning"]["effort"]), conversation);
  return conversation;
}

class ChatWriter final : public ChoicesWriter {
 public:
  ChatWriter(Job& job, const Toolbox& toolbox)
      : ChoicesWriter(job, "chatcmpl-", "chat.completion", "chat.completion.chunk"),
        toolbox_(toolbox),
        states_(job.choices().size()) {}

  void begin() override {
    for (const Choice& choice : job_.choices()) send_delta(choice, Json{{"role", "assistant"}, {"content", ""}});
  }

  void write(const Choice& choice, const ReplyEvent& event, Tokens tokens) override {
    if (event.kind != ReplyEvent::Kind::ToolArguments) release_held_call(choice);
    State& state = states_[choice.index];
    switch (event.kind) {
      case ReplyEvent::Kind::Reasoning: return send_delta(choice, Json{{"reasoning_content", event.text}}, tokens);
      case ReplyEvent::Kind::Text: return send_delta(choice, Json{{"content", event.text}}, tokens);
      case ReplyEvent::Kind::ToolCall:
        state.call_ids.push_back(new_id("call_"));
        state.holds_call = toolbox_.find(event.text).free_form;
        if (state.holds_call) break;
        return send_call(choice, event.call, call_json({state.call_ids.back(), event.text}), tokens);
      case ReplyEvent::Kind::ToolArguments:
        if (state.holds_call) break;
        return send_call(choice, event.call, Json{{"function", Json{{"arguments", event.text}}}}, tokens);
    }
    if (!tokens.empty()) send_delta(choice, Json::object(), tokens);
  }

  void end_choice(const Choice& choice, Tokens tokens) override {
    send_delta(choice, states_[choice.index].holds_call ? held_call(choice) : Json::object(), tokens);
  }

  void keep_alive() override {
    send_delta(*std::ranges::find_if(job_.choices(), [](const Choice& choice) { return !choice.ending; }),
               Json::object());
  }

 private:
  struct State {
    std::vector<std::string> call_ids;
    bool holds_call = false;  // the last is to a free-form tool, whose text is known only once it has ended
  };

  Json whole_choice(const Choice& choice) const override {
    const Reply& reply = choice.reply();
    const bool only_calls = reply.content.empty() && !reply.tool_calls.empty();
    Json message =
        Json{{"role", "assistant"}, {"content", only_calls ? Json() : Json(reply.content)}, {"refusal", nullptr}};
    if (!reply.reasoning.empty()) message["reasoning_content"] = reply.reasoning;
    Json calls = Json::array();
    for (size_t index = 0; index < reply.tool_calls.size(); ++index) calls.push_back(whole_call(choice, index));
    if (!reply.tool_calls.empty()) message["tool_calls"] = calls;
    return {{"message", message}, {"logprobs", job_.wants_logprobs() ? logprobs(choice.tokens) : Json()}};
  }

  Json call_json(const ToolCall& call) const {
    if (toolbox_.find(call.name).free_form) {
      return {{"id", call.id},
              {"type", "custom"},
              {"custom", Json{{"name", call.name}, {"input", free_form_input(call.arguments)}}}};
    }
    return {
        {"id", call.id}, {"type", "function"}, {"function", Json{{"name", call.name}, {"arguments", call.arguments}}}};
  }

  Json whole_call(const Choice& choice, size_t index) const {
    const ToolCall& call = choice.reply().tool_calls[index];
    return call_json({states_[choice.index].call_ids[index], call.name, call.arguments});
  }

  Json held_call(const Choice& choice) const {
    const size_t index = states_[choice.index].call_ids.size() - 1;
    return {{"tool_calls", Json::array({merged(whole_call(choice, index), {{"index", index}})})}};
  }

  void release_held_call(const Choice& choice) {
    if (std::exchange(states_[choice.index].holds_call, false)) send_delta(choice, held_call(choice));
  }

  Json logprobs(Tokens tokens) const { return {{"content", logprob_list(job_, tokens)}, {"refusal", nullptr}}; }

  void send_call(const Choice& choice, int index, Json call, Tokens tokens) {
    send_delta(choice, Json{{"tool_calls", Json::array({merged(std::move(call), {{"index", index}})})}}, tokens);
  }

  void send_delta(const Choice& choice, const Json& delta, Tokens tokens = {}) {
    Json members = Json{{"delta", delta}};
    if (!tokens.empty()) members["logprobs"] = logprobs(tokens);
    send_chunk(choice, std::move(members));
  }

  const Toolbox& toolbox_;
  std::vector<State> states_;  // one a choice
};

}  // namespace

void chat_completions(const Call& call) {
  Job job(call);
  job.set_choices(call.body["n"]);
  if (call.body["logprobs"].boolean() == true) job.set_logprobs(call.body["top_logprobs"]);
  Toolbox toolbox;
  job.add(read_conversation(call.body, toolbox));
  ChatWriter writer(job, toolbox);
  job.run(writer);
}

void apply_template(const Call& call) {
  Toolbox toolbox;
  call.exchange.respond(Json{{"prompt", call.service.codec.encode(read_conversation(call.body, toolbox)).text}});
}

}  // namespace sluice::server
