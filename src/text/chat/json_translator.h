#pragma once

#include <string>
#include <string_view>

#include "text/chat/reply_format.h"

namespace sluice {

// Turns one object or array into JSON, a byte at a time. JSON passes unchanged, and Python's quotes and constants are
// translated. It checks nothing: the grammar has done that.
class JsonTranslator {
 public:
  // `raw_quote` stands around RawJson's strings, and must outlive the translator.
  explicit JsonTranslator(Notation notation, std::string_view raw_quote = {})
      : notation_(notation), raw_quote_(raw_quote) {}

  void push(char c, std::string& out);
  bool done() const { return done_; }
  bool in_string() const { return place_ == Place::String; }
  // Whoever parses the arguments again has a limit too.
  bool too_deep() const { return open_.size() > kMaxNesting; }

 private:
  enum class Place { Outside, BareKey, String, RawString };
  static constexpr size_t kMaxNesting = 48;

  void read(char c, std::string& out);
  void read_outside(char c, std::string& out);
  void read_string(char c, std::string& out);

  Notation notation_;
  std::string_view raw_quote_;
  Place place_ = Place::Outside;
  std::string open_;  // brackets, outermost first
  std::string held_;  // the start of a raw quote
  std::string word_;
  char quote_ = 0;  // of the open string
  bool escaped_ = false;
  bool expects_key_ = false;
  bool done_ = false;
};

// JSON's spelling of Python's True, False and None. Any other word is returned as it is.
std::string_view json_constant(std::string_view word);

}  // namespace sluice
