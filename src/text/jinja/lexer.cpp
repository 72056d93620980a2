#include "text/jinja/lexer.h"

#include <algorithm>
#include <charconv>

#include "base/error.h"
#include "base/strings.h"
#include "text/jinja/text.h"

namespace sluice::jinja {
namespace {

using LexemeKind = Lexeme::Kind;

bool is_name_character(char c) {
  return is_ascii_digit(c) || c == '_' || ((c | 0x20) >= 'a' && (c | 0x20) <= 'z') ||
         static_cast<unsigned char>(c) >= 0x80;
}

// Jinja makes every line end "\n", and drops the last.
std::string normalize_newlines(std::string_view source) {
  std::string text;
  for (size_t i = 0; i < source.size(); ++i) {
    if (!source.substr(i).starts_with("\r\n")) text += source[i] == '\r' ? '\n' : source[i];
  }
  if (text.ends_with('\n')) text.pop_back();
  return text;
}

size_t size_without_trailing_space(std::string_view text) {
  size_t size = 0;
  for (size_t at = 0; at < text.size();) {
    const Character character = character_at(text, at);
    at += character.size;
    if (!is_space(character.code)) size = at;
  }
  return size;
}

class Lexer {
 public:
  explicit Lexer(std::string_view source) : source_(normalize_newlines(source)) {}

  std::vector<Lexeme> run() {
    while (at_ < source_.size()) {
      size_t open = source_.find('{', at_);
      while (open != Text::kEnd && std::string_view("{%#").find(source_[open + 1]) == Text::kEnd) {
        open = source_.find('{', open + 1);
      }
      if (open == Text::kEnd) {
        add(LexemeKind::Data, take(source_.size() - at_));
        break;
      }
      data_before_tag(open);
      if (source_[open + 1] == '#') {
        comment();
      } else if (source_[open + 1] == '{') {
        tag(LexemeKind::OutputBegin, LexemeKind::OutputEnd, "}}");
      } else if (!raw_block()) {
        tag(LexemeKind::BlockBegin, LexemeKind::BlockEnd, "%}");
      }
    }
    add(LexemeKind::End, "the end");
    return std::move(lexemes_);
  }

 private:
  std::string_view rest() const { return std::string_view(source_).substr(at_); }
  char peek(size_t ahead = 0) const { return at_ + ahead < source_.size() ? source_[at_ + ahead] : '\0'; }
  void add(LexemeKind kind, std::string_view text) { lexemes_.push_back({kind, std::string(text), line_}); }

  std::string_view take(size_t size) {
    const std::string_view text = rest().substr(0, size);
    line_ += static_cast<int>(std::count(text.begin(), text.end(), '\n'));
    at_ += text.size();
    return text;
  }

  bool accept(std::string_view text) {
    if (!rest().starts_with(text)) return false;
    take(text.size());
    return true;
  }

  size_t after_space(size_t at) const {
    while (at < source_.size() && is_space(character_at(source_, at).code)) at += character_at(source_, at).size;
    return at;
  }
  void skip_space() { take(after_space(at_) - at_); }

  // Takes the text before the tag at `open`, and the tag's opening.
  void data_before_tag(size_t open) {
    const bool starts_line = at_ == 0 || source_[at_ - 1] == '\n';
    std::string_view data = take(open - at_);
    const bool output = take(2) == "{{";
    if (accept("-")) {
      data = data.substr(0, size_without_trailing_space(data));
    } else if (!accept("+") && !output) {
      const size_t last_line = data.rfind('\n') + 1;
      if ((last_line > 0 || starts_line) && size_without_trailing_space(data) <= last_line)
        data = data.substr(0, last_line);
    }
    if (!data.empty()) add(LexemeKind::Data, data);
  }

  // Takes `close`, with its sign and the white space that it swallows.
  bool accept_close(std::string_view close) {
    const char sign = peek() == '-' || (peek() == '+' && close != "}}") ? peek() : '\0';
    if (!rest().substr(sign ? 1 : 0).starts_with(close)) return false;
    take(close.size() + (sign ? 1 : 0));
    if (sign == '-') skip_space();
    if (!sign && close != "}}") accept("\n");
    return true;
  }

  void comment() {
    const int line = line_;
    while (!accept_close("#}")) require(!take(1).empty(), "line {}: the comment is not closed", line);
  }

  // Where the tag's closing starts, if from `at` on it holds only `word`.
  size_t end_of_lone_word(size_t at, std::string_view word) const {
    at = after_space(at);
    if (source_.compare(at, word.size(), word) != 0) return Text::kEnd;
    at = after_space(at + word.size());
    return source_.compare(after_sign(at), 2, "%}") == 0 ? at : Text::kEnd;
  }
  size_t after_sign(size_t at) const { return source_[at] == '-' || source_[at] == '+' ? at + 1 : at; }

  bool raw_block() {
    const size_t close = end_of_lone_word(at_, "raw");
    if (close == Text::kEnd) return false;
    take(close - at_);
    if (!accept("%}")) accept_close("%}");
    for (size_t open = at_; (open = source_.find("{%", open)) != Text::kEnd; ++open) {
      if (const size_t end = end_of_lone_word(after_sign(open + 2), "endraw"); end != Text::kEnd) {
        data_before_tag(open);
        take(end - at_);
        return accept_close("%}");
      }
    }
    fail("line {}: the raw block is not closed", line_);
  }

  void tag(LexemeKind begin, LexemeKind end, std::string_view close) {
    const int line = line_;
    add(begin, begin == LexemeKind::BlockBegin ? "{%" : "{{");
    int open_braces = 0;
    while (true) {
      skip_space();
      require(at_ < source_.size(), "line {}: the tag is not closed", line);
      if (const int last_line = line_; open_braces <= 0 && accept_close(close)) {
        lexemes_.push_back({end, std::string(close), last_line});
        return;
      }
      if (peek() == '"' || peek() == '\'') {
        string();
      } else if (is_ascii_digit(peek())) {
        number();
      } else if (is_name_character(peek())) {
        add(LexemeKind::Name, take(std::find_if_not(rest().begin(), rest().end(), is_name_character) - rest().begin()));
      } else {
        if (peek() == '{') ++open_braces;
        if (peek() == '}') --open_braces;
        const std::string_view two = rest().substr(0, 2);
        const bool pair = two == "//" || two == "**" || two == "==" || two == "!=" || two == "<=" || two == ">=";
        add(LexemeKind::Symbol, take(pair ? 2 : 1));
      }
    }
  }

  void number() {
    const auto digits_from = [&](size_t size) {
      while (is_ascii_digit(peek(size)) || (peek(size) == '_' && is_ascii_digit(peek(size + 1)))) ++size;
      return size;
    };
    const size_t whole = digits_from(0);
    size_t size = whole;
    if (source_[at_ - 1] != '.') {  // `rows.0.1` has no fraction
      if (peek(size) == '.' && is_ascii_digit(peek(size + 1))) size = digits_from(size + 1);
      const size_t exponent = size + (peek(size + 1) == '-' || peek(size + 1) == '+' ? 2 : 1);
      if ((peek(size) | 0x20) == 'e' && is_ascii_digit(peek(exponent))) size = digits_from(exponent);
    }
    std::string text(take(size));
    std::erase(text, '_');
    add(size == whole ? LexemeKind::Integer : LexemeKind::Float, text);
  }

  void string() {
    const int line = line_;
    const std::string_view quote = take(1);
    std::string text;
    while (!accept(quote)) {
      require(at_ < source_.size(), "line {}: the string is not closed", line);
      text += accept("\\") ? escape() : std::string(take(1));
    }
    add(LexemeKind::String, text);
  }

  std::string escape() {
    constexpr std::string_view kLetters = "abfnrtv\\'\"";
    constexpr std::string_view kMeanings = "\a\b\f\n\r\t\v\\'\"";
    if (const size_t i = kLetters.find(peek()); i != Text::kEnd) {
      take(1);
      return {kMeanings[i]};
    }
    if (accept("\n")) return {};
    if (accept("x")) return coded_character(2, 16);
    if (accept("u")) return coded_character(4, 16);
    if (accept("U")) return coded_character(8, 16);
    return peek() >= '0' && peek() <= '7' ? coded_character(3, 8) : "\\";
  }

  std::string coded_character(size_t digits, int base) {
    const std::string_view text = rest().substr(0, digits);
    uint32_t code = 0;
    const size_t size = std::from_chars(text.data(), text.data() + text.size(), code, base).ptr - text.data();
    require(size == digits || base == 8, "line {}: an escape needs {} hexadecimal digits", line_, digits);
    take(size);
    return to_utf8(code);
  }

  std::string source_;
  size_t at_ = 0;
  int line_ = 1;
  std::vector<Lexeme> lexemes_;
};

}  // namespace

std::vector<Lexeme> lex(std::string_view source) { return Lexer(source).run(); }

}  // namespace sluice::jinja
