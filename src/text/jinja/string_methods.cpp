// The methods of Python's str.

#include <utf8proc.h>

#include <algorithm>

#include "base/error.h"
#include "base/strings.h"
#include "text/jinja/builtins.h"
#include "text/jinja/formatting.h"
#include "text/jinja/operators.h"

namespace sluice::jinja {
namespace {

utf8proc_category_t category(char32_t code) { return utf8proc_category(static_cast<utf8proc_int32_t>(code)); }
bool is_upper(char32_t code) { return category(code) == UTF8PROC_CATEGORY_LU; }
bool is_lower(char32_t code) { return category(code) == UTF8PROC_CATEGORY_LL; }
bool is_digit(char32_t code) { return category(code) == UTF8PROC_CATEGORY_ND; }
bool is_letter(char32_t code) {
  return category(code) >= UTF8PROC_CATEGORY_LU && category(code) <= UTF8PROC_CATEGORY_LO;
}
bool is_alphanumeric(char32_t code) { return is_letter(code) || is_digit(code); }

// Empty if the character has that case already.
std::string with_case(char32_t code, bool upper) {
  if (code == U'ß' && upper) return "SS";
  const auto original = static_cast<utf8proc_int32_t>(code);
  const utf8proc_int32_t changed = upper ? utf8proc_toupper(original) : utf8proc_tolower(original);
  return changed == original ? std::string() : to_utf8(changed);
}

// `wants_upper` is given the previous character, or 0 for the first.
Value change_case(const Value& self, bool (*wants_upper)(char32_t previous)) {
  Text out;
  char32_t previous = 0;
  append_mapped(out, self.text(),
                [&](char32_t code) { return with_case(code, wants_upper(std::exchange(previous, code))); });
  return out;
}

template <class Predicate>
size_t count_characters_if(std::string_view bytes, Predicate predicate) {
  spend(bytes.size() / 8);
  size_t count = 0;
  for (size_t at = 0; at < bytes.size();) {
    const Character character = character_at(bytes, at);
    if (predicate(character.code)) ++count;
    at += character.size;
  }
  return count;
}

template <bool (*predicate)(char32_t)>
Value is_all(const Value& self, const Arguments& /*arguments*/) {
  return self.truthy() && count_characters_if(self.string(), predicate) == length(self);
}

template <bool (*wanted)(char32_t), bool (*other)(char32_t)>
Value has_only_case(const Value& self, const Arguments& /*arguments*/) {
  return count_characters_if(self.string(), wanted) > 0 && count_characters_if(self.string(), other) == 0;
}

size_t previous_character(std::string_view bytes, size_t end) {
  size_t at = end - 1;
  while (at > 0 && end - at < 4 && !starts_character(bytes[at])) --at;
  return at + character_at(bytes, at).size == end ? at : end - 1;
}

template <bool left, bool right>
Value strip(const Value& self, const Arguments& arguments) {
  const Value set = arguments.get(0, "chars");
  const std::string_view bytes = self.string();
  const auto stripped = [&](size_t at) {
    spend();
    const Character character = character_at(bytes, at);
    if (set.is_absent()) return is_space(character.code);
    return find_bytes(set.string(), bytes.substr(at, character.size)) != Text::kEnd;
  };
  size_t begin = 0;
  size_t end = bytes.size();
  while (left && begin < end && stripped(begin)) begin += character_at(bytes, begin).size;
  while (right && begin < end && stripped(previous_character(bytes, end))) end = previous_character(bytes, end);
  return end - begin == bytes.size() ? self : self.text().slice(begin, end);
}

// A negative count means no limit.
size_t limit_of(const Value& count) { return count.is_absent() || count.integer() < 0 ? SIZE_MAX : count.integer(); }

Value split(const Value& self, const Arguments& arguments) {
  const Value separator = arguments.get(0, "sep");
  const size_t limit = limit_of(arguments.get(1, "maxsplit"));
  const std::string_view bytes = self.string();
  Items parts;
  if (separator.is_absent()) {
    spend(bytes.size() / 8);
    const auto skip = [&](size_t at, bool spaces) {
      while (at < bytes.size() && is_space(character_at(bytes, at).code) == spaces) at += character_at(bytes, at).size;
      return at;
    };
    for (size_t begin = skip(0, true); begin < bytes.size();) {
      const size_t end = parts.size() < limit ? skip(begin, false) : bytes.size();
      parts.emplace_back(self.text().slice(begin, end));
      begin = skip(end, true);
    }
    return parts;
  }
  require(!separator.text().empty(), "the separator is empty");
  for (size_t begin = 0;;) {
    const size_t end = parts.size() < limit ? find_bytes(bytes, separator.string(), begin) : Text::kEnd;
    parts.emplace_back(self.text().slice(begin, end));
    if (end == Text::kEnd) return parts;
    begin = end + separator.text().size();
  }
}

Value reversed(const Value& value) { return slice(value, None{}, None{}, -1); }

Value rsplit(const Value& self, const Arguments& arguments) {
  const Value separator = arguments.get(0, "sep");
  const Value backwards =
      split(reversed(self), {{separator.is_absent() ? separator : reversed(separator), arguments.get(1, "maxsplit")}});
  Items parts;
  for (const Value& part : backwards.items()) parts.push_back(reversed(part));
  return reversed(parts);
}

Value splitlines(const Value& self, const Arguments& arguments) {
  const bool keep_ends = arguments.get(0, "keepends").truthy();
  const std::string_view bytes = self.string();
  spend(bytes.size() / 8);
  Items lines;
  size_t begin = 0;
  for (size_t at = 0; at < bytes.size();) {
    const Character character = character_at(bytes, at);
    const size_t next = at + (bytes.substr(at).starts_with("\r\n") ? 2 : character.size);
    if (std::u32string_view(U"\n\v\f\r\x1c\x1d\x1e\x85\u2028\u2029").find(character.code) != Text::kEnd) {
      lines.emplace_back(self.text().slice(begin, keep_ends ? next : at));
      begin = next;
    }
    at = next;
  }
  if (begin < bytes.size()) lines.emplace_back(self.text().slice(begin));
  return lines;
}

template <bool from_right>
Value partition(const Value& self, const Arguments& arguments) {
  const Value separator = arguments.get(0, "sep");
  const Value parts = (from_right ? rsplit : split)(self, {{separator.text(), 1}});
  if (parts.items().size() == 1) return {from_right ? Items{"", "", self} : Items{self, "", ""}, Flavor::Tuple};
  const size_t at = parts.items()[0].text().size();
  return {{parts.items()[0], self.text().slice(at, at + separator.text().size()), parts.items()[1]}, Flavor::Tuple};
}

Value join_method(const Value& self, const Arguments& arguments) {
  const Value list = iterate(arguments.get(0, "iterable"));
  spend(list.items().size());
  Text out;
  for (const Value& item : list.items()) {
    if (&item != list.items().data()) out.append(self.text());
    out.append(item.text());
  }
  return out;
}

Value replace_method(const Value& self, const Arguments& arguments) {
  const Value old = arguments.get(0, "old");
  const Value replacement = arguments.get(1, "new");
  const std::string_view bytes = self.string();
  Text out;
  size_t copied = 0;
  size_t from = 0;
  for (size_t left = limit_of(arguments.get(2, "count")); left > 0; --left) {
    const size_t at = find_bytes(bytes, old.string(), from);
    if (at == Text::kEnd) break;
    out.append(self.text(), copied, at);
    out.append(replacement.text());
    from = copied = at + old.text().size();
    if (old.text().empty()) from += at < bytes.size() ? character_at(bytes, at).size : 1;
  }
  out.append(self.text(), copied);
  return out;
}

// The part of `self` between the optional start and end that follow a method's first argument.
Value searched_part(const Value& self, const Arguments& arguments) {
  if (arguments.positional.size() < 2) return self;
  return slice(self, arguments.positional[1], arguments.get(2, "end", None{}), None{});
}

template <bool at_end>
Value has_affix(const Value& self, const Arguments& arguments) {
  const Value part = searched_part(self, arguments);
  const auto matches = [&](const Value& affix) {
    spend(1 + affix.text().size() / 128);
    return at_end ? part.string().ends_with(affix.string()) : part.string().starts_with(affix.string());
  };
  const Value affixes = arguments.get(0, "affix");
  return affixes.is_list() ? std::any_of(affixes.items().begin(), affixes.items().end(), matches) : matches(affixes);
}

template <bool at_end>
Value remove_affix(const Value& self, const Arguments& arguments) {
  if (!has_affix<at_end>(self, arguments).truthy()) return self;
  const size_t size = arguments.get(0, "affix").text().size();
  return at_end ? self.text().slice(0, self.text().size() - size) : self.text().slice(size);
}

template <bool from_right>
Value find(const Value& self, const Arguments& arguments) {
  Value part = searched_part(self, arguments);
  Value wanted = arguments.get(0, "sub");
  if (from_right) {
    part = reversed(part);
    wanted = reversed(wanted);
  }
  const size_t at = find_bytes(part.string(), wanted.string());
  if (at == Text::kEnd) return -1;
  const size_t passed = count_characters(part.string().substr(0, at));
  const size_t skipped = length(slice(self, None{}, arguments.get(1, "start", 0), None{}));
  return skipped + (from_right ? length(part) - passed - length(wanted) : passed);
}

template <bool from_right>
Value index(const Value& self, const Arguments& arguments) {
  Value at = find<from_right>(self, arguments);
  require(at.integer() >= 0, "the substring is not in the string");
  return at;
}

Value count(const Value& self, const Arguments& arguments) {
  const Value part = searched_part(self, arguments);
  const Value wanted = arguments.get(0, "sub");
  return wanted.text().empty() ? length(part) + 1 : length(split(part, {{wanted}})) - 1;
}

template <char align>
Value justify(const Value& self, const Arguments& arguments) {
  const int64_t width = std::max<int64_t>(0, arguments.get(0, "width").integer());
  const Value fill = arguments.get(1, "fillchar", " ");
  if (align != '^') return pad(self.text(), width, align, fill.text());
  // str.center puts the spare character on the left when the width is odd.
  const auto size = static_cast<int64_t>(length(self));
  const int64_t missing = std::max(width, size) - size;
  return pad(pad(self.text(), size + missing / 2 + (missing & width & 1), '>', fill.text()), width, '<', fill.text());
}

Value zfill(const Value& self, const Arguments& arguments) {
  const size_t sign = self.string().starts_with('-') || self.string().starts_with('+') ? 1 : 0;
  const int64_t width = std::max<int64_t>(0, arguments.get(0, "width").integer());
  Text out = self.text().slice(0, sign);
  out.append(pad(self.text().slice(sign), width - static_cast<int64_t>(sign), '>', Text("0")));
  return out;
}

}  // namespace

Builtin find_string_method(std::string_view name) {
  using V = const Value&;
  using A = const Arguments&;
  static const BuiltinTable methods = {
      {"upper", [](V self, A) { return change_case(self, [](char32_t) { return true; }); }},
      {"lower", [](V self, A) { return change_case(self, [](char32_t) { return false; }); }},
      {"capitalize", [](V self, A) { return change_case(self, [](char32_t before) { return before == 0; }); }},
      {"title", [](V self, A) { return change_case(self, [](char32_t c) { return !is_upper(c) && !is_lower(c); }); }},
      {"isupper", has_only_case<is_upper, is_lower>},
      {"islower", has_only_case<is_lower, is_upper>},
      {"isspace", is_all<is_space>},
      {"isdigit", is_all<is_digit>},
      {"isdecimal", is_all<is_digit>},
      {"isnumeric", is_all<is_digit>},
      {"isalpha", is_all<is_letter>},
      {"isalnum", is_all<is_alphanumeric>},
      {"strip", strip<true, true>},
      {"lstrip", strip<true, false>},
      {"rstrip", strip<false, true>},
      {"split", split},
      {"rsplit", rsplit},
      {"splitlines", splitlines},
      {"partition", partition<false>},
      {"rpartition", partition<true>},
      {"join", join_method},
      {"replace", replace_method},
      {"startswith", has_affix<false>},
      {"endswith", has_affix<true>},
      {"removeprefix", remove_affix<false>},
      {"removesuffix", remove_affix<true>},
      {"find", find<false>},
      {"rfind", find<true>},
      {"index", index<false>},
      {"rindex", index<true>},
      {"count", count},
      {"ljust", justify<'<'>},
      {"rjust", justify<'>'>},
      {"center", justify<'^'>},
      {"zfill", zfill},
      {"format", [](V self, A args) -> Value { return brace_format(self.text(), args); }},
  };
  return find_in(methods, name);
}

}  // namespace sluice::jinja
