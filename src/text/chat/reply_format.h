#pragma once

// How a model writes its replies. This one description drives both the parser and the grammar.
// format_learner.h finds it from the chat template.

#include <optional>
#include <string>
#include <vector>

#include "text/chat/markup.h"

namespace sluice {

enum class Notation {
  Json,      // {"a": "text"}
  RawJson,   // {a:<|"|>text<|"|>}
  Keywords,  // (a='text')
  Tagged,    // <parameter=a>text</parameter>
};

// Tagged arguments are `before_name KEY before_text VALUE after_value` for each member, then `close`.
// A string is raw text, and any other value is JSON.
struct MemberTags {
  // Raw text may hold its own closing tag. So unless that is a token, a value ends only where the next tag follows.
  struct ValueEnd {
    std::string text;
    size_t closing_size = 0;  // of the part that is not the next tag
    bool crowded = false;     // it has no line break, so it does not end a value that began with one
    bool usual = false;       // the template writes it
  };

  Markup before_name;
  Markup before_text;
  std::vector<Markup> before_value;  // in place of before_text, where the template marks the values that are no strings
  Markup after_value;
  Markup close;
  bool line_breaks = false;  // one on each side of a value belongs to the tags
  bool cdata = false;        // a string may stand in XML's CDATA section

  // Set by complete_format.
  std::vector<std::string> gaps;  // the white space that may stand between members
  std::vector<ValueEnd> value_ends;
};

// The start of a call, by which the parser knows that one has opened.
struct Opener {
  Markup markup;
  Markup unmistakable;        // the same, or a longer one if other markup begins alike
  bool names_tool = false;    // otherwise it may yet turn out to be a tag that prose mentions
  bool word_follows = false;  // with no space before it
};

// A block of calls is `open head ARGUMENTS close`, and if there is a next_open, then `next_open head ARGUMENTS close`
// for each further call, and last_close. Each list holds alternatives, the template's own first.
struct CallFormat {
  std::vector<Markup> opens;
  std::vector<Markup> heads;  // each begins with the tool's name
  std::vector<Markup> closes;
  Markup next_open;
  Markup last_close;
  bool several = true;  // a reply may have more than one call
  Markup separator;     // between blocks

  Notation notation = Notation::Json;
  Markup quote;  // RawJson
  MemberTags members;

  std::string example;  // for a prompt whose tools sluice describes itself
  std::vector<Opener> openers;
};

// A reply is reasoning, text and blocks of calls, each between its own markup.
struct ReplyFormat {
  bool reasons = false;  // the template knows of reasoning
  std::vector<Markup> reasoning_opens;
  std::vector<Markup> reasoning_closes;
  Markup after_reasoning;
  std::vector<Markup> text_opens;
  std::vector<Markup> text_closes;
  std::vector<Markup> fillers;  // these mean nothing between the parts
  std::optional<CallFormat> calls;
  std::vector<Piece> tags;  // all that are tokens; set by complete_format

  // The reply is a series of messages, each with a header that says what it is, as gpt-oss's.
  bool has_headers() const { return !text_opens.empty(); }
  std::string reasoning_open() const { return plain_text(reasoning_opens.front()); }
  std::string reasoning_close() const { return plain_text(reasoning_closes.front()); }
  // The headers that begin as a call does, such as "to=user" beside "to=NAME".
  std::vector<Markup> headers_like(const Markup& start) const;
};

// Derives what follows from the markup: openers, the ends of values, and the list of tags.
void complete_format(ReplyFormat& format);

// gpt-oss's. Its models write headers in more ways than its template shows.
ReplyFormat harmony_format(const Tokenizer& tokenizer);

// Hermes's calls, which stand in where a template has none that sluice can learn.
ReplyFormat with_stand_in_calls(const Tokenizer& tokenizer, ReplyFormat format);

}  // namespace sluice
