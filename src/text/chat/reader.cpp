#include "text/chat/reader.h"

#include <utility>

#include "text/chat/reply_parser.h"
#include "text/stream/stop_matcher.h"
#include "text/stream/utf8_repairer.h"
#include "text/tokenizer/tokenizer.h"

namespace sluice {
namespace {

using Kind = ReplyEvent::Kind;

// Tokens -> parts -> valid UTF-8 -> stop strings. A reply that is held to a grammar is not cut by one.
class Reader : public ReplyReader {
 public:
  Reader(const Tokenizer& tokenizer, std::shared_ptr<const ReplyRules> rules, const std::vector<std::string>& stops)
      : rules_(std::move(rules)),
        parser_(tokenizer, *rules_),
        stops_(rules_->reply_grammar ? std::vector<std::string>() : stops) {}

  std::vector<ReplyEvent> read(Token token) override {
    if (stopped() || finished_) return {};
    const bool was_reasoning = parser_.phase() == ReplyPhase::Reasoning;
    repair(parser_.push(token));
    if (was_reasoning || parser_.phase() == ReplyPhase::Reasoning) ++reasoning_tokens_;
    if (!parser_.call_is_unfinished()) end_call();
    return std::exchange(events_, {});
  }

  std::vector<ReplyEvent> finish() override {
    if (std::exchange(finished_, true)) return {};
    repair(parser_.finish());
    deliver(last_.kind, utf8_.finish(), last_.call);
    if (!parser_.call_is_unfinished()) end_call();
    if (!stopped()) add_text(stops_.finish());
    return std::exchange(events_, {});
  }

  const Reply& reply() const override { return reply_; }
  int reasoning_tokens() const override { return reasoning_tokens_; }

 private:
  void repair(const std::vector<ReplyEvent>& events) {
    for (const ReplyEvent& event : events) {
      if (event.kind != last_.kind) deliver(last_.kind, utf8_.finish(), last_.call);
      last_ = {.kind = event.kind, .call = event.call};
      deliver(event.kind, utf8_.push(event.text), event.call);
    }
  }

  void deliver(Kind kind, const std::string& text, int call) {
    if (stopped() || text.empty()) return;
    if (kind == Kind::Text) {
      add_text(stops_.push(text));
      reply_.stop_string = stops_.matched();
      return;
    }
    if (kind == Kind::Reasoning) {
      reply_.reasoning += text;
    } else if (kind == Kind::ToolCall) {
      add_text(stops_.finish());
      end_call();
      reply_.unfinished_call = ToolCall{.name = text};
    } else {
      reply_.unfinished_call->arguments += text;
    }
    add_event(events_, kind, text, call);
  }

  void end_call() {
    if (reply_.unfinished_call) reply_.tool_calls.push_back(*std::exchange(reply_.unfinished_call, {}));
  }

  void add_text(std::string_view text) {
    reply_.content += text;
    add_event(events_, Kind::Text, text);
  }

  std::shared_ptr<const ReplyRules> rules_;
  Utf8Repairer utf8_;
  ReplyParser parser_;
  ReplyEvent last_;  // whose unfinished character the repairer may hold
  StopMatcher stops_;
  std::vector<ReplyEvent> events_;
  Reply reply_;
  int reasoning_tokens_ = 0;
  bool finished_ = false;
};

}  // namespace

std::unique_ptr<ReplyReader> make_reply_reader(const Tokenizer& tokenizer, std::shared_ptr<const ReplyRules> rules,
                                               const std::vector<std::string>& stop_strings) {
  return std::make_unique<Reader>(tokenizer, std::move(rules), stop_strings);
}

std::unique_ptr<ReplyReader> make_raw_reader(const Tokenizer& tokenizer, const std::vector<std::string>& stop_strings) {
  return make_reply_reader(tokenizer, std::make_shared<ReplyRules>(raw_reply_rules()), stop_strings);
}

}  // namespace sluice
