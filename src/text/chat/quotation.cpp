#include "text/chat/quotation.h"

#include <utility>

#include "text/chat/characters.h"

namespace sluice {

void Quotation::read(char c) {
  if (c != run_.mark) end_run(c);
  ends_sentence_ = is_one_of(c, ".!?");
  if (c == '`' || c == '~') {
    if (run_.size == 0) run_begins_line_ = line_is_blank_;
    run_ = {c, run_.size + 1};
  } else if (c == '\n') {
    if (span_.size > 0 && span_may_be_fence_) fence_ = span_;
    span_ = {};
    in_block_quote_ = false;
    line_is_blank_ = true;
  } else if (c == '>' && line_is_blank_) {
    in_block_quote_ = true;
  } else if (c == ' ' && !run_begins_line_) {
    span_may_be_fence_ = false;  // models open a fence in the middle of a line too, but then only a word follows
  }
  if (is_json_space(c)) return;
  line_is_blank_ = false;
  last_ = c;
}

// A fence begins as a span, and becomes a fence if its line does not close it.
void Quotation::end_run(char next) {
  constexpr size_t kFenceSize = 3;
  const Run run = std::exchange(run_, {});
  if (run.size == 0) return;
  if (fence_.size > 0) {
    const bool stands_alone = run_begins_line_ ? !is_word_byte(next) : next == '\n';
    if (run.mark == fence_.mark && run.size >= fence_.size && stands_alone) fence_ = {};
  } else if (span_.size > 0) {
    if (run.mark == span_.mark && run.size == span_.size) span_ = {};
  } else if (run.mark == '`' || (run.size >= kFenceSize && run_begins_line_)) {
    span_ = run;
    span_may_be_fence_ = run.size >= kFenceSize;
  }
}

bool Quotation::is_open() const {
  Quotation next = *this;
  next.end_run('<');
  return next.fence_.size > 0 || next.span_.size > 0 || (in_block_quote_ && !ends_sentence_);
}

}  // namespace sluice
