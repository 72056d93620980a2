#include "text/grammar/pattern.h"

#include <fmt/core.h>
#include <utf8proc.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <utility>

#include "text/grammar/expression.h"

namespace sluice::grammar {
namespace {

using Kind = Expression::Kind;

constexpr size_t kMaxPatternBytes = 4096;
constexpr int kMaxGroupDepth = 32;
constexpr size_t kMaxLookAheadStates = 4096;

struct Unsupported {};

uint32_t saturated(uint64_t value) { return static_cast<uint32_t>(std::min<uint64_t>(value, Count::kUnlimited)); }

// Unicode's general categories by their short names, such as L and Lu.
std::map<std::u32string, Characters, std::less<>> find_categories() {
  std::map<std::u32string, std::vector<Interval>> runs;
  const auto category = [](char32_t c) { return utf8proc_category(static_cast<utf8proc_int32_t>(c)); };
  for (char32_t first = 0, next = 0; first <= kLastCharacter; first = next) {
    const utf8proc_category_t current = category(first);
    while (next <= kLastCharacter && category(next) == current) ++next;
    const std::u32string name = to_characters(utf8proc_category_string(static_cast<utf8proc_int32_t>(first)));
    runs[name].push_back({first, next - 1});
    runs[name.substr(0, 1)].push_back({first, next - 1});
  }
  std::map<std::u32string, Characters, std::less<>> categories;
  for (const auto& [name, intervals] : runs) categories.emplace(name, Characters(intervals));
  return categories;
}

std::optional<Characters> named_class(char32_t letter) {
  const Characters digits = {{'0', '9'}};
  const Characters word = {{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}};
  const Characters space =
      Characters{{'\t', '\r'}, {0x2000, 0x200a}} | Characters::of(U" \u00a0\u1680\u2028\u2029\u202f\u205f\u3000");
  // ECMAScript and Python disagree about these, so they are in neither class.
  const Characters disputed = {{0x1c, 0x1f}, {0x85, 0x85}, {0xfeff, 0xfeff}};
  switch (letter) {
    case 'd': return digits;
    case 'D': return digits.complement();
    case 'w': return word;
    case 'W': return word.complement();
    case 's': return space;
    case 'S': return (space | disputed).complement();
    default: return std::nullopt;
  }
}

class Parser {
 public:
  explicit Parser(std::string_view pattern) : pattern_(to_characters(pattern)), rest_(pattern_) {}

  // A look-ahead at the start is a pattern of its own, which the text must match too, or must not.
  Language parse(size_t& work) {
    const bool looks_ahead = rest_.starts_with(U"^(?=") || rest_.starts_with(U"^(?!");
    const auto from_start = [&](Expression expression) {
      return texts_matching({.parts = {{.kind = Kind::Start}, std::move(expression)}}, work);
    };
    Language texts;
    if (looks_ahead) take(U"^");
    while (looks_ahead && (rest_.starts_with(U"(?=") || rest_.starts_with(U"(?!"))) {
      const bool wanted = rest_[2] == '=';
      rest_.remove_prefix(3);
      const Language ahead = from_start(parse_choice(1));
      expect(take(U")"));
      texts = wanted ? texts & ahead : texts - ahead;
      work += texts.size();
      if (texts.states() > kMaxLookAheadStates) throw TooComplex();
    }
    const Expression expression = looks_ahead ? parse_sequence(0) : parse_choice(0);
    expect(rest_.empty());
    return looks_ahead ? texts & from_start(expression) : texts_matching(expression, work);
  }

 private:
  static void expect(bool condition) {
    if (!condition) throw Unsupported();
  }
  bool at_one_of(std::u32string_view characters) const {
    return !rest_.empty() && characters.find(rest_[0]) != std::u32string_view::npos;
  }
  bool take(std::u32string_view text) {
    if (!rest_.starts_with(text)) return false;
    rest_.remove_prefix(text.size());
    return true;
  }
  char32_t take_any() {
    expect(!rest_.empty());
    const char32_t c = rest_[0];
    rest_.remove_prefix(1);
    return c;
  }

  Expression parse_choice(int depth) {
    expect(depth <= kMaxGroupDepth);
    Expression choice{.kind = Kind::Choice};
    do {
      choice.parts.push_back(parse_sequence(depth));
    } while (take(U"|"));
    return choice;
  }

  Expression parse_sequence(int depth) {
    Expression sequence;
    while (!rest_.empty() && !at_one_of(U"|)")) {
      Expression atom = parse_atom(depth);
      if (const std::optional<Count> times = parse_quantifier()) {
        take(U"?");  // laziness does not change which texts match
        sequence.parts.push_back({.kind = Kind::Repeat, .times = *times});
        sequence.parts.back().parts.push_back(std::move(atom));
      } else {
        sequence.parts.push_back(std::move(atom));
      }
    }
    return sequence;
  }

  Expression parse_atom(int depth) {
    if (take(U"^") || take(U"\\A")) return {.kind = Kind::Start};
    if (take(U"$") || take(U"\\z") || take(U"\\Z")) return {.kind = Kind::End};
    if (!take(U"(")) return {.kind = Kind::Character, .characters = parse_characters()};
    if (take(U"?<") || take(U"?P<")) {
      expect(!at_one_of(U"=!"));
      while (take_any() != '>') continue;
    } else {
      take(U"?:");
    }
    Expression group = parse_choice(depth + 1);
    expect(take(U")"));
    return group;
  }

  std::optional<Count> parse_quantifier() {
    if (take(U"*")) return Count{};
    if (take(U"+")) return Count{.min = 1};
    if (take(U"?")) return Count{0, 1};
    if (!take(U"{")) return std::nullopt;
    Count times;
    times.min = parse_number();
    times.max = !take(U",") ? times.min : at_one_of(U"}") ? Count::kUnlimited : parse_number();
    expect(take(U"}") && times.min <= times.max);
    return times;
  }

  uint32_t parse_number() {
    constexpr std::u32string_view kDigits = U"0123456789";
    expect(at_one_of(kDigits));
    uint32_t number = 0;
    while (at_one_of(kDigits)) number = saturated(uint64_t{number} * 10 + (take_any() - '0'));
    return number;
  }

  Characters parse_characters() {
    expect(!at_one_of(U"*+?"));
    if (take(U".")) return Characters::of(U"\n\r\u2028\u2029").complement();
    if (!take(U"[")) return parse_item(false);
    const bool negated = take(U"^");
    Characters set;
    while (!take(U"]")) set = set | parse_item(true);
    return negated ? set.complement() : set;
  }

  Characters parse_category() {
    static const auto categories = find_categories();
    const auto found = categories.find(rest_.substr(0, rest_.find('}')));
    expect(found != categories.end() && take(found->first + U"}"));
    return found->second;
  }

  Characters parse_item(bool in_brackets) {
    if (take(U"\\p{")) return parse_category();
    if (take(U"\\P{")) return parse_category().complement();
    if (rest_.size() > 1 && rest_[0] == '\\') {
      if (const std::optional<Characters> set = named_class(rest_[1])) {
        rest_.remove_prefix(2);
        return *set;
      }
    }
    const char32_t first = parse_character();
    const char32_t last = in_brackets && !rest_.starts_with(U"-]") && take(U"-") ? parse_character() : first;
    expect(first <= last);
    return {{first, last}};
  }

  char32_t parse_character() {
    if (!take(U"\\")) return take_any();
    if (take(U"x")) return parse_hexadecimal(2);
    if (take(U"u")) return parse_hexadecimal(4);
    const char32_t c = take_any();
    const size_t control = std::u32string_view(U"tnvfr").find(c);
    if (control != std::u32string_view::npos) return '\t' + control;
    expect(!Characters{{'0', '9'}, {'A', 'Z'}, {'a', 'z'}}.contains(c));
    return c;
  }

  char32_t parse_hexadecimal(int digits) {
    char32_t value = 0;
    for (; digits > 0; --digits) {
      const size_t index = std::u32string_view(U"0123456789abcdef0123456789ABCDEF").find(take_any());
      expect(index != std::u32string_view::npos);
      value = value * 16 + index % 16;
    }
    expect(value < 0xd800 || value > 0xdfff);  // half of a character
    return value;
  }

  const std::u32string pattern_;
  std::u32string_view rest_;
};

// Eight groups of digits, or fewer around one "::". The last two may be written as an IPv4 address.
std::string ipv6_pattern(const std::string& ipv4) {
  const std::string group = "[0-9a-fA-F]{1,4}";
  const auto groups = [&](int least, int most) { return fmt::format("({}:){{{},{}}}", group, least, most); };
  std::string pattern = groups(7, 7) + group + "|" + groups(6, 6) + ipv4;
  for (int before = 0; before <= 7; ++before) {
    pattern += "|" + (before == 0 ? ":" : groups(before, before)) + ":(";
    if (before <= 6) pattern += groups(0, 6 - before) + group;
    if (before <= 5) pattern += "|" + groups(0, 5 - before) + ipv4;
    pattern += ")?";
  }
  return "(" + pattern + ")";
}

std::string format_pattern(std::string_view format) {
  const std::string fourth = "(0[48]|[2468][048]|[13579][26])";  // two digits that make a multiple of 4
  const std::string date =
      R"(((\d{3}[1-9]|\d\d[1-9]0|\d[1-9]00|[1-9]000)-)"
      R"(((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)|(\d\d)" +
      fourth + "|" + fourth + "00)-02-29)";
  const std::string minutes = R"(([01]\d|2[0-3]):[0-5]\d)";
  const std::string time = minutes + R"(:[0-5]\d(\.\d{1,20})?([Zz]|[+-])" + minutes + ")";
  const std::string label = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?";
  const std::string octet = R"((25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d))";
  const std::string ipv4 = octet + R"((\.)" + octet + "){3}";
  const std::string mailbox = R"([\w!#$%&'*+/=?^`{|}~-]+)";
  const std::string clock = R"(T(\d+H(\d+M)?(\d+S)?|\d+M(\d+S)?|\d+S))";
  const std::string uri_text = R"(([\w.~:/?@!$&'()*+,;=-]|%[0-9a-fA-F]{2})*)";
  if (format == "date") return "^" + date + "$";
  if (format == "time") return "^" + time + "$";
  if (format == "date-time") return "^" + date + "[Tt]" + time + "$";
  if (format == "uuid") return "^[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$";
  if (format == "ipv4") return "^" + ipv4 + "$";
  if (format == "ipv6") return "^" + ipv6_pattern(ipv4) + "$";
  if (format == "duration") return R"(^P(\d+W|(\d+Y(\d+M)?(\d+D)?|\d+M(\d+D)?|\d+D)()" + clock + ")?|" + clock + ")$";
  if (format == "hostname") return "^" + label + R"((\.)" + label + ")*$";
  if (format == "email") return "^" + mailbox + R"((\.)" + mailbox + ")*@" + label + R"((\.)" + label + ")+$";
  if (format == "uri") {
    const std::string bracketed_host = R"(//\[)" + ipv6_pattern(ipv4) + R"(\](:\d*)?([/?])" + uri_text + ")?";
    return "^[a-zA-Z][a-zA-Z0-9+.-]*:(" + bracketed_host + "|" + uri_text + ")(#" + uri_text + ")?$";
  }
  return {};
}

}  // namespace

std::optional<Language> compile_pattern(std::string_view pattern, size_t& work) try {
  if (pattern.size() > kMaxPatternBytes) return std::nullopt;
  return Parser(pattern).parse(work);
} catch (const Unsupported&) {
  return std::nullopt;
} catch (const TooComplex&) {
  return std::nullopt;
}

// Each is compiled once, since a large set of tools names the same few many times.
std::optional<Language> texts_of_format(const std::string& format) {
  static std::mutex mutex;
  static std::map<std::string, Language> known;
  const std::lock_guard lock(mutex);
  if (const auto found = known.find(format); found != known.end()) return found->second;
  const std::string pattern = format_pattern(format);
  if (pattern.empty()) return std::nullopt;
  size_t work = 0;
  return known[format] = compile_pattern(pattern, work).value();
}

}  // namespace sluice::grammar
