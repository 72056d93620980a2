#include "text/chat/turn_fitting.h"

#include <algorithm>
#include <utility>

#include "text/chat/characters.h"
#include "text/chat/template_values.h"
#include "text/chat/tools.h"
#include "text/chat/turns.h"
#include "text/jinja/json.h"

namespace sluice {
namespace {

using jinja::Text;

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

// An agent may trim its history down to calls and results. Qwen's templates take a message that is wholly in
// <tool_response> tags for a result too.
void add_missing_user(std::vector<Turn>& turns, const TemplateTraits& traits) {
  const auto asks = [](const Turn& turn) {
    const std::string_view text = trim_spaces(turn.content.view());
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
