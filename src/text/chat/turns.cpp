#include "text/chat/turns.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "base/error.h"
#include "text/chat/characters.h"
#include "text/chat/image_marks.h"
#include "text/chat/quotation.h"
#include "text/chat/template_values.h"
#include "text/chat/tools.h"
#include "text/jinja/json.h"

namespace sluice {
namespace {

using jinja::Origin;
using jinja::Text;

void append_paragraph(Text& text, const Text& more, std::string_view separator = "\n\n") {
  if (!text.empty() && !more.empty()) text.append(separator);
  text.append(more);
}

Text tagged(std::string_view tag, const Text& body) {
  Text text(fmt::format("<{}>\n", tag));
  text.append(body);
  text.append(fmt::format("\n</{}>", tag));
  return text;
}

Text tool_instructions(const std::vector<Tool>& tools, const CallFormat& format) {
  Text list;
  for (const Tool& tool : tools)
    append_paragraph(list, jinja::to_json(tool_value(tool, parameters_schema(tool))), "\n");
  Text text("# Tools\n\nYou can call these functions:\n");
  text.append(tagged("tools", list));
  text.append("\n\nTo call one, write its name and arguments in this form, and then wait for the result:\n");
  text.append(format.example);
  return text;
}

// The same id always gives the same letters, so that the prompt stays cached.
void shorten_id(std::string& id) {
  constexpr size_t kMistralIdLength = 9;
  constexpr std::string_view kLetters = "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";
  if (id.size() == kMistralIdLength && id.find_first_not_of(kLetters) == std::string::npos) return;
  uint64_t hash = 0xcbf29ce484222325;  // FNV-1a
  for (const uint8_t byte : id) hash = (hash ^ byte) * 0x100000001b3;
  for (id.clear(); id.size() < kMistralIdLength; hash /= kLetters.size()) id += kLetters[hash % kLetters.size()];
}

void shorten_ids(std::vector<Turn>& turns) {
  for (Turn& turn : turns) {
    if (turn.role == MessageRole::Tool) shorten_id(turn.call_id);
    for (ToolCall& call : turn.calls) shorten_id(call.id);
  }
}

std::vector<Turn> with_text_apart_from_calls(std::vector<Turn> turns, TextBesideCalls place) {
  std::vector<Turn> out;
  for (Turn& turn : turns) {
    if (!turn.calls.empty() && !turn.content.empty()) {
      Text text = std::exchange(turn.content, {});
      if (place == TextBesideCalls::OwnMessage) {
        out.push_back({MessageRole::Assistant, std::move(text)});
      } else {
        turn.reasoning.append(turn.reasoning.empty() ? "" : "\n\n").append(text.view());
      }
    }
    out.push_back(std::move(turn));
  }
  return out;
}

// One message with several calls becomes a message for each, followed by its result.
std::vector<Turn> with_single_calls(std::vector<Turn> turns) {
  std::vector<Turn> out;
  for (auto turn = turns.begin(); turn != turns.end();) {
    const std::vector<ToolCall> calls = std::exchange(turn->calls, {});
    out.push_back(std::move(*turn++));
    for (const ToolCall& call : calls) {
      if (&call != calls.data()) out.push_back({MessageRole::Assistant});
      out.back().calls = {call};
      if (turn != turns.end() && turn->role == MessageRole::Tool) out.push_back(std::move(*turn++));
    }
  }
  return out;
}

void give_to_user(Turn& result) {
  Text text(result.name.empty() ? "" : fmt::format("From the earlier call of {}:\n", result.name), Origin::Input);
  text.append(tagged("tool_response", result.content));
  result = {MessageRole::User, std::move(text)};
}

// A result is lone if the message before it has no call left for it: it has come late, or its call was trimmed away.
void give_lone_results_to_user(std::vector<Turn>& turns) {
  size_t open_calls = 0;
  for (Turn& turn : turns) {
    if (turn.role != MessageRole::Tool) {
      open_calls = turn.calls.size();
    } else if (open_calls > 0) {
      --open_calls;
    } else {
      give_to_user(turn);
    }
  }
}

// A later system message becomes the user's where it stands. Moving it to the top would void the cached prompt.
std::vector<Turn> with_system_fitted(std::vector<Turn> turns, const TemplateTraits& traits) {
  std::vector<Turn> out;
  bool last_was_system = false;
  for (Turn& turn : turns) {
    const bool system = turn.role == MessageRole::System;
    const bool leading = out.empty() || (out.size() == 1 && out[0].role == MessageRole::System);
    if (system && !(leading ? traits.first_system : traits.later_system)) turn.role = MessageRole::User;
    const bool joins = turn.role == MessageRole::User ? system || last_was_system : system && !traits.later_system;
    if (joins && !out.empty() && out.back().role == turn.role) {
      append_paragraph(out.back().content, turn.content);
    } else {
      out.push_back(std::move(turn));
    }
    last_was_system = system;
  }
  return out;
}

// Joins neighbours of one role, and puts an empty message where the other role is missing. Calls and results do not
// count.
std::vector<Turn> alternating(std::vector<Turn> turns) {
  std::vector<Turn> out;
  MessageRole previous = MessageRole::Assistant;
  for (Turn& turn : turns) {
    const bool counts = turn.role == MessageRole::User || (turn.role == MessageRole::Assistant && turn.calls.empty());
    if (counts && std::exchange(previous, turn.role) == turn.role) {
      if (!out.empty() && out.back().role == turn.role && out.back().calls.empty()) {
        append_paragraph(out.back().content, turn.content);
        continue;
      }
      out.push_back({turn.role == MessageRole::User ? MessageRole::Assistant : MessageRole::User});
    }
    out.push_back(std::move(turn));
  }
  return out;
}

// Clients may send reasoning back in an assistant's content: between its tags, or where the prompt had opened it,
// before a closing tag on a line of its own. Returns those tags.
std::vector<std::string> reasoning_tags_in(const ChatMessage& message, const ReplyFormat& format) {
  if (message.role != MessageRole::Assistant) return {};
  const std::string open = format.reasoning_open();
  const std::string close = format.reasoning_close();
  if (trim(message.content).starts_with(open)) return {open, close};
  const size_t end = message.content.find(close);
  if (end == std::string::npos || !message.reasoning.empty()) return {};
  const std::string_view before = std::string_view(message.content).substr(0, end);
  Quotation quotation;
  for (const char c : before) quotation.read(c);
  if (!before.ends_with('\n') || quotation.is_open() || contains(before, open)) return {};
  return {close};
}

// `images` counts those of earlier messages, and then these too.
Text content_of(const ChatMessage& message, const ReplyFormat& format, size_t& images) {
  Text text(message.is_error ? "Error: " : "");
  std::string_view rest = message.content;
  for (const ChatImage& image : message.images) {
    require(message.role == MessageRole::User || message.role == MessageRole::Tool,
            "{} is in a message that is neither the user's nor a tool's", image.file->name);
    const size_t before = image.offset - (message.content.size() - rest.size());
    require(before <= rest.size(), "the offset of {} is past the content, or before an earlier one", image.file->name);
    text.append(rest.substr(0, before), Origin::Input);
    append_image_mark(text, images++);
    rest.remove_prefix(before);
  }
  for (const std::string& tag : reasoning_tags_in(message, format)) {
    const size_t at = rest.find(tag);
    if (at == std::string_view::npos) break;
    text.append(rest.substr(0, at), Origin::Input);
    text.append(tag);
    rest.remove_prefix(at + tag.size());
  }
  text.append(rest, Origin::Input);
  return text;
}

// Some clients send each of a reply's calls, or the text after them, as a message of its own.
std::vector<Turn> with_replies_joined(std::vector<Turn> turns) {
  std::vector<Turn> out;
  for (Turn& turn : turns) {
    const bool is_prefill = &turn == &turns.back() && turn.calls.empty();
    if (turn.role != MessageRole::Assistant || is_prefill || out.empty() || out.back().calls.empty()) {
      out.push_back(std::move(turn));
      continue;
    }
    Turn& reply = out.back();
    append_paragraph(reply.content, turn.content);
    reply.reasoning.append(reply.reasoning.empty() || turn.reasoning.empty() ? "" : "\n\n").append(turn.reasoning);
    reply.calls.insert(reply.calls.end(), turn.calls.begin(), turn.calls.end());
  }
  return out;
}

// Puts the results among `answers` first, in the calls' order. One that answers none of them goes after those. A call
// without a result goes last too, or it would seem to have the next call's.
void order_round(std::vector<ToolCall>& calls, std::span<Turn> answers) {
  const auto is_result = [](const Turn& turn) { return turn.role == MessageRole::Tool; };
  const std::span results(answers.begin(), std::stable_partition(answers.begin(), answers.end(), is_result));
  std::unordered_set<std::string> answered;
  for (const Turn& result : results) answered.insert(result.call_id);
  std::stable_partition(calls.begin(), calls.end(), [&](const ToolCall& call) { return answered.contains(call.id); });

  std::multimap<std::string_view, size_t> ranks;  // of the calls that no result has claimed
  for (const ToolCall& call : calls) ranks.emplace(call.id, ranks.size());
  std::multimap<size_t, Turn> sorted;
  for (Turn& result : results) {
    const auto call = ranks.lower_bound(result.call_id);
    const bool found = call != ranks.end() && call->first == result.call_id;
    sorted.emplace(found ? ranks.extract(call).mapped() : SIZE_MAX, std::move(result));
  }
  auto place = results.begin();
  for (auto& [rank, result] : sorted) *place++ = std::move(result);
}

// A round lasts until the assistant speaks again. Its own ids come first, since some clients number each round anew.
void order_results(std::vector<Turn>& turns) {
  std::unordered_map<std::string, const Turn*> callers;  // the latest of each id
  for (auto turn = turns.begin(); turn != turns.end(); ++turn) {
    if (turn->calls.empty()) continue;
    for (const ToolCall& call : turn->calls) callers[call.id] = &*turn;
    const std::span answers(turn + 1, std::ranges::find(turn + 1, turns.end(), MessageRole::Assistant, &Turn::role));
    for (Turn& answer : answers) {
      const auto caller = callers.find(answer.call_id);
      const bool is_late = answer.role == MessageRole::Tool && caller != callers.end() && caller->second != &*turn;
      if (is_late) give_to_user(answer);  // or it would seem to answer a call of this round
    }
    order_round(turn->calls, answers);
  }
}

// An agent may trim its history down to calls and results. Qwen's templates take a message that is wholly in
// <tool_response> tags for a result too.
void add_missing_user(std::vector<Turn>& turns, const TemplateTraits& traits) {
  const auto asks = [](const Turn& turn) {
    const std::string_view text = trim(turn.content.view());
    return turn.role == MessageRole::User &&
           !(text.starts_with("<tool_response>") && text.ends_with("</tool_response>"));
  };

  const auto first = std::ranges::find_if(turns, [](const Turn& turn) { return turn.role != MessageRole::System; });
  const bool opens_with_call = first != turns.end() && !first->calls.empty();
  if ((traits.needs_user && std::ranges::none_of(turns, asks)) || (traits.needs_user_first && opens_with_call)) {
    turns.insert(first, {MessageRole::User});
  }
}

}  // namespace

std::vector<Turn> make_turns(std::span<const ChatMessage> messages, const ReplyFormat& format) {
  std::vector<Turn> turns;
  std::unordered_map<std::string_view, std::string_view> called;  // tool names by call id
  size_t images = 0;
  for (const ChatMessage& message : messages) {
    Turn turn{.role = message.role == MessageRole::Developer ? MessageRole::System : message.role,
              .content = content_of(message, format, images),
              .reasoning = message.reasoning,
              .name = message.name,
              .call_id = message.tool_call_id,
              .calls = message.tool_calls};

    for (const ToolCall& call : message.tool_calls)
      called[call.id] = call.name.size() <= kMaxToolName ? std::string_view(call.name) : "";
    if (turn.role == MessageRole::Tool && turn.name.empty()) turn.name = called[message.tool_call_id];
    turns.push_back(std::move(turn));
  }
  turns = with_replies_joined(std::move(turns));
  order_results(turns);
  return turns;
}

void describe_tools(std::vector<Turn>& turns, const std::vector<Tool>& tools, const CallFormat& format) {
  if (tools.empty()) return;
  if (turns.empty() || turns.front().role != MessageRole::System) turns.insert(turns.begin(), {MessageRole::System});
  append_paragraph(turns.front().content, tool_instructions(tools, format));
}

void spell_out_calls(std::vector<Turn>& turns) {
  std::vector<Turn> out;
  bool last_was_result = false;
  for (Turn& turn : turns) {
    for (const ToolCall& call : std::exchange(turn.calls, {})) {
      append_paragraph(turn.content, tagged("tool_call", call_json(call)), "\n");
    }
    const bool result = turn.role == MessageRole::Tool;
    if (!result) {
      out.push_back(std::move(turn));
    } else {
      if (!last_was_result) out.push_back({MessageRole::User});
      append_paragraph(out.back().content, tagged("tool_response", turn.content), "\n");
    }
    last_was_result = result;
  }
  turns = std::move(out);
}

void fit_turns(std::vector<Turn>& turns, const TemplateTraits& traits) {
  if (!traits.shows_lone_results) give_lone_results_to_user(turns);
  if (traits.needs_short_ids) shorten_ids(turns);
  if (traits.text_beside_calls != TextBesideCalls::Content) {
    turns = with_text_apart_from_calls(std::move(turns), traits.text_beside_calls);
  }
  if (!traits.several_calls) turns = with_single_calls(std::move(turns));
  turns = with_system_fitted(std::move(turns), traits);
  add_missing_user(turns, traits);
  if (traits.must_alternate) turns = alternating(std::move(turns));
  for (Turn& turn : turns) {
    const bool is_silent = turn.role == MessageRole::Assistant && turn.content.empty() && turn.calls.empty();
    if (is_silent && traits.needs_answer) turn.content.append(" ");
  }
}

}  // namespace sluice
