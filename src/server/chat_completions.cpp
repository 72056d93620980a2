// OpenAI's POST /v1/chat/completions, and llama.cpp's /apply-template, which takes the same request.

#include <utility>

#include "server/chat_fields.h"
#include "server/content.h"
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

ChatMessage read_message(const Field& field, size_t index, const AttachmentRule& attachments) {
  const MessageRole role = read_role(field["role"]);
  ChatMessage message{.role = role,
                      .reasoning = field["reasoning_content"].otherwise(field["reasoning"]).string_or(""),
                      .tool_call_id = field["tool_call_id"].string_or(""),
                      .name = field["name"].string_or(""),
                      .is_error = field["is_error"].boolean().value_or(false)};
  add_content(message, field["content"], attachments(index, role));
  add_text(message, field["refusal"].string_or(""));
  if (field["audio"]) field["audio"].refuse("is not supported: this server reads no sound");
  for (const Field& call : field["tool_calls"].items()) message.tool_calls.push_back(read_tool_call(call));
  if (const Field call = field["function_call"]) {  // from before `tool_calls`
    message.tool_calls.push_back({"", call["name"].string(), read_arguments(call["arguments"])});
  }
  if (role != MessageRole::Assistant && !message.tool_calls.empty())
    field.refuse("has calls, but is not the assistant's");
  return message;
}

Conversation read_conversation(const Field& body, Toolbox& toolbox, bool can_see) {
  const std::vector<Field> messages = body["messages"].items();
  if (messages.empty()) body["messages"].refuse("must have at least one message");
  if (body["function_call"].is_object()) body["function_call"].refuse("is not supported: send `tool_choice`");
  Conversation conversation;
  const AttachmentRule attachments(messages, can_see);
  for (size_t index = 0; index < messages.size(); ++index) {
    conversation.messages.push_back(read_message(messages[index], index, attachments));
  }
  read_chat_settings(body, conversation);
  toolbox.add_all(body["tools"]);
  toolbox.offer(body["tool_choice"], conversation);
  return conversation;
}

ChatPrompt encode(const Call& call) {
  Warnings unused;
  Toolbox toolbox(unused);
  return measure(call, read_conversation(call.body, toolbox, call.service.images.can_see()));
}

class ChatWriter final : public ChoicesWriter {
 public:
  ChatWriter(Job& job, const Toolbox& toolbox)
      : ChoicesWriter(job, "chatcmpl-", "chat.completion", "chat.completion.chunk"),
        toolbox_(toolbox),
        shows_reasoning_(shows_reasoning(job.call().body)),
        states_(job.choices().size()) {}

  void begin() override {
    for (const Choice& choice : job_.choices()) send_delta(choice, Json{{"role", "assistant"}, {"content", ""}});
  }

  void write(const Choice& choice, const ReplyEvent& event, Tokens tokens) override {
    if (event.kind != ReplyEvent::Kind::ToolArguments) release_held_call(choice);
    State& state = states_[choice.index];
    switch (event.kind) {
      case ReplyEvent::Kind::Reasoning:
        if (!shows_reasoning_) break;
        return send_delta(choice, Json{{"reasoning_content", event.text}}, tokens);
      case ReplyEvent::Kind::Text: return send_delta(choice, Json{{"content", event.text}}, tokens);
      case ReplyEvent::Kind::ToolCall:
        state.call_ids.push_back(new_id("call_"));
        state.holds_call = toolbox_.find(event.text).kind == ToolKind::FreeForm;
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

 private:
  struct State {
    std::vector<std::string> call_ids;
    bool holds_call = false;  // the last is to a free-form tool, whose text is known only once it has ended
  };

  Json empty_choice() const override { return {{"delta", Json::object()}}; }

  Json whole_choice(const Choice& choice) const override {
    const Reply& reply = choice.reply();
    const bool only_calls = reply.content.empty() && !reply.tool_calls.empty();
    Json message =
        Json{{"role", "assistant"}, {"content", only_calls ? Json() : Json(reply.content)}, {"refusal", nullptr}};
    if (shows_reasoning_ && !reply.reasoning.empty()) message["reasoning_content"] = reply.reasoning;
    Json calls = Json::array();
    for (size_t index = 0; index < reply.tool_calls.size(); ++index) calls.push_back(whole_call(choice, index));
    if (!reply.tool_calls.empty()) message["tool_calls"] = calls;
    return {{"message", message}, {"logprobs", job_.wants_logprobs() ? logprobs(choice.tokens) : Json()}};
  }

  Json call_json(const ToolCall& call) const {
    if (toolbox_.find(call.name).kind == ToolKind::FreeForm) {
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
    if (index >= choice.reply().tool_calls.size()) return Json::object();  // it broke off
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
  const bool shows_reasoning_;
  std::vector<State> states_;  // one a choice
};

}  // namespace

void chat_completions(const Call& call) {
  Job job(call);
  Toolbox toolbox(job.warnings());
  job.add(read_conversation(call.body, toolbox, call.service.images.can_see()));
  ChatWriter writer(job, toolbox);
  job.run(writer);
}

void count_chat_tokens(const Call& call) {
  call.exchange.respond({{"object", "response.input_tokens"}, {"input_tokens", encode(call).tokens.size()}});
}

void apply_template(const Call& call) { call.exchange.respond({{"prompt", encode(call).text}}); }

}  // namespace sluice::server
