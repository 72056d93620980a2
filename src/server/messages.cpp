// Anthropic's POST /v1/messages and /v1/messages/count_tokens.

#include "server/chat_fields.h"
#include "server/job.h"
#include "server/toolbox.h"
#include "text/chat/codec.h"

namespace sluice::server {
namespace {

// Claude Code starts its system prompt with a line for Anthropic's accounts, which differs in every request. Left in,
// it would keep all that follows from ever being found in the cache.
std::string read_system(const Field& system) {
  std::string text = read_text(system);
  if (text.starts_with("x-anthropic-billing-header:")) text.erase(0, std::min(text.find('\n'), text.size() - 1) + 1);
  return text;
}

// The results of tools, which here are blocks of the user's message, are messages of their own in a template.
void read_message(const Field& field, std::vector<ChatMessage>& messages) {
  ChatMessage message{.role = read_role(field["role"])};
  const Field content = field["content"];
  if (!content.is_array()) message.content = content.string();
  const size_t before = messages.size();
  for (const Field& block : content.is_array() ? content.items() : std::vector<Field>{}) {
    const std::string type = block["type"].string();
    if (type == "thinking") {
      append_lines(message.reasoning, block["thinking"].string_or(""));
    } else if (type == "tool_use") {
      message.tool_calls.push_back({block["id"].string_or(""), block["name"].string(), read_arguments(block["input"])});
    } else if (type == "tool_result") {
      messages.push_back({.role = MessageRole::Tool,
                          .content = read_text(block["content"]),
                          .tool_call_id = block["tool_use_id"].string_or("")});
    } else if (type != "redacted_thinking" && !type.ends_with("_tool_use") && !type.ends_with("_tool_result")) {
      append_lines(message.content, read_text_part(block));  // those others are what a hosted model left behind
    }
  }
  if (messages.size() == before || !message.content.empty()) messages.push_back(std::move(message));
}

void read_tools(const Field& body, Conversation& conversation) {
  for (const Field& tool : body["tools"].items()) {
    if (const std::string type = tool["type"].string_or("custom"); type != "custom" && !tool["input_schema"]) {
      leave_out_hosted_tool(type);
      continue;
    }
    require(conversation.tools.size() < Toolbox::kMaxTools, "a request may have {} tools at most", Toolbox::kMaxTools);
    conversation.tools.push_back(
        {tool["name"].string(), tool["description"].string_or(""), tool["input_schema"].object_text()});
  }

  const Field choice = body["tool_choice"];
  const std::string type = choice["type"].string_or("auto");
  if (type == "tool") {
    conversation.tool_choice = {ToolChoice::Mode::Named, choice["name"].string()};
  } else if (type == "any" || type == "none") {
    conversation.tool_choice.mode = type == "any" ? ToolChoice::Mode::Required : ToolChoice::Mode::None;
  } else if (type != "auto") {
    choice["type"].refuse("must be auto, any, tool or none");
  }
  if (choice["disable_parallel_tool_use"].boolean() == true) conversation.parallel_tool_calls = false;
}

Conversation read_conversation(const Field& body) {
  Conversation conversation;
  if (std::string system = read_system(body["system"]); !system.empty()) {
    conversation.messages.push_back({.role = MessageRole::System, .content = std::move(system)});
  }
  const std::vector<Field> messages = body["messages"].items();
  if (messages.empty()) body["messages"].refuse("must have at least one message");
  for (const Field& message : messages) read_message(message, conversation.messages);

  read_chat_settings(body, body["output_config"]["effort"], conversation);
  read_tools(body, conversation);
  conversation.response_format = read_format(body["output_config"]["format"].otherwise(body["output_format"]));
  if (const Field thinking = body["thinking"]) {
    conversation.thinking =
        thinking["type"].string() != "disabled" && conversation.reasoning_effort != ReasoningEffort::None;
    if (thinking["budget_tokens"]) conversation.reasoning_budget = thinking["budget_tokens"].integer();
  }
  return conversation;
}

const char* stop_reason(Ending ending) {
  switch (ending) {
    case Ending::StopString: return "stop_sequence";
    case Ending::ToolCalls: return "tool_use";
    case Ending::MaxTokens: return "max_tokens";
    case Ending::FullContext: return "model_context_window_exceeded";
    default: return "end_turn";
  }
}

class MessageWriter final : public ReplyWriter {
 public:
  explicit MessageWriter(Job& job) : job_(job) {}

  void write(const Choice& /*choice*/, const ReplyEvent& event, Tokens /*tokens*/) override {
    start_message();
    if (event.kind == Kind::ToolCall) return start_block({Kind::ToolArguments, new_id("toolu_"), event.text});
    if (blocks_.empty() || blocks_.back().kind != event.kind) start_block({event.kind});
    blocks_.back().text += event.text;
    if (event.kind == Kind::Reasoning) return send_delta("thinking_delta", "thinking", event.text);
    if (event.kind == Kind::Text) return send_delta("text_delta", "text", event.text);
    send_delta("input_json_delta", "partial_json", event.text);
  }

  void end_choice(const Choice& /*choice*/, Tokens /*tokens*/) override {
    start_message();
    stop_block();
    send("message_delta", {{"delta", with_ending(Json::object())}, {"usage", usage()}});
    send("message_stop");
  }

  void keep_alive() override {
    start_message();
    send("ping");
  }

  void fail(const ApiError& error) override { job_.send("error", error.body(Dialect::Anthropic)); }

  // Arguments go in as the model wrote them, since parsing would round a number of twenty digits.
  std::string whole() const override {
    constexpr std::string_view kInput = R"("input":{})";  // which cannot be within a string, where quotes are escaped
    std::string text = to_text(with_ending(message(array_of(blocks_, block_json))));
    size_t at = 0;
    for (const Block& block : blocks_) {
      if (block.kind != Kind::ToolArguments) continue;
      at = text.find(kInput, at) + kInput.size() - 2;
      text.replace(at, 2, block.text);
      at += block.text.size();
    }
    return text;
  }

 private:
  using Kind = ReplyEvent::Kind;

  struct Block {
    Kind kind;  // of the events that fill it
    std::string id;
    std::string name;
    std::string text;
  };

  static Json block_json(const Block& block) {
    if (block.kind == Kind::Text) return {{"type", "text"}, {"text", block.text}};
    if (block.kind == Kind::Reasoning) {
      return {{"type", "thinking"}, {"thinking", block.text}, {"signature", block.text.empty() ? "" : kSignature}};
    }
    return {{"type", "tool_use"}, {"id", block.id}, {"name", block.name}, {"input", Json::object()}};
  }

  Json message(const Json& content) const {
    return {{"id", id_},          {"type", "message"}, {"role", "assistant"}, {"model", job_.call().service.name},
            {"content", content}, {"usage", usage()}};
  }

  Json with_ending(Json members) const {
    const Choice& choice = job_.choices().front();
    members["stop_reason"] = stop_reason(*choice.ending);
    members["stop_sequence"] = choice.ending == Ending::StopString ? Json(*choice.reply().stop_string) : Json();
    return members;
  }

  Json usage() const {
    const TokenCounts tokens = job_.counts();
    return {{"input_tokens", tokens.prompt - tokens.cached},
            {"cache_creation_input_tokens", 0},
            {"cache_read_input_tokens", tokens.cached},
            {"output_tokens", tokens.generated}};
  }

  // As late as can be, since it tells how much of the prompt was cached.
  void start_message() {
    if (std::exchange(started_, true)) return;
    send("message_start",
         {{"message", merged(message(Json::array()), {{"stop_reason", nullptr}, {"stop_sequence", nullptr}})}});
  }

  void start_block(Block block) {
    stop_block();
    send("content_block_start", {{"index", blocks_.size()}, {"content_block", block_json(block)}});
    blocks_.push_back(std::move(block));
  }

  void stop_block() {
    if (blocks_.empty()) return;
    if (blocks_.back().kind == Kind::Reasoning) send_delta("signature_delta", "signature", kSignature);
    send("content_block_stop", {{"index", blocks_.size() - 1}});
  }

  void send_delta(const char* type, const char* key, std::string_view text) {
    send("content_block_delta", {{"index", blocks_.size() - 1}, {"delta", Json{{"type", type}, {key, text}}}});
  }

  void send(const char* type, const Json& members = Json::object()) {
    job_.send(type, merged({{"type", type}}, members));
  }

  // Never checked. Some clients drop unsigned thinking from the history, and the cache would then miss.
  static constexpr const char* kSignature = "c2x1aWNl";

  Job& job_;
  const std::string id_ = new_id("msg_");
  bool started_ = false;
  std::vector<Block> blocks_;
};

}  // namespace

void messages(const Call& call) {
  Job job(call);
  job.add(read_conversation(call.body));
  MessageWriter writer(job);
  job.run(writer);
}

void count_message_tokens(const Call& call) {
  const ChatPrompt prompt = call.service.codec.encode(read_conversation(call.body));
  call.exchange.respond(Json{{"input_tokens", prompt.tokens.size()}});
}

}  // namespace sluice::server
