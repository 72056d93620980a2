#pragma once

#include <cstddef>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "text/grammar/form.h"
#include "text/grammar/notation.h"

namespace sluice::grammar {

// MemberForms, compiled.
struct MemberTags {
  Rule before_name;
  Rule separator;
  Rule any_text;
  Rule before_text;
  Rule after_text;
  Rule before_value;
  Rule after_value;
  Language texts;  // those that hold none of `text_ends`
  bool raw_strings;
};

// What schemas are compiled into. A form's schemas share one, and with it one limit on their size.
struct SchemaTarget {
  Notation& notation(Notation::Kind kind, const std::string& raw_quote = {}) {
    return notations.try_emplace({kind, raw_quote}, rules, kind, raw_quote).first->second;
  }

  Rules rules;
  std::map<std::pair<Notation::Kind, std::string>, Notation> notations;
  std::vector<std::string> relaxed;
  size_t work = 0;
  Rule settled = 0;  // the rules before it
};

// Each gives a rule that is possible, or fails as the form's Rigor says.
Rule compile_schema(SchemaTarget& target, const Form& form, Notation& notation);
Rule compile_tagged_members(SchemaTarget& target, const Form& form, const MemberTags& tags);

}  // namespace sluice::grammar
