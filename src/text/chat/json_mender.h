#pragma once

#include <string>
#include <string_view>

#include "text/chat/characters.h"

namespace sluice {

// Whoever parses the arguments again has a limit too.
constexpr int kMaxArgumentNesting = 48;

// Copies one JSON value as a model writes it. Valid JSON passes unchanged, and anything else comes out valid: raw line
// breaks, bad escapes, stray quotes, Python's quotes and constants, and missing or spare punctuation are mended.
class JsonMender {
 public:
  // False if `c` is not part of the value, which is then done.
  bool push(char c, std::string& out);
  // Closes whatever is open.
  void finish(std::string& out);
  bool done() const { return expected_ == Expected::Nothing; }
  bool expects_key() const { return expected_ == Expected::Key && quote_ == 0 && word_.empty(); }

 private:
  enum class Expected { Value, Key, Colon, Comma, Nothing };

  void push_in_string(char c, std::string& out);
  void push_in_escape(char c, std::string& out);
  void settle_quote(char next, std::string& out);
  void begin_item(char c, std::string& out);
  void end_item();
  void end_string(std::string& out);
  void end_word(std::string& out);
  void close(std::string& out);
  void expect_next_member();

  Expected expected_ = Expected::Value;
  std::string open_;       // brackets, outermost first
  std::string gap_;        // white space and a comma, until what follows shows whether they belong
  std::string word_;       // a number, a constant, or text without quotes
  std::string escape_;     // an unfinished one
  char quote_ = 0;         // of the open string
  bool at_quote_ = false;  // the string's quote was seen, and may or may not end it
};

std::string mend_json(std::string_view text);

}  // namespace sluice
