#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "text/grammar/rules.h"

namespace sluice::grammar {

// The names that can be written with no quotes around them.
const Language& bare_names();

// A part of Members that may come once for each of the names.
Members::Part named_part(Rule rule, const Strings& names);

// Makes the rules by which values are written. White space is limited, so that a model cannot run on in it.
class Notation {
 public:
  enum class Kind : uint8_t {
    Json,
    Python,  // JSON, or as Python prints it
    Raw,     // names are bare, and a string stands between two `raw_quote` and has no escapes
  };

  Notation(Rules& rules, Kind kind, std::string raw_quote);

  Rule space() const { return space_; }
  Rule any_value() const { return any_value_; }

  Rule null();
  Rule boolean(bool value);
  Rule string(const Strings& strings);
  // A string that differs from the earlier ones of its Members, of which it is the part `index`; then `rest`.
  Members::Part distinct_string(const Strings& strings, size_t index, Rule rest);

  Rule member(const std::string& name, Rule value);
  Members::Part other_member(const Strings& names, size_t index, Rule value);
  Rule object(Members members) { return bracketed("{", std::move(members), "}"); }
  // `size` items: first those of `prefix`, then of the rule `other`.
  Rule array(const std::vector<Rule>& prefix, Rule other, Count size);
  Rule distinct_items(Members items) { return bracketed("[", std::move(items), "]"); }

 private:
  struct Quote {
    std::string text;
    Rule rule;
    Quoting quoting;
  };

  Strings quotable(const Strings& strings) const { return {strings.texts & quotable_, strings.length}; }
  Rule bracketed(const char* open, Members members, const char* close);

  Rules& rules_;
  Kind kind_;
  std::vector<Quote> quotes_;
  Language quotable_;
  Rule space_;
  Rule colon_;
  Rule comma_;
  Rule any_value_;
};

}  // namespace sluice::grammar
