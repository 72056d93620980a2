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

namespace sluice {
namespace {

using jinja::Origin;
using jinja::Text;

// Clients may send reasoning back in an assistant's content: between its tags, or where the prompt had opened it,
// before a closing tag on a line of its own. Returns those tags.
std::vector<std::string> reasoning_tags_in(const ChatMessage& message, const ReplyFormat& format) {
  if (message.role != MessageRole::Assistant) return {};
  const std::string open = format.reasoning_open();
  const std::string close = format.reasoning_close();
  if (trim_spaces(message.content).starts_with(open)) return {open, close};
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
      const bool is_late = answer.role == MessageRole::Tool && !answer.call_id.empty() && caller != callers.end() &&
                           caller->second != &*turn;
      if (is_late) give_to_user(answer);  // or it would seem to answer a call of this round
    }
    order_round(turn->calls, answers);
  }
}

}  // namespace

void append_paragraph(Text& text, const Text& more, std::string_view separator) {
  if (!text.empty() && !more.empty()) text.append(separator);
  text.append(more);
}

Text tagged(std::string_view tag, const Text& body) {
  Text text(fmt::format("<{}>\n", tag));
  text.append(body);
  text.append(fmt::format("\n</{}>", tag));
  return text;
}

void give_to_user(Turn& result) {
  Text text(result.name.empty() ? "" : fmt::format("From the earlier call of {}:\n", result.name), Origin::Input);
  text.append(tagged("tool_response", result.content));
  result = {MessageRole::User, std::move(text)};
}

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

}  // namespace sluice
