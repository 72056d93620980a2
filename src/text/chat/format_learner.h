#pragma once

// Learns how a model writes its replies, from what its chat template makes of a few sample turns.

#include <string>
#include <string_view>

#include "text/chat/reply_format.h"

namespace sluice {

// The words of the samples. The markup is whatever a template writes between them.
namespace sample {
constexpr std::string_view kUser = "probe_user";
constexpr std::string_view kText = "probe_text";
constexpr std::string_view kReasoning = "probe_reasoning";
constexpr std::string_view kTool = "probe_tool";
constexpr std::string_view kIds[] = {"probe0001", "probe0002"};
constexpr std::string_view kArguments = R"({"probe_key":"probe_first","probe_more":4242,"probe_most":"probe_last"})";
constexpr std::string_view kSchema = R"({"type":"object","properties":{"probe_key":{"type":"string","description":"d"},
    "probe_more":{"type":"integer","description":"d"},"probe_most":{"type":"string","description":"d"}}})";
}  // namespace sample

// The user's message and one assistant message, rendered with reasoning on. Each is empty if the template refuses it.
struct SampleTurns {
  std::string prompt;        // no assistant message, but the generation prompt
  std::string brief_prompt;  // the same with reasoning off
  std::string text;
  std::string reasoning_and_text;
  std::string call;
  std::string two_calls;
  std::string text_and_call;
  std::string reasoning_and_call;
};

// Whether a rendering shows the sample call in a shape that can be learned.
bool shows_known_call(const Tokenizer& tokenizer, std::string_view rendering);

// Many templates never render reasoning, so their `source` is also searched for the usual tags.
ReplyFormat learn_format(const Tokenizer& tokenizer, std::string_view source, SampleTurns turns);

}  // namespace sluice
