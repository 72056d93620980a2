#include "text/grammar/notation.h"

#include <algorithm>
#include <utility>

#include "text/grammar/expression.h"
#include "text/grammar/pattern.h"

namespace sluice::grammar {
namespace {

constexpr uint32_t kMaxIndent = 32;
constexpr uint32_t kMaxNames = 1 << 16;

Count less(Count count, size_t items) {
  const auto reduce = [&](uint32_t bound) { return static_cast<uint32_t>(bound - std::min<size_t>(bound, items)); };
  return {reduce(count.min), count.max == Count::kUnlimited ? count.max : reduce(count.max)};
}

// Gemma 4 writes every key bare, and only a colon ends one.
const Language& raw_keys() {
  size_t work = 0;
  static const Language keys =
      compile_pattern(R"(^[^\x00-\x20"'<>=:,{}\[\]()]( *[^\x00-\x20"<>=:,{}])*$)", work).value();
  return keys;
}

}  // namespace

const Language& bare_names() {
  size_t work = 0;
  static const Language names = compile_pattern(R"(^[^\x00-\x20"'<>=:,{}\[\]()]+$)", work).value();
  return names;
}

Members::Part named_part(Rule rule, const Strings& names) {
  return {.rule = rule, .listed = false, .capacity = TextScanner(names, {}).count_texts(kMaxNames)};
}

Notation::Notation(Rules& rules, Kind kind, std::string raw_quote)
    : rules_(rules),
      kind_(kind),
      space_(rules.choice({rules.optional(rules.literal(" ")),
                           rules.sequence({rules.repeat(rules.literal("\n"), {1, 2}),
                                           rules.repeat(rules.one_of({" ", "\t"}), {0, kMaxIndent})})})),
      colon_(rules.one_of({":", ": "})),
      comma_(rules.sequence({rules.literal(","), space_})),
      any_value_(rules.choice({})) {
  if (kind == Kind::Raw) {
    quotable_ = texts_without({raw_quote});
    const Rule rule = rules.literal(raw_quote);
    quotes_.push_back({std::move(raw_quote), rule, {}});
  } else {
    quotes_.push_back({"\"", rules.literal("\""), {'"', kind == Kind::Python}});
    if (kind == Kind::Python) quotes_.push_back({"'", rules.literal("'"), {'\'', true}});
  }
  for (const Rule value : {object({.parts = {other_member({}, 0, any_value_)}}), array({}, any_value_, {}), string({}),
                           rules.number({{NumberRange()}, 0}), boolean(true), boolean(false), null()}) {
    rules.add_alternative(any_value_, value);
  }
}

Rule Notation::null() { return kind_ == Kind::Python ? rules_.one_of({"null", "None"}) : rules_.literal("null"); }

Rule Notation::boolean(bool value) {
  const Rule json = rules_.literal(value ? "true" : "false");
  return kind_ == Kind::Python ? rules_.choice({json, rules_.literal(value ? "True" : "False")}) : json;
}

Rule Notation::string(const Strings& strings) {
  std::vector<Rule> ways;
  for (const Quote& quote : quotes_) {
    ways.push_back(rules_.sequence({quote.rule, rules_.text({quotable(strings), quote.quoting}), quote.rule}));
  }
  return rules_.choice(std::move(ways));
}

Members::Part Notation::distinct_string(const Strings& strings, size_t index, Rule rest) {
  const Strings names = quotable(strings);
  std::vector<Rule> ways;
  for (const Quote& quote : quotes_) {
    const Rule name = rules_.name({names, quote.quoting}, index, rules_.sequence({quote.rule, rest}));
    ways.push_back(rules_.sequence({quote.rule, name}));
  }
  return named_part(rules_.choice(std::move(ways)), names);
}

Rule Notation::member(const std::string& name, Rule value) {
  const std::u32string characters = to_characters(name);
  std::vector<Rule> ways;
  if (kind_ == Kind::Raw && raw_keys().contains(characters)) ways.push_back(rules_.literal(name));
  if (std::ranges::none_of(characters, is_ever_escaped)) {
    for (const Quote& quote : quotes_) ways.push_back(rules_.literal(quote.text + name + quote.text));
  } else {
    ways.push_back(string({Language::of({characters})}));
  }
  return rules_.sequence({ways.size() == 1 ? ways[0] : rules_.choice(std::move(ways)), colon_, value});
}

Members::Part Notation::other_member(const Strings& names, size_t index, Rule value) {
  const Rule rest = rules_.sequence({colon_, value});
  Members::Part part = distinct_string(names, index, rest);
  if (kind_ == Kind::Raw) {
    rules_.add_alternative(part.rule, rules_.name({{names.texts & raw_keys(), names.length}, {}}, index, rest));
  }
  return part;
}

Rule Notation::bracketed(const char* open, Members members, const char* close) {
  members.separator = comma_;
  return rules_.sequence(
      {rules_.literal(open), space_, rules_.members(std::move(members)), space_, rules_.literal(close)});
}

Rule Notation::array(const std::vector<Rule>& prefix, Rule other, Count size) {
  if (size.empty()) return rules_.choice({});
  size_t index = std::min<size_t>(prefix.size(), size.max);
  const Count others = less(size, index);
  // At least one item, from `index` on.
  Rule items = others.max == 0
                   ? rules_.choice({})
                   : rules_.sequence({other, rules_.repeat(rules_.sequence({comma_, other}), less(others, 1))});
  for (; index > 0; --index) {
    const Rule more = rules_.sequence({comma_, items});
    items = rules_.sequence({prefix[index - 1], index < size.min ? more : rules_.optional(more)});
  }
  const Rule inside = rules_.sequence({items, space_});
  return rules_.sequence(
      {rules_.literal("["), space_, size.min == 0 ? rules_.optional(inside) : inside, rules_.literal("]")});
}

}  // namespace sluice::grammar
