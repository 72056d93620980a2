#pragma once

#include <cstddef>

namespace sluice {

// Follows Markdown, to tell whether the next byte would be quoted: in a code fence, a code span or a block quote.
class Quotation {
 public:
  void read(char c);
  // A block quote is not, right after a full stop: GLM and Gemma 4 put a call there, with no line break before it.
  bool is_open() const;
  // Only white space is on this line so far, and the text before it does not end in a tag.
  bool at_fresh_line() const { return line_is_blank_ && last_ != '>'; }

 private:
  void end_run(char next);

  // Of backticks or tildes.
  struct Run {
    char mark = 0;
    size_t size = 0;
  };
  Run run_;  // being read
  bool run_begins_line_ = false;
  Run fence_;
  Run span_;  // open on this line
  bool span_may_be_fence_ = false;
  bool in_block_quote_ = false;
  bool line_is_blank_ = true;
  bool ends_sentence_ = false;
  char last_ = 0;  // that is no white space
};

}  // namespace sluice
