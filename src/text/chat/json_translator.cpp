#include "text/chat/json_translator.h"

#include <utility>

#include "text/chat/characters.h"
#include "text/grammar/text_scanner.h"

namespace sluice {

std::string_view json_constant(std::string_view word) {
  if (word == "True") return "true";
  if (word == "False") return "false";
  return word == "None" ? "null" : word;
}

void JsonTranslator::push(char c, std::string& out) {
  if (raw_quote_.empty()) return read(c, out);
  held_ += c;
  for (; !raw_quote_.starts_with(held_); held_.erase(0, 1)) read(held_.front(), out);
  if (held_ != raw_quote_) return;
  held_.clear();
  out += '"';
  expects_key_ = false;
  place_ = place_ == Place::RawString ? Place::Outside : Place::RawString;
}

void JsonTranslator::read(char c, std::string& out) {
  if (place_ == Place::Outside) return read_outside(c, out);
  if (place_ == Place::String) return read_string(c, out);
  if (place_ == Place::RawString || c != (notation_ == Notation::Keywords ? '=' : ':')) return append_escaped(out, c);
  out += "\":";
  place_ = Place::Outside;
}

void JsonTranslator::read_outside(char c, std::string& out) {
  const bool bare_keys = notation_ == Notation::RawJson || open_ == "(";
  if (expects_key_ && bare_keys && !is_json_space(c) && !is_one_of(c, "})")) {
    out += '"';
    append_escaped(out, c);
    expects_key_ = false;
    place_ = Place::BareKey;
    return;
  }
  if (is_word_byte(c)) {
    word_ += c;
    return;
  }
  out += json_constant(std::exchange(word_, {}));
  if (is_json_space(c)) {
    if (!open_.empty()) out += c;
    return;
  }
  const bool keywords = notation_ == Notation::Keywords;
  if (c == '"' || c == '\'') {
    quote_ = std::exchange(c, '"');
    place_ = Place::String;
  } else if (c == '{' || c == '[' || (c == '(' && keywords)) {
    open_ += c;
    if (c == '(') c = '{';
  } else if (!open_.empty() && (c == '}' || c == ']' || (c == ')' && keywords))) {
    open_.pop_back();
    done_ = open_.empty();
    if (c == ')') c = '}';
  }
  expects_key_ = (c == '{' || c == ',') && !open_.ends_with('[');
  out += c;
}

void JsonTranslator::read_string(char c, std::string& out) {
  if (std::exchange(escaped_, false)) {
    if (c != '\'') out += '\\';
    if (grammar::is_escape_letter(c)) {
      out += c;
    } else {
      out += '\\';
      append_escaped(out, c);
    }
  } else if (c == '\\') {
    escaped_ = true;
  } else if (c == quote_) {
    out += '"';
    place_ = Place::Outside;
  } else {
    append_escaped(out, c);
  }
}

}  // namespace sluice
