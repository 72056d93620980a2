#include "text/chat/reply_format.h"

#include <algorithm>
#include <initializer_list>
#include <string_view>
#include <utility>

#include "text/chat/characters.h"
#include "text/grammar/form.h"

namespace sluice {
namespace {

std::vector<Markup> parse_all(const Tokenizer& tokenizer, std::initializer_list<std::string_view> texts) {
  std::vector<Markup> markups;
  for (const std::string_view text : texts) markups.push_back(parse_markup(tokenizer, text));
  return markups;
}

bool begins_other_markup(const ReplyFormat& format, const Markup& start) {
  const auto begins = [&](const Markup& other) { return starts_with(other, start); };
  return !format.headers_like(start).empty() || std::ranges::any_of(format.text_closes, begins);
}

// Markup that an answer could also have, such as JSON's, opens a call only once it has named a tool.
Opener naming_opener(const CallFormat& calls, const Markup& open) {
  Markup markup = joined(open, first_pieces(calls.heads.front(), 2));
  if (calls.heads.front().size() == 1 && calls.notation != Notation::Tagged) {
    markup.push_back({.text = calls.notation == Notation::Keywords ? "(" : "{", .loose = true});
  }
  return {.markup = markup, .unmistakable = markup, .names_tool = true};
}

Opener opener_of(const ReplyFormat& format, const Markup& open) {
  const CallFormat& calls = *format.calls;
  for (size_t size = 1; size <= open.size(); ++size) {
    const Markup start = first_pieces(open, size);
    const bool whole = size == open.size();
    if (!start.back().is_tag() && !(whole && open.front().begins_tag())) continue;
    if (begins_other_markup(format, start)) continue;
    const bool word_follows = whole || (!open[size].loose && is_word_byte(open[size].text.front()));
    return {.markup = start, .unmistakable = start, .word_follows = word_follows};
  }
  Opener opener = naming_opener(calls, open);
  if (open.empty() || format.headers_like(open).empty()) return opener;
  return {.markup = open, .unmistakable = opener.markup, .word_follows = true};
}

void find_value_ends(MemberTags& members) {
  const std::string& name_gap = members.before_name.front().space;
  const std::string& close_gap = members.close.front().space;
  members.gaps = {"", " ", "\n", "\n\n"};
  for (const std::string& gap : {name_gap, close_gap}) {
    if (std::ranges::count(members.gaps, gap) == 0) members.gaps.push_back(gap);
  }
  members.value_ends.clear();
  const bool by_token =
      std::ranges::any_of(members.after_value, [](const Piece& piece) { return piece.token.has_value(); });
  for (const bool line_break : {true, false}) {
    if (line_break && !members.line_breaks) continue;
    const std::string closing = (line_break ? "\n" : "") + marked_text(members.after_value);
    if (by_token) {
      members.value_ends.push_back({closing, closing.size()});
      continue;
    }
    for (const std::string& gap : members.gaps) {
      for (const Markup* next : {&members.before_name, &members.close}) {
        members.value_ends.push_back({.text = closing + gap + marked_text(*next),
                                      .closing_size = closing.size() + gap.size(),
                                      .crowded = !line_break && !contains(gap, "\n"),
                                      .usual = line_break == members.line_breaks && gap == next->front().space});
      }
    }
  }
}

void collect_tags(ReplyFormat& format) {
  const auto add = [&](const Markup& markup) {
    for (Piece piece : markup) {
      if (!piece.token) continue;
      piece.text.erase(0, piece.text.find(grammar::kTagMark));  // white space, in exact markup
      if (std::ranges::count(format.tags, piece) == 0) format.tags.push_back(piece);
    }
  };
  for (const auto* list :
       {&format.reasoning_opens, &format.reasoning_closes, &format.text_opens, &format.text_closes, &format.fillers}) {
    std::ranges::for_each(*list, add);
  }
  if (!format.calls) return;
  const CallFormat& calls = *format.calls;
  const MemberTags& members = calls.members;
  for (const auto* list : {&calls.opens, &calls.heads, &calls.closes, &members.before_value}) {
    std::ranges::for_each(*list, add);
  }
  for (const Markup* markup : {&calls.next_open, &calls.last_close, &calls.quote, &members.before_name,
                               &members.before_text, &members.after_value, &members.close}) {
    add(*markup);
  }
}

}  // namespace

std::vector<Markup> ReplyFormat::headers_like(const Markup& start) const {
  std::vector<Markup> headers = reasoning_opens;
  for (const auto* more : {&text_opens, &fillers}) headers.insert(headers.end(), more->begin(), more->end());
  std::erase_if(headers, [&](const Markup& header) { return !starts_with(header, start); });
  return headers;
}

void complete_format(ReplyFormat& format) {
  collect_tags(format);
  if (!format.calls) return;
  CallFormat& calls = *format.calls;
  if (calls.notation == Notation::Tagged) find_value_ends(calls.members);
  if (!calls.openers.empty()) return;
  for (size_t index = 0; index < calls.opens.size(); ++index) {
    const Markup& open = calls.opens[index];
    calls.openers.push_back(index == 0 ? opener_of(format, open) : naming_opener(calls, open));
  }
}

// <|channel|>analysis<|message|>REASONING<|end|><|start|>assistant<|channel|>final<|message|>TEXT
// A message with a recipient, before or after its channel, is a call.
ReplyFormat harmony_format(const Tokenizer& tokenizer) {
  const auto all = [&](std::initializer_list<std::string_view> texts) { return parse_all(tokenizer, texts); };
  CallFormat calls{
      .opens = all({"<|channel|>commentary to=functions.", " to=functions.", "<|channel|>analysis to=functions.",
                    "<|channel|>commentary to=", " to=", "<|channel|>analysis to="}),
      .heads = all({"{name} <|constrain|> json<|message|>", "{name} json<|message|>", "{name}<|message|>",
                    "{name}<|channel|>commentary <|constrain|> json<|message|>",
                    "{name}<|channel|>commentary json<|message|>", "{name}<|channel|>commentary<|message|>"}),
      .closes = {Markup()},
      .several = false,
      .example = "a message to=functions.NAME on the commentary channel, which holds the arguments as JSON"};
  // A call opens before "functions.", since the models also address tools of their training, such as container.exec.
  const size_t ways = calls.opens.size() / 2;
  for (size_t way = 0; way < ways; ++way) {
    calls.openers.push_back(
        {.markup = calls.opens[ways + way], .unmistakable = calls.opens[way], .word_follows = true});
  }
  ReplyFormat format{
      .reasons = true,
      .reasoning_opens = all({"<|channel|>analysis<|message|>", "<|channel|>analysis{any}<|message|>",
                              "<|channel|>analysis", "<|channel|>analysis to=assistant<|message|>"}),
      .reasoning_closes = all({"<|end|>", "<|start|>assistant"}),
      .after_reasoning = parse_markup(tokenizer, "<|start|>assistant"),
      .text_opens = all({"<|channel|>final<|message|>", "<|channel|>{any}<|message|>", "<|message|>",
                         "<|channel|>final", "<|channel|>final <|constrain|>json", "<|channel|>commentary",
                         "<|channel|>commentary to=user<|message|>", "<|channel|>commentary to=assistant<|message|>"}),
      .text_closes = all({"<|end|>", "<|start|>assistant"}),
      .fillers = all({"<|end|>", "<|start|>assistant", "<|call|>", "to=assistant", "to=user"}),
      .calls = std::move(calls)};
  complete_format(format);
  return format;
}

ReplyFormat with_stand_in_calls(const Tokenizer& tokenizer, ReplyFormat format) {
  format.calls = {
      .opens = parse_all(tokenizer, {"<tool_call>\n{\"name\": \""}),
      .heads = parse_all(tokenizer, {R"({name}", "arguments":)"}),
      .closes = parse_all(tokenizer, {"}\n</tool_call>"}),
      .example = "<tool_call>\n{\"name\": <function-name>, \"arguments\": <arguments-object>}\n</tool_call>"};
  complete_format(format);
  return format;
}

}  // namespace sluice
