#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "text/chat/json_translator.h"
#include "text/chat/reply_rules.h"
#include "text/grammar/grammar.h"

namespace sluice {

// Whether the matcher is within a string that may go on with any text. No markup, key or number has this character.
inline bool takes_free_text(grammar::Matcher matcher) { return matcher.accept("§"); }

// Turns the tagged arguments of one call into JSON, a byte at a time. The grammar has checked them.
class TaggedArguments {
 public:
  // Writes the object's opening brace.
  TaggedArguments(const ReplyRules& rules, std::string_view tool, std::string& out);

  // `matcher` has just taken `c`.
  void push(char c, const grammar::Matcher& matcher, std::string& out);
  bool done() const { return place_ == Place::Done; }
  bool too_deep() const { return strings_.too_deep(); }

  // The bytes of a value that may be the start of its end.
  std::string_view possible_end() const { return place_ == Place::Value ? std::string_view(held_) : ""; }

 private:
  enum class Place { Gap, Key, ValueStart, Value, Done };

  // A value that could be a string or something else, such as 1234. The whole object decides.
  struct Doubt {
    size_t position;  // in json_
    std::string as_json;
    std::string as_string;
  };

  // Each returns whether it got any further.
  bool read_gap();
  bool read_key();
  bool read_value(const grammar::Matcher& matcher);

  void begin_value(bool marked_as_text);
  void add_to_value(char c);
  void end_value();
  bool allows(std::string_view type) const;
  bool must_be_string() const;
  void settle_doubts();

  const ReplyRules* rules_;
  const MemberTags* tags_;
  const ParameterTypes* parameters_;
  Place place_ = Place::Gap;
  std::string held_;
  std::string json_ = "{";
  size_t sent_ = 0;
  std::vector<Doubt> doubts_;
  std::string key_;

  // Of the value being read.
  std::vector<std::string> types_;
  std::string text_;                        // until it is known to be a string
  JsonTranslator strings_{Notation::Json};  // only tells where JSON's strings are, and its depth
  bool streaming_ = false;
  bool on_own_line_ = false;
};

}  // namespace sluice
