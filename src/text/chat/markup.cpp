#include "text/chat/markup.h"

#include <algorithm>
#include <array>
#include <utility>

#include "text/chat/characters.h"
#include "text/grammar/form.h"
#include "text/tokenizer/tokenizer.h"

namespace sluice {
namespace {

using PieceKind = Piece::Kind;

// These bound the text that is held back while it may be markup.
constexpr size_t kMaxSpace = 40;
constexpr size_t kMaxSlot = 64;

constexpr size_t kNone = std::string_view::npos;
constexpr std::array<std::pair<std::string_view, PieceKind>, 3> kSlots = {
    {{"{name}", PieceKind::Name}, {"{id}", PieceKind::Identifier}, {"{any}", PieceKind::Anything}}};

// Of what looks like a tag at the start of the text, or 0.
size_t tag_size(std::string_view text) {
  if (text.starts_with('<')) {
    const size_t end = text.find_first_of("<>{ \n", 1);
    return end != kNone && text[end] == '>' ? end + 1 : 0;
  }
  const size_t end = text.starts_with('[') ? text.find_first_not_of("/_ ABCDEFGHIJKLMNOPQRSTUVWXYZ", 1) : kNone;
  return end != kNone && end > 2 && text[end] == ']' ? end + 1 : 0;
}

Piece first_piece(std::string_view text) {
  for (const auto& [spelling, kind] : kSlots) {
    if (text.starts_with(spelling)) return {kind, std::string(spelling)};
  }
  if (const size_t size = tag_size(text); size > 0) return {PieceKind::Tag, std::string(text.substr(0, size))};
  const std::string word(text.begin(), std::ranges::find_if_not(text, is_word_byte));
  return {PieceKind::Text, word.empty() ? std::string(1, text.front()) : word};
}

// Models vary the white space around tags and JSON's punctuation, whatever their template writes.
bool takes_space(const Markup& before, const Piece& piece) {
  if (!piece.space.empty() || piece.begins_tag()) return true;
  if (piece.kind != PieceKind::Text) return false;
  if (is_one_of(piece.text.front(), "{}[],")) return true;
  if (before.empty()) return false;
  return piece.is("\"") ? is_one_of(before.back().text.front(), "{[,:") && before.back().kind == PieceKind::Text
                        : piece.is(":") && before.back().is("\"");
}

class MarkupBuilder {
 public:
  void add_text(std::string_view text) {
    while (!text.empty()) {
      if (is_json_space(text.front())) {
        space_ += text.front();
        text.remove_prefix(1);
        continue;
      }
      Piece piece = first_piece(text);
      text.remove_prefix(piece.text.size());
      if (piece.text.find_first_not_of("0123456789") == kNone) piece = {PieceKind::Identifier, "{id}"};
      add(std::move(piece));
    }
  }

  void add(Piece piece) {
    piece.space = std::exchange(space_, {});
    piece.loose = takes_space(markup, piece);
    markup.push_back(std::move(piece));
  }

  Markup markup;

 private:
  std::string space_;
};

// Tries every reading. Patterns are short, and have few slots.
class Search {
 public:
  Search(std::string_view text, std::span<const std::string> names) : text_(text), names_(names) {}

  void follow(std::span<const Piece> pieces, size_t at, std::string_view name) {
    if (pieces.empty()) return result.add({.size = at, .name = name});
    const Piece& piece = pieces.front();
    const std::span<const Piece> others = pieces.subspan(1);
    for (size_t skipped = 0; piece.loose && skipped < kMaxSpace && at < text_.size() && is_json_space(text_[at]);
         ++skipped) {
      ++at;
    }
    if (piece.kind == PieceKind::Name) {
      for (const std::string& candidate : names_) {
        if (has(candidate, at)) follow(others, at + candidate.size(), candidate);
      }
    } else if (piece.kind == PieceKind::Identifier || piece.kind == PieceKind::Anything) {
      follow_slot(piece.kind, others, at, name);
    } else if (has(piece.text, at)) {
      follow(others, at + piece.text.size(), name);
    }
  }

  MarkupMatch result;

 private:
  bool has(std::string_view wanted, size_t at) {
    const std::string_view rest = text_.substr(at);
    if (rest.size() < wanted.size() && wanted.starts_with(rest)) result.may_grow = true;
    return rest.starts_with(wanted);
  }

  void follow_slot(PieceKind kind, std::span<const Piece> others, size_t begin, std::string_view name) {
    for (size_t at = begin; at <= begin + kMaxSlot; ++at) {
      if (at > begin || kind == PieceKind::Anything) follow(others, at, name);
      if (kind == PieceKind::Anything && result.size) return;
      if (at == text_.size()) return result.add({.may_grow = true});
      if (text_[at] == '\n') return;
      if (kind == PieceKind::Identifier && !is_word_byte(text_[at]) && !is_one_of(text_[at], ".:-")) return;
    }
  }

  std::string_view text_;
  std::span<const std::string> names_;
};

}  // namespace

bool is_tag_token(const Tokenizer& tokenizer, Token token) {
  const std::string_view bytes = tokenizer.bytes(token);
  if (tokenizer.is_control(token)) return !trim_spaces(bytes).empty();
  return tokenizer.kind(token) == TokenKind::UserDefined && bytes.size() > 2 && is_one_of(bytes.front(), "<[");
}

Markup parse_markup(const Tokenizer& tokenizer, std::string_view text) {
  MarkupBuilder builder;
  for (const Token token : tokenizer.encode(text, {.add_special = false})) {
    const std::string_view spelling = tokenizer.bytes(token);
    const size_t at = is_tag_token(tokenizer, token) ? text.find(spelling) : kNone;
    if (at == kNone) continue;
    builder.add_text(text.substr(0, at));
    builder.add({PieceKind::Tag, grammar::kTagMark + std::string(spelling), token});
    text.remove_prefix(at + spelling.size());
  }
  builder.add_text(text);
  return std::move(builder.markup);
}

Markup exactly(Markup markup) {
  for (Piece& piece : markup) {
    if (&piece != markup.data()) piece.text.insert(0, std::exchange(piece.space, {}));
    piece.loose = false;
  }
  return markup;
}

std::string marked_text(const Markup& markup) {
  std::string text;
  for (const Piece& piece : markup) text += text.empty() ? piece.text : piece.space + piece.text;
  return text;
}

std::string plain_text(const Markup& markup) {
  return markup.empty() ? "" : markup.front().space + without_marks(marked_text(markup));
}

std::string without_marks(std::string text) {
  std::erase(text, grammar::kTagMark);
  return text;
}

Markup first_pieces(const Markup& markup, size_t count) {
  return {markup.begin(), markup.begin() + static_cast<ptrdiff_t>(std::min(count, markup.size()))};
}

Markup without_first(const Markup& markup, size_t count) {
  return {markup.begin() + static_cast<ptrdiff_t>(std::min(count, markup.size())), markup.end()};
}

Markup without_last(const Markup& markup, size_t count) {
  return first_pieces(markup, markup.size() - std::min(count, markup.size()));
}

Markup joined(Markup first, const Markup& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

size_t common_prefix(const Markup& left, const Markup& right) {
  return std::mismatch(left.begin(), left.end(), right.begin(), right.end()).first - left.begin();
}

size_t common_suffix(const Markup& left, const Markup& right) {
  return std::mismatch(left.rbegin(), left.rend(), right.rbegin(), right.rend()).first - left.rbegin();
}

void MarkupMatch::add(const MarkupMatch& other) {
  may_grow = may_grow || other.may_grow;
  if (other.size <= size) return;
  size = other.size;
  name = other.name;
}

MarkupMatch match_markup(const Markup& markup, std::string_view text, std::span<const std::string> names) {
  Search search(text, names);
  search.follow(markup, 0, {});
  return search.result;
}

MarkupMatch match_any(std::span<const Markup> markups, std::string_view text, std::span<const std::string> names) {
  MarkupMatch best;
  for (const Markup& markup : markups) best.add(match_markup(markup, text, names));
  return best;
}

}  // namespace sluice
