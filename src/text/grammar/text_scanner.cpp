#include "text/grammar/text_scanner.h"

#include <algorithm>
#include <array>
#include <map>
#include <utility>

#include "base/utf8.h"

namespace sluice::grammar {
namespace {

using State = Language::State;

constexpr size_t kMaxTableSteps = 1 << 22;
constexpr size_t kMaxCountingSteps = 1 << 18;
// Each level of the search for a free name passes a character of a taken one.
constexpr size_t kMaxNameSearch = 1024;
constexpr Interval kNone{1, 0};
// What must be escaped, what writers escape for the sake of HTML, and all beyond ASCII.
constexpr auto kEverEscaped = std::to_array<Interval>({{0, 0x1f},
                                                       {'"', '"'},
                                                       {'&', '\''},
                                                       {'+', '+'},
                                                       {'/', '/'},
                                                       {'<', '>'},
                                                       {'\\', '\\'},
                                                       {'`', '`'},
                                                       {0x7f, kLastCharacter}});

// The characters whose spelling may begin with some bytes.
struct Candidates {
  Interval characters = kNone;
  Interval paired = kNone;  // those that the same escape may begin as a high surrogate
  bool whole = false;
  uint8_t free_bytes = 0;  // not 0: the spelling has so many more bytes, and each may be any of its kind
};

Candidates exactly(char32_t character) { return {{character, character}, kNone, true}; }

Interval common(Interval a, Interval b) { return {std::max(a.first, b.first), std::min(a.last, b.last)}; }
bool is_empty(Interval interval) { return interval.first > interval.last; }

int hexadecimal(char digit) {
  const size_t index = std::string_view("0123456789abcdef0123456789ABCDEF").find(digit);
  return index == std::string_view::npos ? -1 : static_cast<int>(index % 16);
}

// The code units that the start of \uXXXX may stand for.
Interval code_units(std::string_view escape) {
  if (!std::string_view("\\u").starts_with(escape.substr(0, 2))) return kNone;
  Interval units{0, 0};
  for (size_t i = 2; i < 6; ++i) {
    const int digit = i < escape.size() ? hexadecimal(escape[i]) : 0;
    if (digit < 0) return kNone;
    units = {units.first * 16 + digit, units.last * 16 + (i < escape.size() ? digit : 15)};
  }
  return units;
}

Candidates read_escape(std::string_view bytes, Quoting quoting) {
  if (bytes.size() == 2 && bytes[1] != 'u') {
    const size_t index = std::string_view("\"\\/bfnrt'").find(bytes[1]);
    if (index == std::string_view::npos || (bytes[1] == '\'' && !quoting.python)) return {};
    return exactly(U"\"\\/\b\f\n\r\t'"[index]);
  }
  const Interval units = code_units(bytes.substr(0, 6));
  const Interval high = common(units, {0xd800, 0xdbff});
  if (is_empty(high)) return {units, kNone, bytes.size() == 6, static_cast<uint8_t>(6 - bytes.size())};
  // Surrogates come only in pairs, since strict parsers refuse a lone one. No language has an edge for one alone.
  const Interval low = common(code_units(bytes.substr(std::min<size_t>(6, bytes.size()))), {0xdc00, 0xdfff});
  if (is_empty(low)) return {};
  const auto join = [](char32_t first, char32_t second) -> char32_t {
    return 0x10000 + ((first - 0xd800) << 10) + (second - 0xdc00);
  };
  const Interval paired{join(high.first, low.first), join(high.last, low.last)};
  return bytes.size() == 12 ? exactly(paired.first) : Candidates{units, paired};
}

Candidates read_utf8(std::string_view bytes) {
  const Utf8Unit unit = first_utf8_unit(bytes);
  if (unit.kind == Utf8Unit::Kind::Invalid) return {};
  if (unit.valid()) return exactly(decode_utf8(bytes));
  const auto lead = static_cast<uint8_t>(bytes[0]);
  const size_t size = lead < 0xe0 ? 2 : lead < 0xf0 ? 3 : 4;
  const size_t missing = size - bytes.size();
  const char32_t first = decode_utf8(std::string(bytes) + std::string(missing, '\x80'));
  const Interval block{first, first + (1U << 6 * missing) - 1};
  const Interval valid = common(block, {size == 4 ? U'\x10000' : size == 3 ? U'\x800' : U'\x80', kLastCharacter});
  return {valid, kNone, false, static_cast<uint8_t>(valid == block ? missing : 0)};
}

Candidates read_character(std::string_view bytes, Quoting quoting) {
  const auto lead = static_cast<uint8_t>(bytes[0]);
  if (quoting.quote == 0) return read_utf8(bytes);
  if (lead == '\\') return read_escape(bytes, quoting);
  const bool control = lead < ' ' && !(quoting.python && (lead == '\n' || lead == '\t'));
  return control || bytes[0] == quoting.quote ? Candidates() : read_utf8(bytes);
}

}  // namespace

bool any_starts_with(Names names, std::u32string_view start) {
  const auto found = std::lower_bound(names.begin(), names.end(), start);
  return found != names.end() && found->starts_with(start);
}

bool is_ever_escaped(char32_t character) {
  return std::ranges::any_of(kEverEscaped, [&](Interval each) {
    return !is_empty(common(each, {character, character}));
  });
}

TextScanner::TextScanner(Strings strings, Quoting quoting)
    : texts_(std::move(strings.texts)), length_(strings.length), quoting_(quoting) {
  if (length_.empty() || texts_.unlimited()) return;
  if (length_.min * texts_.size() > kMaxTableSteps) throw TooComplex();
  finishes_early_.resize(length_.min * texts_.states());
  for (uint32_t length = length_.min; length-- > 0;) {
    for (State state = 0; state < texts_.states(); ++state) {
      const std::span<const Language::Edge> edges = texts_.edges(state);
      finishes_early_[length * texts_.states() + state] = std::any_of(
          edges.begin(), edges.end(), [&](const Language::Edge& edge) { return can_finish(edge.target, length + 1); });
    }
  }
}

uint32_t TextScanner::longer(uint32_t length) const {
  return length_.max == Count::kUnlimited ? std::min(length + 1, length_.min) : length + 1;
}

// Whether plain characters can fill the text up to its least length, and still leave room to finish it.
bool TextScanner::is_roomy(State state) const {
  return texts_.is_open(state) && uint64_t{length_.min} + texts_.open_distance() <= length_.max;
}

bool TextScanner::can_finish(State state, uint32_t length) const {
  if (length_.empty() || texts_.distance(state) == Count::kUnlimited) return false;
  if (length >= length_.min) return uint64_t{length} + texts_.distance(state) <= length_.max;
  return texts_.unlimited() || finishes_early_[length * texts_.states() + state];
}

// Whether a character of `next` can follow the text on the way to one that is not taken.
bool TextScanner::can_continue(State state, uint32_t length, Interval next, std::u32string& text, Names taken) const {
  if (is_empty(next)) return false;
  for (const Language::Edge& edge : texts_.edges(state, next)) {
    if (!can_finish(edge.target, longer(length))) continue;
    for (char32_t c = std::max(edge.first, next.first); c <= std::min(edge.last, next.last); ++c) {
      text += c;
      const bool found = can_differ(edge.target, longer(length), text, taken);
      text.pop_back();
      if (found) return true;
    }
  }
  return false;
}

// The same, for a character that is spelled as the cursor's pending bytes begin.
bool TextScanner::can_spell(Cursor& cursor, Interval next, Names taken) const {
  const auto can_follow = [&](Interval among) {
    return can_continue(cursor.state, cursor.length, common(next, among), cursor.text, taken);
  };
  const bool is_escape = quoting_.quote != 0 && cursor.pending[0] == '\\';
  return is_escape && !texts_.is_open(cursor.state) ? std::ranges::any_of(kEverEscaped, can_follow) : can_follow(next);
}

// The text can be finished, but perhaps only as a name that is taken.
bool TextScanner::can_differ(State state, uint32_t length, std::u32string& text, Names taken) const {
  if (text.size() > kMaxNameSearch || !any_starts_with(taken, text)) return true;
  if (texts_.accepts(state) && length >= length_.min && !std::binary_search(taken.begin(), taken.end(), text)) {
    return true;
  }
  return can_continue(state, length, {0, kLastCharacter}, text, taken);
}

bool TextScanner::step(Cursor& cursor, uint8_t byte, Names taken) const {
  if (cursor.owed > 0) {
    const bool fits = cursor.owes_digits ? hexadecimal(static_cast<char>(byte)) >= 0 : (byte & 0xc0) == 0x80;
    if (--cursor.owed == 0) cursor.owes_digits = false;
    return fits;
  }
  if (quoting_.python && cursor.pending == "\\" && !is_escape_letter(static_cast<char>(byte))) {
    return step(cursor, '\\', taken) && step(cursor, byte, taken);
  }
  if (!cursor.knows_text) taken = {};
  cursor.pending += static_cast<char>(byte);
  const Candidates next = read_character(cursor.pending, quoting_);
  if (!can_spell(cursor, next.characters, taken)) return can_spell(cursor, next.paired, taken);
  const Language::Edge& edge = texts_.edges(cursor.state, next.characters).front();
  const bool alike = next.free_bytes > 0 && edge.first <= next.characters.first && next.characters.last <= edge.last;
  if (!next.whole && (!alike || cursor.knows_text)) return true;
  if (cursor.knows_text) cursor.text += next.characters.first;
  cursor.state = edge.target;
  cursor.length = longer(cursor.length);
  cursor.owed = next.free_bytes;
  cursor.owes_digits = !next.whole && cursor.pending[0] == '\\';
  cursor.pending.clear();
  return true;
}

bool TextScanner::may_end(const Cursor& cursor, Names taken) const {
  if (cursor.owed > 0 || !cursor.pending.empty()) return false;
  if (cursor.knows_text && std::binary_search(taken.begin(), taken.end(), cursor.text)) return false;
  return texts_.accepts(cursor.state) && cursor.length >= length_.min;
}

uint32_t TextScanner::plain_run(const Cursor& cursor) const {
  if (cursor.owed > 0 || !cursor.pending.empty() || !is_roomy(cursor.state)) return 0;
  // With one character to spare, a name can always be made to differ.
  const uint32_t reserved = cursor.length + texts_.open_distance() + (cursor.knows_text ? 1 : 0);
  return length_.max - std::min(length_.max, reserved);
}

// Each beginning that can be finished stands for at least one text. If the steps run out, that bound is the answer.
uint32_t TextScanner::count_texts(uint32_t most) const {
  if (empty()) return 0;
  std::map<State, uint64_t> beginnings = {{Language::kStart, 1}};
  uint64_t finished = 0;
  size_t steps = 0;
  for (uint32_t length = 0;; ++length) {
    std::map<State, uint64_t> next;
    uint64_t unfinished = 0;
    for (const auto& [state, count] : beginnings) {
      if (texts_.accepts(state) && length >= length_.min) finished += count;
      for (const Language::Edge& edge : texts_.edges(state)) {
        ++steps;
        if (!can_finish(edge.target, length + 1)) continue;
        next[edge.target] += count * (edge.last - edge.first + 1);
        unfinished += count * (edge.last - edge.first + 1);
      }
    }
    if (next.empty() || finished + unfinished >= most || steps > kMaxCountingSteps) {
      return static_cast<uint32_t>(std::min<uint64_t>(finished + unfinished, most));
    }
    beginnings = std::move(next);
  }
}

}  // namespace sluice::grammar
