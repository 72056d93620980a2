#include "text/chat/content_parser.h"

#include <algorithm>
#include <utility>

#include "text/chat/characters.h"

namespace sluice {

namespace {

using Kind = ReplyEvent::Kind;

bool is_among(std::string_view tag, const std::vector<std::string_view>& tags) {
  return std::ranges::count(tags, tag) > 0;
}

bool starts_any(std::string_view start, const std::vector<std::string_view>& tags) {
  return std::ranges::any_of(tags, [&](std::string_view tag) { return tag.starts_with(start); });
}

}  // namespace

void add_event(std::vector<ReplyEvent>& events, Kind kind, std::string_view text, int call) {
  if (text.empty()) return;
  if (!events.empty() && events.back().kind == kind && events.back().call == call) {
    events.back().text += text;
  } else {
    events.push_back({kind, std::string(text), call});
  }
}

void ContentParser::push(std::string_view bytes, std::vector<ReplyEvent>& events) {
  if (rules_.tools.empty()) return add_event(events, Kind::Text, bytes);
  read_again(bytes);
  drain(events);
}

void ContentParser::finish(std::vector<ReplyEvent>& events) {
  while (in_call_) {
    report(call_ ? call_->finish() : CallParser::Status::Rejected, events);
    drain(events);
  }
  if (!may_close_call()) release(held_.size(), events);
}

void ContentParser::read_again(std::string_view bytes) { unread_.append(bytes.rbegin(), bytes.rend()); }

void ContentParser::drain(std::vector<ReplyEvent>& events) {
  while (!unread_.empty()) {
    const char c = unread_.back();
    unread_.pop_back();
    in_call_ ? read_call(c, events) : read_text(c, events);
  }
}

bool ContentParser::reads(std::string_view tag) const {
  return opens_call(tag) || (in_call_ && is_among(tag, syntax_.inner_tags)) ||
         ((in_call_ || after_call_) && is_among(tag, syntax_.closers));
}

bool ContentParser::may_open_call(std::string_view start) const {
  return !rules_.tools.empty() && starts_any(start, syntax_.openers);
}

bool ContentParser::opens_call(std::string_view tag) const {
  return !rules_.tools.empty() && is_among(tag, syntax_.openers);
}

bool ContentParser::may_close_call() const {
  return after_call_ && (held_.empty() || starts_any(held_, syntax_.closers));
}

bool ContentParser::may_start_tag() const {
  return may_open_call(held_) || may_close_call() ||
         (rules_.call_format == CallFormat::QwenXml && kFunctionOpen.starts_with(held_));
}

void ContentParser::read_text(char c, std::vector<ReplyEvent>& events) {
  if (held_.empty() && is_json_space(c)) {
    space_ += c;
    return;
  }
  if (held_.empty() && after_call_ && is_one_of(c, "};,")) return;
  held_ += c;
  const bool untagged_json = after_call_ || (rules_.call_format == CallFormat::Llama3 && !seen_text_);
  if (held_ == "{" && untagged_json) {
    in_call_ = true;
    call_ = make_json_call_parser(rules_, true);
    call_->push(c);
  } else if (!may_start_tag()) {
    release(1, events);
  } else if (held_ == kFunctionOpen) {
    in_call_ = true;
    call_ = make_xml_call_parser(rules_, true);
    for (const char byte : held_) call_->push(byte);
  } else if (opens_call(held_)) {
    in_call_ = true;
    expects_close_ = !syntax_.closers.empty() && rules_.call_format != CallFormat::MistralList;
  } else if (is_among(held_, syntax_.closers)) {
    held_.clear();
    space_.clear();
    expects_close_ = false;
  }
}

// Inside <tool_call> either format is taken, whichever the template taught: models mix them up.
std::unique_ptr<CallParser> ContentParser::parser_for(char first) const {
  switch (rules_.call_format) {
    case CallFormat::Gemma:
    case CallFormat::DeepSeekV3:
    case CallFormat::DeepSeekV31:
    case CallFormat::Mistral:
      if (first != '{') return make_headed_call_parser(rules_);
      break;
    case CallFormat::Glm:
      if (first != '{') return make_glm_call_parser(rules_);
      break;
    default:
      if (first == '<') return make_xml_call_parser(rules_, false);
  }
  return make_json_call_parser(rules_, false);
}

void ContentParser::read_call(char c, std::vector<ReplyEvent>& events) {
  if (!announced_) held_ += c;
  if (!call_ && (is_json_space(c) || (c == '[' && rules_.call_format == CallFormat::MistralList))) return;
  if (!call_) call_ = parser_for(c);
  report(call_->push(c), events);
}

// The first `size` held bytes are text after all. The others are read again.
void ContentParser::release(size_t size, std::vector<ReplyEvent>& events) {
  add_event(events, Kind::Text, std::exchange(space_, {}) + held_.substr(0, size));
  read_again(std::exchange(held_, {}).substr(size));
  seen_text_ = true;
  after_call_ = false;
  expects_close_ = false;
}

void ContentParser::report(CallParser::Status status, std::vector<ReplyEvent>& events) {
  if (status == CallParser::Status::Rejected) {
    release(1, events);
  } else if (!call_->name.empty()) {
    if (!std::exchange(announced_, true)) add_event(events, Kind::ToolCall, call_->name, calls_);
    add_event(events, Kind::ToolArguments, std::exchange(call_->arguments, {}), calls_);
    held_.clear();
    space_.clear();
  }
  if (status == CallParser::Status::Reading) return;
  if (status == CallParser::Status::Done) {
    read_again(call_->unused);
    ++calls_;
    after_call_ = true;
  }
  call_.reset();
  in_call_ = false;
  announced_ = false;
}

}  // namespace sluice
