#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "text/chat/call_reader.h"
#include "text/chat/quotation.h"
#include "text/chat/reply.h"
#include "text/chat/reply_rules.h"

namespace sluice {

// Splits a reply into reasoning, text and tool calls. The reader and the guide each run one, so they agree on where a
// call opens. Events may end within a character. The tokenizer and the rules must outlive the parser and its copies.
class ReplyParser {
 public:
  ReplyParser(const Tokenizer& tokenizer, const ReplyRules& rules);

  std::vector<ReplyEvent> push(Token token);
  std::vector<ReplyEvent> finish();

  ReplyPhase phase() const { return phase_; }
  bool has_called() const { return calls_ > 0; }
  bool call_is_unfinished() const { return broken_ || (call() != nullptr && call_->in_arguments()); }
  bool is_broken() const { return broken_; }  // a call has failed in its arguments, and the rest is ignored

  // The block of calls being read. One in reasoning is not among them, since the model may only be musing.
  const CallReader* call() const { return call_ && phase_ != ReplyPhase::Reasoning ? &*call_ : nullptr; }

  // A tag has opened that block, and only white space has followed, so the tag may yet turn out to be prose.
  bool call_is_in_doubt() const;
  bool word_would_name_tool() const { return opener_->word_follows && call_text_.size() == opener_size_; }

  // What the token adds to the text that markup is matched with.
  std::string text_of(Token token) const;
  // The text that may be the start of markup.
  std::string_view pending() const { return call_ && !call_->announced() ? call_text_ : held_; }
  bool could_open(const Opener& opener) const;

 private:
  enum class Marker { ReasoningOpen, TextOpen, Close, Filler };

  // These return false if they need more text.
  bool read_next(bool last);
  bool read_markup(bool last);

  void drain(bool last);
  bool open_call(bool& may_grow);
  void read_call(char c);
  void end_call(CallReader::Status status);
  void pass(Marker marker, size_t size);
  void read_text();
  void add_text(std::string_view text);
  void add_calls(const std::vector<ReplyEvent>& events);
  void dismiss_mused_calls();
  void leave_reasoning();

  const Tokenizer* tokenizer_;
  const ReplyRules* rules_;
  const ReplyFormat* format_;
  ReplyPhase phase_;
  std::vector<ReplyEvent> events_;
  std::string held_;   // not yet known to be text or markup
  std::string space_;  // dropped if markup follows
  Quotation quotation_;
  bool skips_space_;
  bool skips_line_breaks_;  // those after a tag belong to it
  bool has_reasoned_ = false;
  bool has_spoken_ = false;
  bool begins_paragraph_ = false;  // the message is not the first of its kind

  std::optional<CallReader> call_;
  const Opener* opener_ = nullptr;
  size_t opener_size_ = 0;
  std::string call_text_;    // kept for as long as it could turn out to be no call
  bool is_no_call_ = false;  // the opener at the start of held_ has been tried
  int calls_ = 0;
  bool broken_ = false;

  // Models forget to close their reasoning before they call a tool, but they also muse about calls. Calls in reasoning
  // count only if the reply ends with them.
  std::string mused_text_;
  std::vector<ReplyEvent> mused_calls_;
};

}  // namespace sluice
