// OpenAI's POST /v1/responses. Nothing is stored, so each request brings its whole history.

#include <algorithm>
#include <ctime>

#include "server/chat_fields.h"
#include "server/openai.h"
#include "server/toolbox.h"
#include "text/chat/codec.h"

namespace sluice::server {
namespace {

constexpr std::string_view kStateless =
    "is not supported: this server stores nothing; send the whole history in `input`";

// Reasoning, text and calls are items of their own here, and one message in a template.
ChatMessage& assistant_turn(std::vector<ChatMessage>& messages) {
  if (messages.empty() || messages.back().role != MessageRole::Assistant) {
    messages.push_back({.role = MessageRole::Assistant});
  }
  return messages.back();
}

void read_item(const Field& item, const Toolbox& toolbox, std::vector<ChatMessage>& messages) {
  const std::string type = item["type"].string_or(item["id"] && !item["role"] ? "item_reference" : "message");
  if (type == "item_reference") item.refuse(fmt::format("refers to an earlier item, which {}", kStateless));
  if (type == "message") {
    const MessageRole role = read_role(item["role"]);
    ChatMessage& message = role == MessageRole::Assistant ? assistant_turn(messages) : messages.emplace_back();
    message.role = role;
    append_lines(message.content, read_text(item["content"]));
  } else if (type == "reasoning") {
    std::string text = read_text(item["content"]);
    if (text.empty()) text = read_text(item["summary"]);
    if (!text.empty()) append_lines(assistant_turn(messages).reasoning, text);
  } else if (type == "function_call" || type == "custom_tool_call") {
    assistant_turn(messages).tool_calls.push_back(
        {item["call_id"].string_or(""), toolbox.shown_name(item["name"].string(), item["namespace"].string_or("")),
         type == "function_call" ? read_arguments(item["arguments"])
                                 : free_form_arguments(item["input"].string_or(""))});
  } else if (type == "function_call_output" || type == "custom_tool_call_output") {
    messages.push_back({.role = MessageRole::Tool,
                        .content = read_text(item["output"]),
                        .tool_call_id = item["call_id"].string_or("")});
  } else if (type.starts_with("input_")) {  // a part without its message
    messages.push_back({.content = read_text_part(item)});
  }  // any other item is what a hosted tool left behind
}

Conversation read_conversation(const Field& body, Toolbox& toolbox) {
  for (const char* name : {"previous_response_id", "conversation", "prompt"}) {
    if (body[name]) body[name].refuse(kStateless);
  }
  if (body["background"].boolean() == true) body["background"].refuse("is not supported: this server stores nothing");

  Conversation conversation;
  if (std::string instructions = read_text(body["instructions"]); !instructions.empty()) {
    conversation.messages.push_back({.role = MessageRole::System, .content = std::move(instructions)});
  }
  toolbox.add(body["tools"]);
  const Field input = body["input"];
  if (input.is_array()) {
    const std::vector<Field> items = input.items();
    for (const Field& item : items) {
      if (item["type"].string_or("") == "additional_tools") toolbox.add(item["tools"]);
    }
    for (const Field& item : items) read_item(item, toolbox, conversation.messages);
  } else {
    conversation.messages.push_back({.content = input.string()});
  }
  if (conversation.messages.empty()) input.refuse("must have at least one message");

  toolbox.offer(body["tool_choice"], conversation);
  conversation.response_format = read_format(body["text"]["format"]);
  read_chat_settings(body, body["reasoning"]["effort"], conversation);
  return conversation;
}

// The settings that every snapshot of a response repeats.
Json echoed_settings(const Job& job) {
  const Field& body = job.call().body;
  const auto sent = [&](const char* name, const Json& fallback = {}) -> Json {
    return {name, body[name] ? body[name].json() : fallback};
  };
  return {{"id", new_id("resp_")},
          {"object", "response"},
          {"created_at", job.created()},
          {"model", job.call().service.name},
          {"temperature", number(job.settings().sampler.temperature)},
          {"top_p", number(job.settings().sampler.top_p)},
          {"previous_response_id", nullptr},
          {"store", false},
          {"truncation", "disabled"},
          sent("instructions"),
          sent("max_output_tokens"),
          sent("metadata", Json::object()),
          sent("parallel_tool_calls", true),
          sent("reasoning"),
          sent("text", Json{{"format", Json{{"type", "text"}}}}),
          sent("tool_choice", "auto"),
          sent("tools", Json::array())};
}

class ResponseWriter final : public ReplyWriter {
 public:
  ResponseWriter(Job& job, const Toolbox& toolbox) : job_(job), toolbox_(toolbox), settings_(echoed_settings(job)) {}

  void begin() override {
    send("response.created", {{"response", snapshot("in_progress")}});
    keep_alive();
  }

  void write(const Choice& /*choice*/, const ReplyEvent& event, Tokens tokens) override {
    if (event.kind == Kind::ToolCall) {
      const ToolName tool = toolbox_.find(event.text);
      return open({Kind::ToolArguments, new_id(tool.free_form ? "ctc_" : "fc_"), new_id("call_"), tool});
    }
    if (items_.empty() || items_.back().kind != event.kind) {
      open({event.kind, new_id(event.kind == Kind::Text ? "msg_" : "rs_")});
    }
    Item& item = items_.back();
    item.text += event.text;
    if (event.kind == Kind::Text) {
      item.tokens.insert(item.tokens.end(), tokens.begin(), tokens.end());
      send_part("response.output_text.delta", {{"delta", event.text}, {"logprobs", logprob_list(job_, tokens)}});
    } else if (event.kind == Kind::Reasoning) {
      send_part("response.reasoning_text.delta", {{"delta", event.text}});
    } else if (!item.tool.free_form) {  // whose text is known only once it has ended
      send_item("response.function_call_arguments.delta", {{"delta", event.text}});
    }
  }

  void end_choice(const Choice& /*choice*/, Tokens /*tokens*/) override {
    close(status());
    send(fmt::format("response.{}", status()), {{"response", snapshot(status())}});
  }

  void keep_alive() override { send("response.in_progress", {{"response", snapshot("in_progress")}}); }

  void fail(const ApiError& error) override {
    send("response.failed",
         {{"response", snapshot("failed", Json{{"code", "server_error"}, {"message", error.what()}})}});
  }

  std::string whole() const override { return to_text(snapshot(status())); }

 private:
  using Kind = ReplyEvent::Kind;

  struct Item {
    Kind kind;  // of the events that fill it
    std::string id;
    std::string call_id;
    ToolName tool;
    std::string text;
    std::vector<GeneratedToken> tokens;
    std::string_view status = "in_progress";
  };

  std::string_view status() const { return job_.choices()[0].was_cut_off() ? "incomplete" : "completed"; }

  Json snapshot(std::string_view status, const Json& error = {}) const {
    return merged(settings_,
                  {{"status", status},
                   {"completed_at", status == "completed" ? Json(std::time(nullptr)) : Json()},
                   {"error", error},
                   {"incomplete_details", status == "incomplete" ? Json{{"reason", "max_output_tokens"}} : Json()},
                   {"output", array_of(items_, [&](const Item& item) { return item_json(item); })},
                   {"usage", status == "in_progress" ? Json() : usage()}});
  }

  Json usage() const {
    const TokenCounts tokens = job_.counts();
    return {{"input_tokens", tokens.prompt},
            {"input_tokens_details", Json{{"cached_tokens", tokens.cached}, {"cache_write_tokens", 0}}},
            {"output_tokens", tokens.generated},
            {"output_tokens_details", Json{{"reasoning_tokens", tokens.reasoning}}},
            {"total_tokens", tokens.prompt + tokens.generated}};
  }

  Json part_json(const Item& item) const {
    if (item.kind == Kind::Reasoning) return {{"type", "reasoning_text"}, {"text", item.text}};
    return {{"type", "output_text"},
            {"text", item.text},
            {"annotations", Json::array()},
            {"logprobs", logprob_list(job_, item.tokens)}};
  }

  Json item_json(const Item& item) const {
    Json json = Json{{"id", item.id}, {"status", item.status}};
    if (item.kind != Kind::ToolArguments) {
      json["content"] = item.text.empty() ? Json::array() : Json::array({part_json(item)});
      if (item.kind == Kind::Text) return merged(json, {{"type", "message"}, {"role", "assistant"}});
      return merged(json, {{"type", "reasoning"}, {"summary", Json::array()}});
    }
    json.update({{"call_id", item.call_id}, {"name", item.tool.name}});
    if (!item.tool.space.empty()) json["namespace"] = item.tool.space;
    if (!item.tool.free_form) return merged(json, {{"type", "function_call"}, {"arguments", item.text}});
    return merged(json, {{"type", "custom_tool_call"},
                         {"input", item.status == "in_progress" ? "" : free_form_input(item.text)}});
  }

  void open(Item item) {
    close("completed");
    send("response.output_item.added", {{"output_index", items_.size()}, {"item", item_json(item)}});
    const Item& opened = items_.emplace_back(std::move(item));
    if (opened.kind != Kind::ToolArguments) send_part("response.content_part.added", {{"part", part_json(opened)}});
  }

  void close(std::string_view status) {
    if (items_.empty()) return;
    Item& item = items_.back();
    item.status = status;
    if (item.kind == Kind::Text) {
      send_part("response.output_text.done", {{"text", item.text}, {"logprobs", logprob_list(job_, item.tokens)}});
    } else if (item.kind == Kind::Reasoning) {
      send_part("response.reasoning_text.done", {{"text", item.text}});
    } else if (item.tool.free_form) {
      const std::string input = free_form_input(item.text);
      send_item("response.custom_tool_call_input.delta", {{"delta", input}});
      send_item("response.custom_tool_call_input.done", {{"input", input}});
    } else {
      send_item("response.function_call_arguments.done", {{"name", item.tool.name}, {"arguments", item.text}});
    }
    if (item.kind != Kind::ToolArguments) send_part("response.content_part.done", {{"part", part_json(item)}});
    send("response.output_item.done", {{"output_index", items_.size() - 1}, {"item", item_json(item)}});
  }

  // About the last item's one part, the last item, or the whole.
  void send_part(std::string_view type, const Json& members) {
    send_item(type, merged({{"content_index", 0}}, members));
  }
  void send_item(std::string_view type, const Json& members) {
    send(type, merged({{"item_id", items_.back().id}, {"output_index", items_.size() - 1}}, members));
  }
  void send(std::string_view type, const Json& members) {
    job_.send(type, merged({{"type", type}, {"sequence_number", events_++}}, members));
  }

  Job& job_;
  const Toolbox& toolbox_;
  const Json settings_;
  std::vector<Item> items_;
  int events_ = 0;
};

bool asks_for_logprobs(const Field& body) {
  const auto names_them = [](const Field& each) { return each.string() == "message.output_text.logprobs"; };
  return body["top_logprobs"].integer() > 0 || std::ranges::any_of(body["include"].items(), names_them);
}

}  // namespace

void responses(const Call& call) {
  Job job(call);
  if (asks_for_logprobs(call.body)) job.set_logprobs(call.body["top_logprobs"]);
  Toolbox toolbox;
  job.add(read_conversation(call.body, toolbox));
  ResponseWriter writer(job, toolbox);
  job.run(writer);
}

void count_response_tokens(const Call& call) {
  Toolbox toolbox;
  const ChatPrompt prompt = call.service.codec.encode(read_conversation(call.body, toolbox));
  call.exchange.respond(Json{{"object", "response.input_tokens"}, {"input_tokens", prompt.tokens.size()}});
}

}  // namespace sluice::server
