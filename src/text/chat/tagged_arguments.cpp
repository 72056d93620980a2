#include "text/chat/tagged_arguments.h"

#include <algorithm>
#include <cstdint>
#include <optional>
#include <utility>

#include "text/chat/characters.h"
#include "text/chat/tools.h"
#include "text/grammar/grammar.h"
#include "text/jinja/json.h"

namespace sluice {
namespace {

constexpr std::string_view kCdataOpen = "<![CDATA[";
constexpr std::string_view kCdataClose = "]]>";
constexpr size_t kMaxReadings = 64;  // of one call's doubtful values

// Templates print values as Python does, so models do too. Empty if the text is no value, or is a string.
std::string as_json(std::string_view text) {
  text = trim_spaces(text);
  if (text.empty() || !is_one_of(text.front(), "{[-0123456789tfnTFN")) return {};
  if (!is_one_of(text.front(), "{[")) return std::string(json_constant(text));
  JsonTranslator translator(Notation::Json);
  std::string json;
  for (const char c : text) {
    if (translator.done() || translator.too_deep()) return {};
    translator.push(c, json);
  }
  return json;
}

// The type of a value that begins so, unless it is a string.
std::string_view type_beginning(char first) {
  if (first == '{') return "object";
  if (first == '[') return "array";
  if (is_one_of(first, "tfTF")) return "boolean";
  if (is_one_of(first, "nN")) return "null";
  return is_one_of(first, "-0123456789") ? "number" : "string";
}

}  // namespace

TaggedArguments::TaggedArguments(const ReplyRules& rules, std::string_view tool, std::string& out)
    : rules_(&rules), tags_(&rules.format->calls->members), parameters_(&rules.parameters.find(tool)->second) {
  out += json_;
  sent_ = json_.size();
}

void TaggedArguments::push(char c, const grammar::Matcher& matcher, std::string& out) {
  if (place_ == Place::ValueStart) {
    place_ = Place::Value;
    on_own_line_ = tags_->line_breaks && c == '\n';
    if (on_own_line_) return;
  }
  held_ += c;
  for (bool moved = true; moved && !held_.empty() && !done();) {
    moved = place_ == Place::Gap ? read_gap() : place_ == Place::Key ? read_key() : read_value(matcher);
  }
  const size_t certain = doubts_.empty() ? json_.size() : doubts_.front().position;
  out.append(json_, sent_, certain - sent_);
  sent_ = certain;
}

bool TaggedArguments::read_gap() {
  const MarkupMatch member = match_markup(tags_->before_name, held_);
  const MarkupMatch close = match_markup(tags_->close, held_);
  if (close.size) {
    json_ += '}';
    settle_doubts();
    place_ = Place::Done;
  } else if (member.size) {
    held_.erase(0, *member.size);
    place_ = Place::Key;
  } else if (is_json_space(held_.front())) {
    held_.erase(0, 1);
  } else {
    return false;
  }
  return true;
}

bool TaggedArguments::read_key() {
  const MarkupMatch text = match_markup(tags_->before_text, held_);
  const MarkupMatch value = match_any(tags_->before_value, held_);
  if (text.size || value.size) {
    held_.clear();
    begin_value(text.size.has_value());
    return true;
  }
  if (text.may_grow || value.may_grow) return false;
  key_ += held_.front();
  held_.erase(0, 1);
  return true;
}

void TaggedArguments::begin_value(bool marked_as_text) {
  const auto listed = parameters_->by_key.find(key_);
  types_ = listed == parameters_->by_key.end() ? std::vector<std::string>() : listed->second;
  if (!tags_->before_value.empty()) {
    types_ = marked_as_text ? std::vector<std::string>{"string"}
                            : std::vector<std::string>{"number", "boolean", "null", "array", "object"};
  }
  if (json_.size() > 1) json_ += ',';
  json_ += json_string(std::exchange(key_, {})) + ':';
  strings_ = JsonTranslator(Notation::Json);
  streaming_ = false;
  place_ = Place::ValueStart;
}

bool TaggedArguments::read_value(const grammar::Matcher& matcher) {
  bool may_end = false;
  for (const MemberTags::ValueEnd& end : tags_->value_ends) {
    if (strings_.in_string()) break;
    may_end = may_end || end.text.starts_with(held_);
    if (!held_.starts_with(end.text) || (end.crowded && on_own_line_ && takes_free_text(matcher))) continue;
    held_.erase(0, end.closing_size);
    end_value();
    return true;
  }
  if (may_end) return false;
  add_to_value(held_.front());
  held_.erase(0, 1);
  return true;
}

bool TaggedArguments::allows(std::string_view type) const {
  return types_.empty() || std::ranges::count(types_, type) > 0;
}

bool TaggedArguments::must_be_string() const {
  if (!allows("string") || tags_->cdata || is_json_space(text_.back())) return false;
  const std::string_view type = type_beginning(trim_spaces(text_).front());
  return type == "string" || !allows(type);
}

void TaggedArguments::add_to_value(char c) {
  if (streaming_) return append_escaped(json_, c);
  text_ += c;
  if (std::string ignored; !allows("string")) strings_.push(c, ignored);
  if (!must_be_string()) return;
  streaming_ = true;
  json_ += json_string(std::exchange(text_, {}));
  json_.pop_back();
}

void TaggedArguments::end_value() {
  place_ = Place::Gap;
  if (streaming_) {
    json_ += '"';
    return;
  }
  std::string text = std::exchange(text_, {});
  if (tags_->cdata && text.starts_with(kCdataOpen) && text.ends_with(kCdataClose)) {
    text = text.substr(kCdataOpen.size(), text.size() - kCdataOpen.size() - kCdataClose.size());
  }
  std::string json = as_json(text);
  const std::optional<jinja::Value> value = jinja::parse_json(json, jinja::Origin::Input);
  if (!value || (allows("string") && !allows(schema_type(*value)))) {
    json_ += json_string(text);
  } else if (!allows("string") || (value->is_none() && !types_.empty())) {
    json_ += json;
  } else {
    doubts_.push_back({json_.size(), std::move(json), json_string(text)});
  }
}

// Takes the first reading that the schema accepts, and prefers JSON to strings.
void TaggedArguments::settle_doubts() {
  if (doubts_.empty()) return;
  const auto reading = [&](uint64_t strings) {
    std::string json;
    size_t copied = 0;
    for (size_t index = 0; index < doubts_.size(); ++index) {
      const Doubt& doubt = doubts_[index];
      json.append(json_, copied, doubt.position - copied);
      json += (strings >> std::min<size_t>(index, 63) & 1) != 0 ? doubt.as_string : doubt.as_json;
      copied = doubt.position;
    }
    return json + json_.substr(copied);
  };
  const grammar::Matcher start(rules_->grammars->compile(grammar::Form::json(parameters_->schema)));
  const auto fits = [&](uint64_t strings) {
    grammar::Matcher matcher = start;
    return matcher.accept(reading(strings));
  };
  const uint64_t count = std::min<uint64_t>(kMaxReadings, uint64_t{1} << std::min<size_t>(doubts_.size(), 63));
  uint64_t strings = 0;
  while (strings < count && !fits(strings)) ++strings;
  if (strings == count) strings = fits(UINT64_MAX) ? UINT64_MAX : 0;
  json_ = reading(strings);
  doubts_.clear();
}

}  // namespace sluice
