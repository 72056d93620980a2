#include "text/jinja/formatting.h"

#include <algorithm>
#include <charconv>

#include "base/error.h"
#include "base/strings.h"
#include "text/jinja/operators.h"
#include "text/jinja/printing.h"

namespace sluice::jinja {
namespace {

// What `%5.2f` and `{:>5.2f}` both say.
struct FieldStyle {
  Text fill{" "};
  char align = 0;  // 0: by the value's type
  char sign = '-';
  bool zeros = false;
  int64_t width = 0;
  int64_t precision = -1;
  char type = 0;
};

// Takes one of `set` from the front of `rest`; 0 if there is none.
char take_one_of(std::string_view& rest, std::string_view set) {
  if (rest.empty() || !is_one_of(rest.front(), set)) return 0;
  const char c = rest.front();
  rest.remove_prefix(1);
  return c;
}

int64_t take_number(std::string_view& rest) {
  uint32_t number = 0;
  rest.remove_prefix(std::from_chars(rest.data(), rest.data() + rest.size(), number).ptr - rest.data());
  return number;
}

void take_width_and_precision(std::string_view& rest, FieldStyle& style) {
  style.width = take_number(rest);
  if (take_one_of(rest, ".")) style.precision = take_number(rest);
}

std::string format_number(const Value& value, const FieldStyle& style) {
  if (is_one_of(style.type, "dixXob")) {
    const int64_t integer = value.is_float() ? truncate(value.number()) : value.integer();
    const char type = style.type == 'i' ? 'd' : style.type;
    return fmt::format(fmt::runtime(fmt::format("{{:{}{}}}", style.sign, type)), integer);
  }
  require(is_one_of(style.type, "eEfFgG"), "unknown format type '{}'", style.type);
  require(style.precision <= 100, "a precision of {} is too large", style.precision);
  const int64_t precision = style.precision < 0 ? 6 : style.precision;
  return fmt::format(fmt::runtime(fmt::format("{{:{}.{}{}}}", style.sign, precision, style.type)), value.number());
}

Text format_field(const Value& value, FieldStyle style) {
  if (!style.align) style.align = value.is_number() ? '>' : '<';
  if (!style.type && value.is_float() && style.precision >= 0) style.type = 'g';
  if (!style.type && value.is_integer() && !value.is_bool()) style.type = 'd';
  Text text;
  if (style.type == 'r') {
    append_repr(text, value);
  } else if (!style.type || style.type == 's') {
    text = to_text(value);
    if (style.precision >= 0) text = slice(std::move(text), None{}, style.precision, None{}).text();
  } else {
    std::string digits = format_number(value, style);
    if (const int64_t missing = style.width - std::ssize(digits); style.zeros && missing > 0) {
      require_room(missing, 1);
      digits.insert(is_one_of(digits.front(), "+- ") ? 1 : 0, missing, '0');
    }
    text = Text(digits);
  }
  return pad(text, style.width, style.align, style.fill);
}

FieldStyle parse_brace_style(std::string_view rest) {
  FieldStyle style;
  if (rest.size() > 1 && is_one_of(rest[1], "<>^")) {
    style.fill = Text(rest.substr(0, 1));
    rest.remove_prefix(1);
  }
  style.align = take_one_of(rest, "<>^");
  if (const char sign = take_one_of(rest, "+- ")) style.sign = sign;
  style.zeros = take_one_of(rest, "0") != 0;
  take_width_and_precision(rest, style);
  require(rest.size() <= 1, "unsupported format specification '{}'", rest);
  if (!rest.empty()) style.type = rest.front();
  return style;
}

}  // namespace

Text pad(const Text& text, int64_t width, char align, const Text& fill) {
  const auto length = static_cast<int64_t>(count_characters(text.view()));
  const int64_t missing = std::max(width, length) - length;
  const int64_t before = align == '<' ? 0 : missing / (align == '^' ? 2 : 1);
  Text out;
  out.append_repeated(fill, before);
  out.append(text);
  out.append_repeated(fill, missing - before);
  return out;
}

Text percent_format(const Text& format, const Value& values) {
  const Items positional = values.is_list() && values.flavor() == Flavor::Tuple ? values.items() : Items{values};
  Text out;
  size_t used = 0;
  size_t copied = 0;
  for (size_t at = 0; (at = format.view().find('%', copied)) != Text::kEnd;) {
    out.append(format, copied, at);
    std::string_view rest = format.view().substr(at + 1);
    const Value* value = nullptr;
    if (take_one_of(rest, "(")) {
      const std::string_view name = rest.substr(0, rest.find(')'));
      value = values.dict().find_name(name);
      require(value && name.size() < rest.size(), "the format has no value for '{}'", name);
      rest.remove_prefix(name.size() + 1);
    }
    FieldStyle style{.align = '>'};
    while (const char flag = take_one_of(rest, "-+ 0")) {
      if (flag == '-') style.align = '<';
      if (flag == '0') style.zeros = true;
      if (flag == '+' || flag == ' ') style.sign = flag;
    }
    take_width_and_precision(rest, style);
    require(!rest.empty(), "the format is incomplete");
    style.type = rest.front();
    copied = format.size() - rest.size() + 1;
    if (style.type == '%') {
      out.append(format, at, at + 1);
      continue;
    }
    require(value || used < positional.size(), "the format has too few values");
    out.append(format_field(value ? *value : positional[used++], style));
  }
  out.append(format, copied);
  return out;
}

Text brace_format(const Text& format, const Arguments& values) {
  const std::string_view bytes = format.view();
  Text out;
  size_t used = 0;
  size_t copied = 0;
  for (size_t at = 0; (at = bytes.find_first_of("{}", copied)) != Text::kEnd;) {
    out.append(format, copied, at);
    if (at + 1 < bytes.size() && bytes[at + 1] == bytes[at]) {
      out.append(format, at, at + 1);
      copied = at + 2;
      continue;
    }
    const size_t close = bytes.find('}', at);
    require(bytes[at] == '{' && close != Text::kEnd, "the format has an unmatched brace");
    std::string_view rest = bytes.substr(at + 1, close - at - 1);
    std::string_view name = rest.substr(0, rest.find_first_of("!:"));
    rest.remove_prefix(name.size());
    const bool repr = take_one_of(rest, "!") && take_one_of(rest, "rs") == 'r';
    FieldStyle style = parse_brace_style(take_one_of(rest, ":") ? rest : "");
    if (repr) style.type = 'r';

    const Value* value = values.named.find_name(name);
    if (!value) {
      const size_t index = name.empty() ? used++ : take_number(name);
      require(name.empty() && index < values.positional.size(), "the format has a field without a value");
      value = &values.positional[index];
    }
    out.append(format_field(*value, style));
    copied = close + 1;
  }
  out.append(format, copied);
  return out;
}

}  // namespace sluice::jinja
