#include "text/chat/inline_reasoning.h"

#include <string>
#include <utility>
#include <vector>

namespace sluice {
namespace {

class InlineReasoning final : public ReplyReader {
 public:
  InlineReasoning(std::unique_ptr<ReplyReader> inner, bool also_apart)
      : inner_(std::move(inner)), also_apart_(also_apart) {}

  std::vector<ReplyEvent> read(Token token) override { return rewrite(inner_->read(token)); }

  std::vector<ReplyEvent> finish() override {
    std::vector<ReplyEvent> events = rewrite(inner_->finish());
    set_open(false, events);
    reply_.unfinished_call = inner_->reply().unfinished_call;
    return events;
  }

  const Reply& reply() const override { return reply_; }
  int reasoning_tokens() const override { return inner_->reasoning_tokens(); }

 private:
  std::vector<ReplyEvent> rewrite(const std::vector<ReplyEvent>& given) {
    std::vector<ReplyEvent> events;
    for (const ReplyEvent& event : given) {
      const bool is_reasoning = event.kind == ReplyEvent::Kind::Reasoning;
      set_open(is_reasoning, events);
      if (is_reasoning && also_apart_) {
        reply_.reasoning += event.text;
        events.push_back(event);
      }
      if (is_reasoning || event.kind == ReplyEvent::Kind::Text) {
        add_text(event.text, events);
      } else {
        events.push_back(event);
      }
    }
    const Reply& inner = inner_->reply();
    if (reply_.tool_calls.size() != inner.tool_calls.size()) reply_.tool_calls = inner.tool_calls;
    reply_.stop_string = inner.stop_string;
    return events;
  }

  void set_open(bool open, std::vector<ReplyEvent>& events) {
    if (open != is_open_) add_text(open ? "<think>" : "</think>", events);
    is_open_ = open;
  }

  void add_text(const std::string& text, std::vector<ReplyEvent>& events) {
    reply_.content += text;
    events.push_back({ReplyEvent::Kind::Text, text});
  }

  const std::unique_ptr<ReplyReader> inner_;
  const bool also_apart_;
  Reply reply_;
  bool is_open_ = false;
};

}  // namespace

std::unique_ptr<ReplyReader> with_inline_reasoning(std::unique_ptr<ReplyReader> reader, bool also_apart) {
  return std::make_unique<InlineReasoning>(std::move(reader), also_apart);
}

}  // namespace sluice
