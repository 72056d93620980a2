#pragma once

// Markup is what a model writes around its reasoning, its text and its calls, as a pattern of pieces.
//
// A tag that the vocabulary has as a token is read by that token. In patterns and in the text that they match it is
// spelled after grammar::kTagMark, so the same letters in ordinary tokens stay text.

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/token.h"

namespace sluice {

class Tokenizer;

struct Piece {
  enum class Kind {
    Text,        // a word, or one other character
    Tag,         // such as <tool_call> or [ARGS]
    Name,        // of a tool; written {name}
    Identifier,  // a call's id or number; written {id}, or as digits
    Anything,    // a few bytes of a line, as few as will do; written {any}
  };
  Kind kind = Kind::Text;
  std::string text;
  std::optional<Token> token;  // of a tag
  std::string space;           // what the template writes before the piece
  bool loose = false;          // a model may write other white space there, or none

  bool is(std::string_view wanted) const { return text == wanted; }
  bool is_tag() const { return kind == Kind::Tag; }
  bool begins_tag() const { return is_tag() || is("<"); }
  bool operator==(const Piece& other) const { return kind == other.kind && text == other.text; }
};

using Markup = std::vector<Piece>;

// Whether the token is a marker, and not a word or white space that happens to be an added token.
bool is_tag_token(const Tokenizer& tokenizer, Token token);

// White space at the end of `text` is dropped.
Markup parse_markup(const Tokenizer& tokenizer, std::string_view text);

// The same pieces, with just the white space that the template writes between them.
Markup exactly(Markup markup);

std::string marked_text(const Markup& markup);  // as it is matched, from its first piece on
std::string plain_text(const Markup& markup);   // as a template writes it
std::string without_marks(std::string text);

Markup first_pieces(const Markup& markup, size_t count);
Markup without_first(const Markup& markup, size_t count);
Markup without_last(const Markup& markup, size_t count);
Markup joined(Markup first, const Markup& second);
size_t common_prefix(const Markup& left, const Markup& right);
size_t common_suffix(const Markup& left, const Markup& right);
inline bool starts_with(const Markup& markup, const Markup& start) {
  return common_prefix(markup, start) == start.size();
}

// How the start of a text fits one or more patterns.
struct MarkupMatch {
  std::optional<size_t> size;  // of the longest whole match
  std::string_view name;       // the tool that it names
  bool may_grow = false;       // with more text there could be a longer one

  void add(const MarkupMatch& other);
};

MarkupMatch match_markup(const Markup& markup, std::string_view text, std::span<const std::string> names = {});
MarkupMatch match_any(std::span<const Markup> markups, std::string_view text, std::span<const std::string> names = {});

}  // namespace sluice
