#include "text/chat/json_mender.h"

#include <charconv>
#include <utility>

#include "text/jinja/json.h"

namespace sluice {
namespace {

bool is_word_byte(char c) { return !is_json_space(c) && !is_one_of(c, "{}[],:\"'<"); }

enum class Escape { Unfinished, Valid, Invalid };

// A surrogate is valid only as part of a pair.
Escape check_escape(std::string_view escape) {
  const char last = escape.back();
  if (escape.size() == 2 && last != 'u') return is_one_of(last, "\"\\/bfnrt") ? Escape::Valid : Escape::Invalid;
  const size_t place = (escape.size() - 1) % 6;
  if (!is_one_of(last, place == 0 ? "\\" : place == 1 ? "u" : "0123456789abcdefABCDEF")) return Escape::Invalid;
  if (place < 5) return Escape::Unfinished;
  unsigned code = 0;
  std::from_chars(escape.data() + escape.size() - 4, escape.data() + escape.size(), code, 16);
  const bool second_half = (code & 0xfc00) == 0xdc00;
  if (second_half != (escape.size() == 12)) return Escape::Invalid;
  return (code & 0xfc00) == 0xd800 ? Escape::Unfinished : Escape::Valid;
}

}  // namespace

bool JsonMender::push(char c, std::string& out) {
  if (at_quote_ && !is_json_space(c)) settle_quote(c, out);
  if (quote_ && !at_quote_) {
    push_in_string(c, out);
    return true;
  }
  if (!word_.empty() && is_word_byte(c)) {
    word_ += c;
    return true;
  }
  end_word(out);
  // Outside a string, '<' can only start the tag that ends the call.
  if (c == '<' || (open_.empty() && is_one_of(c, "}],"))) finish(out);
  if (done()) return false;

  if (is_json_space(c)) {
    if (!open_.empty()) gap_ += c;
  } else if (c == '}' || c == ']') {
    close(out);
  } else if (c == ',') {
    if (expected_ != Expected::Comma) return true;
    gap_ += c;
    expect_next_member();
  } else if (c == ':') {
    if (expected_ != Expected::Colon) return true;
    out += std::exchange(gap_, {}) + c;
    expected_ = Expected::Value;
  } else {
    begin_item(c, out);
  }
  return true;
}

void JsonMender::finish(std::string& out) {
  if (quote_) end_string(out);
  end_word(out);
  gap_.clear();
  while (!open_.empty()) close(out);
  if (!done()) out += "null";
  expected_ = Expected::Nothing;
}

void JsonMender::push_in_string(char c, std::string& out) {
  if (!escape_.empty()) {
    push_in_escape(c, out);
  } else if (c == '\\') {
    escape_ = c;
  } else if (c != quote_) {
    append_escaped(out, c);
  } else if (open_.empty() || expected_ == Expected::Key) {
    end_string(out);
  } else {
    at_quote_ = true;
  }
}

void JsonMender::push_in_escape(char c, std::string& out) {
  escape_ += c;
  const Escape state = check_escape(escape_);
  if (state == Escape::Unfinished) return;
  const std::string escape = std::exchange(escape_, {});
  if (state == Escape::Valid) {
    out += escape;
  } else if (escape == "\\'") {
    out += c;
  } else {
    out += "\\\\";
    for (const char byte : escape.substr(1)) push(byte, out);
  }
}

// A quote ends its string if what follows could follow a value. Otherwise the model forgot to escape it.
void JsonMender::settle_quote(char next, std::string& out) {
  if (is_one_of(next, ",}]") || (!gap_.empty() && (next == quote_ || next == '<'))) return end_string(out);
  at_quote_ = false;
  for (const char c : quote_ + std::exchange(gap_, {})) append_escaped(out, c);
}

void JsonMender::begin_item(char c, std::string& out) {
  if (expected_ == Expected::Comma) {
    gap_.insert(gap_.begin(), ',');
    expect_next_member();
  }
  const bool bracket = c == '{' || c == '[';
  if (bracket && (expected_ == Expected::Key || std::ssize(open_) == kMaxArgumentNesting)) return;
  if (expected_ == Expected::Colon) {
    out += ':';
    expected_ = Expected::Value;
  }
  out += std::exchange(gap_, {});
  if (bracket) {
    out += c;
    open_ += c;
    expect_next_member();
  } else if (c == '"' || c == '\'') {
    out += '"';
    quote_ = c;
  } else {
    word_ = c;
  }
}

void JsonMender::expect_next_member() { expected_ = open_.back() == '{' ? Expected::Key : Expected::Value; }

void JsonMender::end_item() {
  expected_ = expected_ == Expected::Key ? Expected::Colon : open_.empty() ? Expected::Nothing : Expected::Comma;
}

void JsonMender::end_string(std::string& out) {
  out += '"';
  quote_ = 0;
  at_quote_ = false;
  escape_.clear();
  end_item();
}

void JsonMender::end_word(std::string& out) {
  if (word_.empty()) return;
  const std::string word = std::exchange(word_, {});
  const std::string constant = word == "True" ? "true" : word == "False" ? "false" : word == "None" ? "null" : word;
  const bool valid = expected_ != Expected::Key && static_cast<unsigned char>(word.front()) < 0x80 &&
                     jinja::parse_json(constant, jinja::Origin::Input);
  out += valid ? constant : json_string(word);
  end_item();
}

void JsonMender::close(std::string& out) {
  const bool object = open_.back() == '{';
  if (expected_ == Expected::Colon) out += ':';
  if (object && (expected_ == Expected::Colon || expected_ == Expected::Value)) out += "null";
  std::erase(gap_, ',');
  out += std::exchange(gap_, {}) + (object ? '}' : ']');
  open_.pop_back();
  expected_ = Expected::Value;
  end_item();
}

std::string mend_json(std::string_view text) {
  JsonMender mender;
  std::string out;
  for (const char c : text) mender.push(c, out);
  mender.finish(out);
  return out;
}

}  // namespace sluice
