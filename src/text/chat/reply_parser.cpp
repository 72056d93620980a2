#include "text/chat/reply_parser.h"

#include <algorithm>
#include <utility>

#include "text/chat/characters.h"
#include "text/tokenizer/tokenizer.h"

namespace sluice {
namespace {

using Kind = ReplyEvent::Kind;
using Status = CallReader::Status;

// So much of what was no call is read again for markup. All of it would take quadratic time.
constexpr size_t kRereadBytes = 256;

// No UTF-8, as kTagMark is not, so both come out as U+FFFD.
constexpr char kStrayByte = '\xfe';

}  // namespace

// Where the prompt has closed the reasoning, a model may still open it again.
ReplyParser::ReplyParser(const Tokenizer& tokenizer, const ReplyRules& rules)
    : tokenizer_(&tokenizer),
      rules_(&rules),
      format_(rules.format.get()),
      phase_(rules.first_phase == ReplyPhase::Content && !rules.continues ? ReplyPhase::Opening : rules.first_phase),
      skips_space_(rules.leads_with_space),
      skips_line_breaks_(rules.first_phase != ReplyPhase::Opening && !rules.continues) {
  for (const char c : rules.begun) quotation_.read(c);
}

std::string ReplyParser::text_of(Token token) const {
  std::string bytes(tokenizer_->bytes(token));
  const auto tag = std::ranges::find(format_->tags, std::optional(token), &Piece::token);
  if (tag == format_->tags.end()) {
    std::ranges::replace(bytes, grammar::kTagMark, kStrayByte);
    return tokenizer_->is_control(token) ? "" : bytes;
  }
  // Where a call has no place for the tag, as in a string, a token that has a text stands for that text.
  const bool closes = phase_ == ReplyPhase::Reasoning && format_->reasoning_closes.front().front().token == token;
  const bool is_text = call_ && call_->announced() && !closes && !tokenizer_->is_control(token);
  return is_text && !call_->takes(tag->text) ? bytes : tag->text;
}

std::vector<ReplyEvent> ReplyParser::push(Token token) {
  held_ += text_of(token);
  drain(false);
  return std::exchange(events_, {});
}

std::vector<ReplyEvent> ReplyParser::finish() {
  for (drain(true); call_; drain(true)) {
    const bool whole = call() != nullptr ? call_->announced() && !call_->in_arguments() : call_->is_whole();
    const bool is_cut_in_head = call() != nullptr && !call_->announced() && !call_is_in_doubt();
    if (whole || is_cut_in_head) {
      call_.reset();
    } else {
      end_call(Status::Failed);
    }
  }
  add_calls(mused_calls_);
  const bool after_call = phase_ == ReplyPhase::Opening && has_called();
  if (phase_ == ReplyPhase::Reasoning) {
    leave_reasoning();
  } else if (!after_call && mused_calls_.empty()) {
    add_text("");
  }
  return std::exchange(events_, {});
}

void ReplyParser::drain(bool last) {
  while (!held_.empty() && !broken_ && read_next(last)) {
  }
  if (broken_) held_.clear();
}

bool ReplyParser::read_next(bool last) {
  const char c = held_.front();
  const bool skipped = (std::exchange(skips_space_, false) && c == ' ') || (skips_line_breaks_ && c == '\n');
  if (!skipped) skips_line_breaks_ = false;
  if (!skipped && !call_ && !is_json_space(c)) return read_markup(last);
  held_.erase(0, 1);
  if (skipped) return true;
  if (call_) {
    read_call(c);
    return true;
  }
  quotation_.read(c);
  space_ += c;
  if (phase_ == ReplyPhase::Content && !rules_->call_grammar) add_text("");
  return true;
}

bool ReplyParser::read_markup(bool last) {
  bool opener_may_grow = false;
  if (open_call(opener_may_grow)) return true;

  MarkupMatch best{.may_grow = opener_may_grow};
  Marker marker = Marker::Filler;
  bool is_cut_markup = false;
  const bool opening = phase_ == ReplyPhase::Opening;
  const auto consider = [&](const Markup& markup, Marker kind) {
    const MarkupMatch match = match_markup(markup, held_);
    if (match.size > best.size) marker = kind;
    best.add(match);
    is_cut_markup |= match.may_grow && markup.front().is_tag() && held_.starts_with(markup.front().text);
  };
  const auto consider_headers = [&](const std::vector<Markup>& headers, Marker kind) {
    // A header with a tag also ends a message that the model has left open, unless a grammar sees to that.
    const bool interrupts = format_->has_headers() && !rules_->reply_grammar && !quotation_.is_open();
    for (const Markup& header : headers) {
      if (opening || (interrupts && header.front().is_tag() && header.size() > 1)) consider(header, kind);
    }
  };
  if (format_->has_headers() || !(has_reasoned_ || has_spoken_ || has_called())) {
    consider_headers(format_->reasoning_opens, Marker::ReasoningOpen);
  }
  consider_headers(format_->text_opens, Marker::TextOpen);
  if (opening) {
    for (const Markup& filler : format_->fillers) consider(filler, Marker::Filler);
  } else if (phase_ == ReplyPhase::Reasoning) {
    const size_t count = rules_->reply_grammar ? 1 : format_->reasoning_closes.size();
    for (const Markup& close : std::span(format_->reasoning_closes).first(count)) consider(close, Marker::Close);
  } else {
    for (const Markup& close : format_->text_closes) {
      if (close.front().token || !(rules_->reply_grammar || quotation_.is_open())) consider(close, Marker::Close);
    }
  }

  if (best.may_grow && !last) return false;
  if (best.size) {
    pass(marker, *best.size);
  } else if (is_cut_markup && !is_no_call_) {
    held_.clear();
  } else {
    read_text();
  }
  is_no_call_ = false;
  return true;
}

void ReplyParser::pass(Marker marker, size_t size) {
  const bool ends_in_word = is_word_byte(held_[size - 1]);
  held_.erase(0, size);
  if (phase_ == ReplyPhase::Reasoning) leave_reasoning();
  if (phase_ == ReplyPhase::Content && !space_.empty()) add_text("");
  space_.clear();
  quotation_ = {};
  const bool opens = marker == Marker::ReasoningOpen || marker == Marker::TextOpen;
  skips_space_ = opens && ends_in_word;
  skips_line_breaks_ = !format_->has_headers() || skips_space_;
  begins_paragraph_ = opens && (marker == Marker::TextOpen ? has_spoken_ : has_reasoned_);
  phase_ = !opens ? ReplyPhase::Opening : marker == Marker::TextOpen ? ReplyPhase::Content : ReplyPhase::Reasoning;
}

// The line breaks before a closing tag belong to it.
void ReplyParser::leave_reasoning() {
  if (!format_->has_headers()) space_.erase(space_.find_last_not_of('\n') + 1);
  if (!space_.empty() && mused_calls_.empty()) add_text("");
  has_reasoned_ = has_reasoned_ || !format_->has_headers();
}

// Takes one byte, or one tag.
void ReplyParser::read_text() {
  const auto is_here = [&](const Piece& tag) { return held_.starts_with(tag.text); };
  const auto tag = std::ranges::find_if(format_->tags, is_here);
  const bool is_tag = tag != format_->tags.end();
  const std::string text = without_marks(is_tag ? tag->text : held_.substr(0, 1));
  held_.erase(0, is_tag ? tag->text.size() : 1);
  // A control token out of place prints nothing, unless the model is showing it.
  if (is_tag && tokenizer_->is_control(*tag->token) && !quotation_.is_open() && !is_no_call_) return;
  if (phase_ == ReplyPhase::Opening) phase_ = ReplyPhase::Content;
  for (const char c : text) quotation_.read(c);
  add_text(text);
}

// Adds the white space that was held back, and then the text.
void ReplyParser::add_text(std::string_view text) {
  dismiss_mused_calls();
  if (space_.empty() && text.empty()) return;
  const bool reasoning = phase_ == ReplyPhase::Reasoning;
  const Kind kind = reasoning ? Kind::Reasoning : Kind::Text;
  if (std::exchange(begins_paragraph_, false)) add_event(events_, kind, "\n\n");
  add_event(events_, kind, std::exchange(space_, {}));
  add_event(events_, kind, text);
  (reasoning ? has_reasoned_ : has_spoken_) = true;
}

bool ReplyParser::could_open(const Opener& opener) const {
  if (phase_ == ReplyPhase::Opening) return true;
  // In an answer that is held to a format, a call could only be within a string.
  if (quotation_.is_open() || (phase_ == ReplyPhase::Content && rules_->reply_grammar)) return false;
  const Piece& first = opener.markup.front();
  if (first.begins_tag() && !opener.names_tool) return true;
  const bool may_be_answer = first.kind == Piece::Kind::Name || first.is("{") || first.is("[");
  return quotation_.at_fresh_line() && !may_be_answer && !format_->has_headers();
}

bool ReplyParser::open_call(bool& may_grow) {
  if (rules_->tool_names.empty() || is_no_call_) return false;
  for (const Opener& opener : format_->calls->openers) {
    const Markup& markup = rules_->call_grammar ? opener.markup : opener.unmistakable;
    const MarkupMatch match = match_markup(markup, held_, rules_->tool_names);
    if ((!match.size && !match.may_grow) || !could_open(opener)) continue;
    may_grow = may_grow || match.may_grow;
    if (!match.size || !rules_->call_grammar) continue;
    if (phase_ != ReplyPhase::Reasoning || rules_->single_call) dismiss_mused_calls();
    call_.emplace(*rules_);
    opener_ = &opener;
    opener_size_ = *match.size;
    call_text_.clear();
    return true;
  }
  return false;
}

bool ReplyParser::call_is_in_doubt() const {
  if (call() == nullptr || call_->announced() || opener_->names_tool) return false;
  const bool is_header = format_->has_headers() && opener_->word_follows;  // such as "to=", which no prose goes on from
  return !is_header && trim_spaces(std::string_view(call_text_).substr(opener_size_)).empty();
}

void ReplyParser::read_call(char c) {
  const bool mused = phase_ == ReplyPhase::Reasoning;
  if (mused || !call_->announced()) call_text_ += c;
  std::vector<ReplyEvent> events;
  Status status = call_->push(c, mused ? mused_calls_ : events);
  add_calls(events);
  const Markup& close = format_->reasoning_closes.front();
  if (mused && close.back().text.ends_with(c) && call_text_.ends_with(marked_text(close))) status = Status::Failed;
  if (status != Status::Reading) end_call(status);
}

void ReplyParser::end_call(Status status) {
  const bool mused = phase_ == ReplyPhase::Reasoning;
  if (status == Status::Done) {
    held_.insert(0, call_->leftover());
    call_text_.resize(call_text_.size() - std::min(call_text_.size(), call_->leftover().size()));
    if (mused) mused_text_ += std::exchange(space_, {}) + without_marks(call_text_);
    if (!mused) phase_ = ReplyPhase::Opening;
    quotation_ = {};
  } else if (!mused && call_->announced()) {
    broken_ = true;
  } else {
    if (mused) dismiss_mused_calls();
    const size_t passed = call_text_.size() - std::min(call_text_.size(), kRereadBytes);
    if (passed > 0) add_text(without_marks(call_text_.substr(0, passed)));
    held_.insert(0, call_text_.substr(passed));
    is_no_call_ = true;
  }
  call_.reset();
}

void ReplyParser::add_calls(const std::vector<ReplyEvent>& events) {
  for (const ReplyEvent& event : events) {
    if (event.kind == Kind::ToolCall) ++calls_;
    add_event(events_, event.kind, event.text, calls_ - 1);
    space_.clear();
  }
}

void ReplyParser::dismiss_mused_calls() {
  add_event(events_, Kind::Reasoning, std::exchange(mused_text_, {}));
  mused_calls_.clear();
}

}  // namespace sluice
