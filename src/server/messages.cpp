// Anthropic's POST /v1/messages and /v1/messages/count_tokens.

#include <utility>

#include "server/chat_fields.h"
#include "server/foreign_fields.h"
#include "server/job.h"
#include "server/message_input.h"
#include "text/chat/codec.h"

namespace sluice::server {
namespace {

constexpr std::string_view kNoLogprobs = "this API has no log-probabilities; chat completions have";

const char* stop_reason(Ending ending) {
  switch (ending) {
    case Ending::StopString: return "stop_sequence";
    case Ending::ToolCalls: return "tool_use";
    case Ending::BrokenCall:
    case Ending::MaxTokens: return "max_tokens";
    case Ending::FullContext: return "model_context_window_exceeded";
    default: return "end_turn";
  }
}

class MessageWriter final : public ReplyWriter {
 public:
  explicit MessageWriter(Job& job) : job_(job), shows_reasoning_(shows_reasoning(job.call().body)) {}

  void write(const Choice& /*choice*/, const ReplyEvent& event, Tokens /*tokens*/) override {
    start_message();
    if (event.kind == Kind::Reasoning && !shows_reasoning_) return;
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
    std::span<const Block> blocks = blocks_;
    if (job_.choices().front().reply().unfinished_call && blocks.back().kind == Kind::ToolArguments)
      blocks = blocks.first(blocks.size() - 1);
    std::string text = to_text(with_ending(message(array_of(blocks, block_json))));
    size_t at = 0;
    for (const Block& block : blocks) {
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
    return job_.with_warnings({{"id", id_},
                               {"type", "message"},
                               {"role", "assistant"},
                               {"model", job_.call().service.name},
                               {"content", content},
                               {"usage", usage()}});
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
  const bool shows_reasoning_;
  const std::string id_ = new_id("msg_");
  bool started_ = false;
  std::vector<Block> blocks_;
};

}  // namespace

void messages(const Call& call) {
  for (const char* name : {"n_probs", "top_logprobs"}) refuse_unless_neutral(call.body[name], "0", kNoLogprobs);
  refuse_unless_neutral(call.body["logprobs"], "false", kNoLogprobs);
  Job job(call);
  job.require_one_choice();
  for (const char* name : {"return_progress", "timings_per_token"}) {
    if (call.body[name].boolean() == true)
      job.warnings().add(fmt::format("`{}` has no effect: only OpenAI's and llama.cpp's routes report it", name));
  }
  Toolbox toolbox(job.warnings());
  job.add(read_message_request(call.body, toolbox, call.service.images.can_see()));
  MessageWriter writer(job);
  job.run(writer);
}

void count_message_tokens(const Call& call) {
  Warnings unused;
  Toolbox toolbox(unused);
  const ChatPrompt prompt = measure(call, read_message_request(call.body, toolbox, call.service.images.can_see()));
  call.exchange.respond(Json{{"input_tokens", prompt.tokens.size()}});
}

}  // namespace sluice::server
