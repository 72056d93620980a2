#pragma once

#include <compare>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "text/grammar/language.h"

namespace sluice::grammar {

// How far a text or a number has been read.
struct Cursor {
  Language::State state = Language::kStart;
  uint32_t length = 0;       // in characters, counted only as far as a limit needs
  uint8_t owed = 0;          // bytes still to come of a character that was counted, since all its endings are alike
  bool owes_digits = false;  // those are hexadecimal digits, not UTF-8's continuation bytes
  bool knows_text = false;
  std::string pending;  // the bytes of an unfinished character, or all of a number
  std::u32string text;  // kept for a name that must differ from others

  auto operator<=>(const Cursor&) const = default;
};

// Sorted.
using Names = std::span<const std::u32string_view>;

bool any_starts_with(Names names, std::u32string_view start);

// By any writer of JSON. Letters, digits and most punctuation never are.
bool is_ever_escaped(char32_t character);

// Whether a backslash before it begins an escape. In Python's strings any other stands for itself, as in '\d+'.
inline bool is_escape_letter(char byte) {
  return std::string_view("\"'\\/bfnrtu").find(byte) != std::string_view::npos;
}

struct Quoting {
  char quote = 0;       // cannot stand unescaped; 0 for raw text, which has no escapes
  bool python = false;  // \' is an escape too, and line breaks and tabs need none
};

struct Strings {
  Language texts;
  Count length;
};

// Reads the inside of a string byte by byte, and refuses a byte as soon as no allowed text begins with it. Where only
// some characters may follow, one that is never escaped must stand as it is. Otherwise a model that is denied its own
// word takes the backslash, and then chooses a value by hexadecimal digits.
class TextScanner {
 public:
  // May throw TooComplex.
  TextScanner(Strings strings, Quoting quoting);

  bool empty() const { return !can_finish(Language::kStart, 0); }
  // How many texts there are, or `most` if there are more.
  uint32_t count_texts(uint32_t most) const;

  // A cursor that knows its text cannot end as one of `taken`.
  bool step(Cursor& cursor, uint8_t byte, Names taken) const;
  bool may_end(const Cursor& cursor, Names taken) const;
  // So many plain characters may follow, whichever they are.
  uint32_t plain_run(const Cursor& cursor) const;

 private:
  uint32_t longer(uint32_t length) const;
  bool is_roomy(Language::State state) const;
  bool can_finish(Language::State state, uint32_t length) const;
  bool can_continue(Language::State state, uint32_t length, Interval next, std::u32string& text, Names taken) const;
  bool can_spell(Cursor& cursor, Interval next, Names taken) const;
  bool can_differ(Language::State state, uint32_t length, std::u32string& text, Names taken) const;

  Language texts_;
  Count length_;
  Quoting quoting_;
  std::vector<bool> finishes_early_;  // can_finish below the least length: [length, state]
};

}  // namespace sluice::grammar
