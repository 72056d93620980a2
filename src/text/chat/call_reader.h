#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "text/chat/json_translator.h"
#include "text/chat/reply.h"
#include "text/chat/reply_rules.h"
#include "text/chat/tagged_arguments.h"
#include "text/grammar/grammar.h"

namespace sluice {

// Adds text to the last event if that is of the same kind, and otherwise starts a new one.
void add_event(std::vector<ReplyEvent>& events, ReplyEvent::Kind kind, std::string_view text, int call = 0);

// Reads one block of calls, a byte at a time from its opener on. It takes only what the grammar of calls allows, so
// nothing is mended: a whole call names a tool and fits its schema.
class CallReader {
 public:
  enum class Status {
    Reading,
    Done,
    Failed,  // with this byte the text is no call, or no whole one
  };

  explicit CallReader(const ReplyRules& rules) : rules_(&rules), matcher_(rules.call_grammar) {}

  // The events' `call` is left for the caller to count.
  Status push(char c, std::vector<ReplyEvent>& events);

  bool announced() const { return announced_; }  // there has been an event
  bool in_arguments() const { return place_ == Place::Arguments && !name_; }
  bool is_whole() const;  // only closing markup is missing

  // When Done: the last bytes pushed, if they were not part of the block.
  const std::string& leftover() const { return held_; }
  std::string_view possible_value_end() const { return tagged_ ? tagged_->possible_end() : ""; }

  const grammar::Matcher& matcher() const { return matcher_; }
  bool takes(std::string_view bytes) const;

 private:
  enum class Place { Open, Head, Arguments, Close, Next };

  Status advance(std::vector<ReplyEvent>& events);
  bool read_arguments(std::vector<ReplyEvent>& events);
  MarkupMatch match_next() const;
  Status give_up() const;

  const ReplyRules* rules_;
  grammar::Matcher matcher_;
  Place place_ = Place::Open;
  std::string held_;
  std::optional<std::string_view> name_;  // until it is announced
  std::optional<JsonTranslator> translator_;
  std::optional<TaggedArguments> tagged_;
  bool announced_ = false;
};

}  // namespace sluice
