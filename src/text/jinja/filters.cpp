// Filters of strings and numbers.

#include <algorithm>
#include <charconv>
#include <cmath>
#include <optional>

#include "base/error.h"
#include "text/jinja/builtins.h"
#include "text/jinja/formatting.h"
#include "text/jinja/json.h"
#include "text/jinja/operators.h"
#include "text/jinja/printing.h"

namespace sluice::jinja {
namespace {

Value as_string(const Value& value) { return value.is_string() ? value : to_text(value); }

Value by_default(const Value& value, const Arguments& arguments) {
  const bool missing = value.is_undefined() || (arguments.get(1, "boolean").truthy() && !value.truthy());
  return missing ? arguments.get(0, "default_value", "") : value;
}

Value escape(const Value& value, const Arguments& /*arguments*/) {
  return value.is_markup() ? value : Value::markup(escape_html(to_text(value)));
}

// A number of spaces, or the text itself.
Text indentation(const Value& width) {
  return width.is_string() ? width.text() : apply(Operator::Multiply, " ", width).text();
}

// transformers' own, which unlike Jinja's leaves HTML and the order of keys alone.
Value tojson(const Value& value, const Arguments& arguments) {
  JsonStyle style{.ensure_ascii = arguments.get(0, "ensure_ascii").truthy(),
                  .sort_keys = arguments.get(3, "sort_keys").truthy()};
  if (const Value indent = arguments.get(1, "indent"); !indent.is_absent()) {
    style.indent = indentation(indent).view();
    style.item_separator = ",";
  }
  if (const Value separators = arguments.get(2, "separators"); !separators.is_absent()) {
    style.item_separator = get_item(separators, 0).string();
    style.key_separator = get_item(separators, 1).string();
  }
  return to_json(value, style);
}

Value indent(const Value& value, const Arguments& arguments) {
  const Text margin = indentation(arguments.get(0, "width", 4));
  const bool indent_first = arguments.get(1, "first").truthy();
  const bool indent_blank = arguments.get(2, "blank").truthy();
  const Value lines = call_method("splitlines", apply(Operator::Add, value.text(), "\n"));
  Text out;
  for (const Value& line : lines.items()) {
    const bool first = &line == lines.items().data();
    if (!first) out.append("\n");
    if (first ? indent_first : indent_blank || line.truthy()) out.append(margin);
    out.append(line.text());
  }
  return out;
}

// Unlike str.title, only spaces, hyphens and opening brackets start a word.
Value title(const Value& value, const Arguments& /*arguments*/) {
  const Value characters = iterate(as_string(value));
  Text out;
  bool starts_word = true;
  for (const Value& character : characters.items()) {
    out.append(call_method(starts_word ? "upper" : "lower", character).text());
    starts_word = is_space(character_at(character.string(), 0).code) ||
                  std::string_view("-({[<").find(character.string()) != Text::kEnd;
  }
  return out;
}

Value truncate_text(const Value& value, const Arguments& arguments) {
  const Value limit = arguments.get(0, "length", 255);
  const Value end = arguments.get(2, "end", "...");
  if (!less(apply(Operator::Add, limit, arguments.get(3, "leeway", 5)), length(value))) return value;
  Value kept = slice(value, None{}, apply(Operator::Subtract, limit, length(end)), None{});
  if (!arguments.get(1, "killwords").truthy()) kept = get_item(call_method("rsplit", kept, {{" ", 1}}), 0);
  return apply(Operator::Add, kept, end);
}

Value wordcount(const Value& value, const Arguments& /*arguments*/) {
  const Value characters = iterate(as_string(value));
  size_t words = 0;
  bool in_word = false;
  for (const Value& character : characters.items()) {
    const bool word_character = character.string() == "_" || call_method("isalnum", character).truthy();
    if (!std::exchange(in_word, word_character) && word_character) ++words;
  }
  return words;
}

Value replace(const Value& value, const Arguments& arguments) {
  return call_method(
      "replace", as_string(value),
      {{as_string(arguments.get(0, "old")), as_string(arguments.get(1, "new")), arguments.get(2, "count")}});
}

Value format(const Value& value, const Arguments& arguments) {
  return percent_format(
      to_text(value), arguments.named.size() > 0 ? Value(arguments.named) : Value(arguments.positional, Flavor::Tuple));
}

template <class Number, class... Base>
std::optional<Number> parse_number(const Value& text, Base... base) {
  std::string digits(call_method("strip", text).string());
  spend(digits.size() / 16);
  std::erase(digits, '_');
  Number number{};
  const char* end = digits.data() + digits.size();
  const auto parsed = std::from_chars(digits.data() + (digits.starts_with('+') ? 1 : 0), end, number, base...);
  return parsed.ec == std::errc() && parsed.ptr == end ? std::optional(number) : std::nullopt;
}

std::optional<double> as_double(const Value& value) {
  if (value.is_string()) return parse_number<double>(value);
  if (value.is_undefined()) value.fail_expecting("a number");
  return value.is_number() ? std::optional(value.number()) : std::nullopt;
}

Value to_float(const Value& value, const Arguments& arguments) {
  const std::optional<double> number = as_double(value);
  return number ? *number : arguments.get(0, "default", 0.0);
}

Value to_int(const Value& value, const Arguments& arguments) {
  if (value.is_integer()) return value.integer();
  if (value.is_string()) {
    const auto base = static_cast<int>(std::clamp<int64_t>(arguments.get(1, "base", 10).integer(), 2, 36));
    if (const std::optional<int64_t> integer = parse_number<int64_t>(value, base)) return *integer;
  }
  const std::optional<double> number = as_double(value);
  return number && std::isfinite(*number) ? truncate(*number) : arguments.get(0, "default", 0);
}

Value round(const Value& value, const Arguments& arguments) {
  const int64_t digits = std::clamp<int64_t>(arguments.get(0, "precision", 0).integer(), -300, 300);
  const Value method = arguments.get(1, "method", "common");
  const double scale = std::pow(10.0, static_cast<double>(digits));
  if (method.string() == "ceil") return std::ceil(value.number() * scale) / scale;
  if (method.string() == "floor") return std::floor(value.number() * scale) / scale;
  if (digits < 0) {
    const double unit = std::pow(10.0, static_cast<double>(-digits));
    const double rounded = std::nearbyint(value.number() / unit) * unit;
    return value.is_integer() ? Value(truncate(rounded)) : rounded;
  }
  // Through decimal digits, so that the exact binary value decides a tie.
  return value.is_integer() ? value : to_float(Text(fmt::format("{:.{}f}", value.number(), digits)), {});
}

}  // namespace

Builtin find_filter(std::string_view name) {
  using V = const Value&;
  using A = const Arguments&;
  static const BuiltinTable filters = {
      {"default", by_default},
      {"d", by_default},
      {"attr", [](V value, A args) { return value.is_dict() ? Value() : get_item(value, args.get(0, "name")); }},
      {"string", [](V value, A) { return as_string(value); }},
      {"safe", [](V value, A) { return Value::markup(to_text(value)); }},
      {"escape", escape},
      {"e", escape},
      {"forceescape", [](V value, A args) { return escape(to_text(value), args); }},
      {"tojson", tojson},
      {"trim", [](V value, A args) { return call_method("strip", as_string(value), args); }},
      {"upper", [](V value, A) { return call_method("upper", as_string(value)); }},
      {"lower", [](V value, A) { return call_method("lower", as_string(value)); }},
      {"capitalize", [](V value, A) { return call_method("capitalize", as_string(value)); }},
      {"center", [](V value, A args) { return call_method("center", as_string(value), {{args.get(0, "width", 80)}}); }},
      {"title", title},
      {"indent", indent},
      {"truncate", truncate_text},
      {"wordcount", wordcount},
      {"replace", replace},
      {"format", format},
      {"float", to_float},
      {"int", to_int},
      {"round", round},
      {"abs", [](V value, A) { return apply(Operator::Multiply, value, std::signbit(value.number()) ? -1 : 1); }},
  };
  const Builtin filter = find_in(filters, name);
  return filter ? filter : find_sequence_filter(name);
}

}  // namespace sluice::jinja
