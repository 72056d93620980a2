#include "cli/dialogue.h"

#include <atomic>
#include <utility>

#include "base/log.h"
#include "base/os/signals.h"
#include "cli/console.h"
#include "setup/loading.h"

namespace sluice::cli {
namespace {

using namespace std::chrono_literals;

// Writes the answer to standard output and reasoning to standard error, each in whole lines.
class ReplyPrinter {
 public:
  void show(const std::vector<ReplyEvent>& events) {
    for (const ReplyEvent& event : events) {
      const bool reasoning = event.kind == ReplyEvent::Kind::Reasoning;
      if (reasoning != reasoning_) end_line();
      reasoning_ = reasoning;
      write(event.text);
    }
  }

  void end_line() {
    if (line_open_) write("\n");
  }

 private:
  void write(std::string_view text) {
    (reasoning_ ? write_aside : write_result)(as_shown_on(reasoning_ ? stderr : stdout, text));
    line_open_ = !text.ends_with('\n');
  }

  bool reasoning_ = false;
  bool line_open_ = false;
};

std::string closing_line(const Usage& usage, uint64_t seed) {
  const auto speed = [](int tokens, double seconds) {
    return tokens > 0 && seconds > 0 ? fmt::format(" at {:.1f} tokens/s", tokens / seconds) : "";
  };
  const std::string cached = usage.cached_tokens > 0 ? fmt::format(" ({} cached)", usage.cached_tokens) : "";
  const std::string drafts = usage.drafted_tokens > 0
                                 ? fmt::format("; drafted {}, accepted {}", usage.drafted_tokens, usage.accepted_tokens)
                                 : "";
  return fmt::format("prompt {}{}{}; generated {}{}{}; seed {}\n", usage.prompt_tokens, cached,
                     speed(usage.prompt_tokens - usage.cached_tokens, usage.prompt_seconds()), usage.generated_tokens,
                     speed(usage.generated_tokens - 1, usage.generation_seconds()), drafts, static_cast<int64_t>(seed));
}

}  // namespace

Reply stream_reply(Engine& engine, Turn turn) {
  const uint64_t seed = turn.request.sampler.seed;
  const int max_tokens = turn.request.max_tokens;
  std::atomic<bool>& interrupted = os::catch_interrupts();
  interrupted = false;
  Generation generation = engine.submit(std::move(turn.request));
  ReplyPrinter printer;
  Update update;
  while (!update.finish && !interrupted && !turn.reader->stopped()) {
    update = generation.take(50ms);
    for (const GeneratedToken& generated : update.tokens) {
      const bool ends = update.finish == FinishReason::Stop && &generated == &update.tokens.back();
      if (!ends) printer.show(turn.reader->read(generated.token));
    }
  }
  generation.cancel();
  printer.show(turn.reader->finish());
  printer.end_line();
  require(update.finish != FinishReason::Failed, "{}", update.error);

  const Usage& usage = update.usage;
  if (update.finish == FinishReason::Length && usage.generated_tokens < max_tokens && !turn.reader->stopped()) {
    log::warn("the reply was cut short: the context of {} tokens is full; raise -c", engine.limits().positions);
  }
  write_aside(closing_line(usage, seed));
  return turn.reader->reply();
}

Dialogue::Dialogue(const RunArguments& arguments, const Model& model)
    : arguments_(arguments), model_(model), defaults_(new_request(model, arguments.sampling)) {
  require(arguments.max_tokens >= -2, "-n must be 0 or more, or -1 for no limit");
  if (arguments.max_tokens >= 0) defaults_.max_tokens = arguments.max_tokens;
  if (!arguments.raw) codec_ = open_codec(model, arguments.chat);
  clear();
}

void Dialogue::clear() {
  messages_.clear();
  if (arguments_.system) messages_.push_back({.role = MessageRole::System, .content = *arguments_.system});
}

Turn Dialogue::turn_after(std::vector<ChatMessage> earlier, const ChatMessage& message) const {
  Conversation conversation{.messages = std::move(earlier)};
  conversation.messages.push_back(message);
  if (arguments_.json_schema)
    conversation.response_format = {ResponseFormat::Kind::JsonSchema, *arguments_.json_schema};
  Turn turn{.request = defaults_};
  if (codec_) {
    const ChatPrompt prompt = images_.fill(turn.request, *codec_, conversation);
    for (const std::string& notice : prompt.notices) log::warn("{}", notice);
    turn.request.guide = codec_->make_guide(prompt);
    turn.reader = codec_->make_reader(prompt, arguments_.stop_strings);
  } else {
    require(message.images.empty(), "an image needs the chat template, which --raw turns off");
    std::string text;
    for (const ChatMessage& each : conversation.messages) text += each.content;
    turn.request.prompt = model_.tokenizer().encode(text);
    turn.reader = make_raw_reader(model_.tokenizer(), arguments_.stop_strings);
  }
  Request trial = turn.request;
  prepare(trial, model_.plan().vocabulary(), model_.memory().model.limits.positions);
  return turn;
}

Turn Dialogue::last_turn_again() const {
  require(messages_.size() >= 2, "there is no reply to replace yet");
  return turn_after({messages_.begin(), messages_.end() - 2}, messages_[messages_.size() - 2]);
}

void Dialogue::record(const ChatMessage& message, const Reply& reply) {
  messages_.push_back(message);
  messages_.emplace_back();
  replace_last_reply(reply);
}

void Dialogue::replace_last_reply(const Reply& reply) {
  messages_.back() = {.role = MessageRole::Assistant, .content = reply.content, .reasoning = reply.reasoning};
  ++defaults_.sampler.seed;  // or the same question would get the same answer
}

}  // namespace sluice::cli
