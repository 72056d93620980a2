#include "text/chat/call_reader.h"

#include <utility>

#include "text/chat/characters.h"

namespace sluice {

void add_event(std::vector<ReplyEvent>& events, ReplyEvent::Kind kind, std::string_view text, int call) {
  if (text.empty()) return;
  if (!events.empty() && events.back().kind == kind && events.back().call == call) {
    events.back().text += text;
  } else {
    events.push_back({kind, std::string(text), call});
  }
}

bool CallReader::takes(std::string_view bytes) const {
  grammar::Matcher copy = matcher_;
  return copy.accept(bytes);
}

bool CallReader::is_whole() const {
  if (place_ != Place::Next) return place_ == Place::Close;
  return held_.empty() || match_markup(rules_->format->calls->last_close, held_).may_grow;
}

CallReader::Status CallReader::push(char c, std::vector<ReplyEvent>& events) {
  held_ += c;
  return matcher_.accept(std::string_view(&c, 1)) ? advance(events) : give_up();
}

// Without a guide, a model may leave out the markup after a call.
CallReader::Status CallReader::give_up() const {
  return place_ == Place::Close || place_ == Place::Next ? Status::Done : Status::Failed;
}

MarkupMatch CallReader::match_next() const {
  const CallFormat& format = *rules_->format->calls;
  if (place_ == Place::Open) return match_any(format.opens, held_);
  if (place_ == Place::Head) return match_any(format.heads, held_, rules_->tool_names);
  return place_ == Place::Close ? match_any(format.closes, held_) : match_markup(format.next_open, held_);
}

CallReader::Status CallReader::advance(std::vector<ReplyEvent>& events) {
  const CallFormat& format = *rules_->format->calls;
  while (true) {
    if (place_ == Place::Arguments && !read_arguments(events)) {
      return (tagged_ ? tagged_->too_deep() : translator_->too_deep()) ? Status::Failed : Status::Reading;
    }
    while (!held_.empty() && is_json_space(held_.front())) held_.erase(0, 1);
    if (place_ == Place::Next && !format.last_close.empty() && match_markup(format.last_close, held_).size) {
      held_.clear();
      return Status::Done;
    }
    const MarkupMatch match = match_next();
    if (match.may_grow) return Status::Reading;
    // The grammar also allows the headers that begin as a call does, and is followed to their end.
    if (!match.size) return !announced_ && matcher_.complete() ? Status::Failed : Status::Reading;
    held_.erase(0, *match.size);
    if (place_ == Place::Head) {
      name_ = match.name;
      place_ = Place::Arguments;
    } else if (place_ != Place::Close) {
      place_ = Place::Head;
    } else if (format.next_open.empty()) {
      return Status::Done;
    } else {
      place_ = Place::Next;
    }
  }
}

// Returns whether they have ended.
bool CallReader::read_arguments(std::vector<ReplyEvent>& events) {
  const CallFormat& format = *rules_->format->calls;
  std::string json;
  if (!tagged_ && format.notation == Notation::Tagged) {
    tagged_.emplace(*rules_, *name_, json);
  } else if (!tagged_ && !translator_) {
    translator_.emplace(format.notation, format.quote.empty() ? "" : std::string_view(format.quote.front().text));
  }
  const auto done = [&] { return tagged_ ? tagged_->done() : translator_->done(); };
  for (; !held_.empty() && !done(); held_.erase(0, 1)) {
    tagged_ ? tagged_->push(held_.front(), matcher_, json) : translator_->push(held_.front(), json);
  }
  // A client could take a name without arguments for a whole call, so the name waits for the opening brace.
  if (name_ && !json.empty()) {
    events.push_back({ReplyEvent::Kind::ToolCall, std::string(*std::exchange(name_, {}))});
    announced_ = true;
  }
  add_event(events, ReplyEvent::Kind::ToolArguments, json);
  if (!done()) return false;
  tagged_.reset();
  translator_.reset();
  place_ = Place::Close;
  return true;
}

}  // namespace sluice
