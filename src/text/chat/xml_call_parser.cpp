// <function=f>\n<parameter=a>\nVALUE\n</parameter>\n</function>. Only the schema says whether VALUE is a string.

#include <algorithm>
#include <array>
#include <optional>
#include <utility>

#include "text/chat/call_parser.h"
#include "text/chat/characters.h"
#include "text/chat/unquoted_value.h"

namespace sluice {
namespace {

constexpr std::string_view kFunctionClose = "</function>";
constexpr std::string_view kParameterOpen = "<parameter=";
constexpr std::string_view kParameterClose = "</parameter>";
constexpr std::string_view kSpace = " \n\t\r";
constexpr size_t kMaxNameBytes = 256;
constexpr size_t kMaxGapBytes = 32;

// A value may itself hold a closing tag, so one ends it only before what could come next. A space is any white space.
constexpr std::array<std::string_view, 6> kValueEnds = {"</parameter> <parameter=",  "</parameter> </function>",
                                                        "</parameter> </tool_call>", "</parameter> <tool_call>",
                                                        "</parameter> <function=",   "</function> </tool_call>"};

enum class Match { No, Partial, Full };

Match match(std::string_view text, std::string_view pattern) {
  for (const char wanted : pattern) {
    if (wanted == ' ') {
      text.remove_prefix(std::min({text.find_first_not_of(kSpace), text.size(), kMaxGapBytes}));
      continue;
    }
    if (text.empty()) return Match::Partial;
    if (text.front() != wanted) return Match::No;
    text.remove_prefix(1);
  }
  return Match::Full;
}

class XmlCallParser : public CallParser {
 public:
  XmlCallParser(const ReplyRules& rules, bool bare) : rules_(rules), bare_(bare) {}

  Status push(char c) override {
    held_ += c;
    switch (place_) {
      case Place::Start: return read_start();
      case Place::Name: return read_name();
      case Place::Between: return read_between();
      case Place::Key: return read_key();
      case Place::ValueStart:
        place_ = Place::Value;
        if (c == '\n') held_.clear();
        break;
      case Place::Value: break;
    }
    return read_value();
  }

  Status finish() override {
    if (name.empty()) return Status::Rejected;
    if (place_ == Place::Value || place_ == Place::ValueStart) {
      if (held_.find("</") == std::string::npos) value_->add(held_, arguments);
      value_->finish(arguments);
    }
    arguments += '}';
    return Status::Done;
  }

 private:
  enum class Place { Start, Name, Between, Key, ValueStart, Value };

  Status move_to(Place place) {
    place_ = place;
    held_.clear();
    return Status::Reading;
  }

  Status read_start() {
    if (held_ == kFunctionOpen) return move_to(Place::Name);
    return kFunctionOpen.starts_with(held_) ? Status::Reading : Status::Rejected;
  }

  bool label_is_broken() const { return held_.back() == '<' || held_.back() == '\n' || held_.size() > kMaxNameBytes; }
  std::string label() const { return std::string(trim(held_, " \"'>")); }

  Status read_name() {
    if (held_.back() != '>') return label_is_broken() ? Status::Rejected : Status::Reading;
    const auto tool = rules_.tools.find(label());
    if (label().empty() || (bare_ && tool == rules_.tools.end())) return Status::Rejected;
    if (tool != rules_.tools.end()) unseen_ = tool->second;
    name = label();
    arguments = "{";
    return move_to(Place::Between);
  }

  Status read_between() {
    const std::string_view tag = trim(held_);
    if (tag == kParameterOpen) return move_to(Place::Key);
    if (tag == kFunctionClose) return finish();
    if (kParameterOpen.starts_with(tag) || kFunctionClose.starts_with(tag)) return Status::Reading;
    unused = held_;
    return finish();
  }

  Status read_key() {
    if (held_.back() != '>') {
      if (!label_is_broken()) return Status::Reading;
      unused = std::string(kParameterOpen) + held_;
      return finish();
    }
    const auto parameter = unseen_.extract(label());
    arguments += std::exchange(separator_, ",") + json_string(label()) + ":";
    value_.emplace(parameter ? parameter.mapped() : std::vector<std::string>(), arguments);
    return move_to(Place::ValueStart);
  }

  Match match_value_end() const {
    if (rules_.grammar && value_->in_json_string()) return Match::No;
    const bool new_line = held_.starts_with('\n');
    const std::string_view text = std::string_view(held_).substr(new_line ? 1 : 0);
    if (!text.starts_with('<')) return text.empty() ? Match::Partial : Match::No;
    Match best = Match::No;
    for (const std::string_view end : kValueEnds) best = std::max(best, match(text, end));
    if (!new_line) return best;
    // Models forget a closing tag. A line that opens a parameter still to come stands for one.
    for (const auto& [key, types] : unseen_)
      best = std::max(best, match(text, std::string(kParameterOpen) + key + ">"));
    return best;
  }

  Status read_value() {
    while (!held_.empty()) {
      const Match end = match_value_end();
      if (end == Match::Partial) break;
      if (end == Match::Full) return leave_value();
      value_->add(held_.substr(0, 1), arguments);
      held_.erase(0, 1);
    }
    return Status::Reading;
  }

  // Reads again what followed the value.
  Status leave_value() {
    value_->finish(arguments);
    std::string rest = held_.substr(held_.find('<'));
    if (rest.starts_with(kParameterClose)) rest.erase(0, kParameterClose.size());
    move_to(Place::Between);
    for (size_t i = 0; i < rest.size(); ++i) {
      if (push(rest[i]) == Status::Reading) continue;
      unused += rest.substr(i + 1);
      return Status::Done;
    }
    return Status::Reading;
  }

  const ReplyRules& rules_;
  bool bare_;
  Place place_ = Place::Start;
  std::string held_;
  ParameterTypes unseen_;
  std::string separator_;
  std::optional<UnquotedValue> value_;
};

}  // namespace

std::unique_ptr<CallParser> make_xml_call_parser(const ReplyRules& rules, bool bare) {
  return std::make_unique<XmlCallParser>(rules, bare);
}

}  // namespace sluice
