#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/token.h"
#include "text/chat/conversation.h"

namespace sluice {

class Tokenizer;

// A piece of a reply. `text` is valid UTF-8 and never empty.
struct ReplyEvent {
  enum class Kind {
    Reasoning,
    Text,
    ToolCall,      // a call begins, and `text` is its whole name
    ToolArguments  // a call's pieces come right after it, and join into one JSON object unless it breaks off
  };
  Kind kind = Kind::Text;
  std::string text;
  int call = 0;  // ToolCall and ToolArguments: counts from 0

  bool operator==(const ReplyEvent&) const = default;
};

// The sum of a reply's events so far. Calls have no id: each API makes its own kind.
struct Reply {
  std::string reasoning;
  std::string content;
  std::vector<ToolCall> tool_calls;         // whole ones only
  std::optional<std::string> stop_string;   // the one that ended the reply
  std::optional<ToolCall> unfinished_call;  // begun and not ended, so its arguments are no JSON; never to be run

  bool operator==(const Reply&) const = default;
};

// Turns one sequence's generated tokens into events. How the text is split into tokens does not change their sum.
// Control tokens print nothing. Ending the sequence at an end-of-generation token is the engine's job.
class ReplyReader {
 public:
  virtual ~ReplyReader() = default;

  // May return nothing: text is held back while it could be part of a character, a tag or a stop string.
  virtual std::vector<ReplyEvent> read(Token token) = 0;

  // Call once after the last token, however the reply ended. Releases held text. An open call stays unfinished.
  virtual std::vector<ReplyEvent> finish() = 0;

  virtual const Reply& reply() const = 0;

  // How many of the tokens read so far were reasoning.
  virtual int reasoning_tokens() const = 0;

  // A stop string matched: cancel the sequence. Later tokens are ignored.
  bool stopped() const { return reply().stop_string.has_value(); }
};

// For completions without a template: every event is Text. The tokenizer must outlive the reader.
std::unique_ptr<ReplyReader> make_raw_reader(const Tokenizer& tokenizer, const std::vector<std::string>& stop_strings);

}  // namespace sluice
