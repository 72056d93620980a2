#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "text/grammar/language.h"

namespace sluice::grammar {

// A parsed regular expression.
struct Expression {
  enum class Kind : uint8_t { Sequence, Choice, Repeat, Character, Start, End };

  Kind kind = Kind::Sequence;
  std::vector<Expression> parts;
  Characters characters;
  Count times;
};

// The texts in which the expression finds a match. Adds the steps that it takes to `work`, and may throw TooComplex.
Language texts_matching(const Expression& expression, size_t& work);

// The texts in which none of the parts occurs. A part that is not UTF-8 occurs in none.
Language texts_without(const std::vector<std::string>& parts);

Language texts_of_length(Count length, size_t& work);

}  // namespace sluice::grammar
