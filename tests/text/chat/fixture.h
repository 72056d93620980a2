#pragma once

#include <gmock/gmock.h>

#include <algorithm>
#include <ostream>
#include <string>
#include <vector>

#include "base/error.h"
#include "base/log.h"
#include "text/chat/codec.h"
#include "text/tokenizer/tiny_tokenizer.h"

namespace sluice {

inline void PrintTo(const ToolCall& call, std::ostream* out) { *out << call.name << call.arguments; }  // NOLINT
inline void PrintTo(const ReplyEvent& event, std::ostream* out) {                                      // NOLINT
  *out << static_cast<int>(event.kind) << '/' << event.call << ':' << event.text;
}
inline void PrintTo(const Reply& reply, std::ostream* out) {  // NOLINT
  *out << "reasoning [" << reply.reasoning << "] content [" << reply.content << "] calls "
       << testing::PrintToString(reply.tool_calls) << " stop " << reply.stop_string.value_or("-") << " unfinished "
       << testing::PrintToString(reply.unfinished_call);
}

const std::string kMessages =
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}";
const std::string kChatMl = kMessages + "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";
// The model may open its reasoning, unless the template closes it.
const std::string kMayThink = kChatMl + "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}";
const std::string kAlwaysThinks = kChatMl + "{% if add_generation_prompt %}<think>\n{% endif %}";

// `call` renders the call `c`. The calls of one message stand between `before` and `after`.
inline std::string with_tools(const std::string& call, const std::string& before = "", const std::string& after = "") {
  return "{{ tools|tojson if tools }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
         "{% if m.tool_calls %}" +
         before + "{% for c in m.tool_calls|map(attribute='function') %}" + call + "{% endfor %}" + after +
         "{% endif %}<|im_end|>\n{% endfor %}"
         "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";
}
const std::string kHermes = with_tools("<tool_call>{{ c|tojson }}</tool_call>");
const std::string kLlama3 = with_tools("{{ {'name': c.name, 'parameters': c.arguments}|tojson }}");
const std::string kQwenXml = with_tools(
    "<tool_call><function={{ c.name }}>{% for k, v in c.arguments|items %}<parameter={{ k }}>{{ v }}</parameter>"
    "{% endfor %}</function></tool_call>");

const Tool kTool = {"f", "Does things", R"({"type": "object", "$defs": {"Flag": {"type": "boolean"}}, "properties": {
    "s": {"type": "string"}, "a": {"type": "string"}, "b": {"type": "string"}, "n": {"type": "integer"},
    "flag": {"$ref": "#/$defs/Flag"}, "list": {"type": "array"}, "level": {"enum": ["1", "2"]},
    "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]}}})"};

inline ChatMessage user(std::string text) { return {MessageRole::User, std::move(text)}; }
inline ChatMessage assistant(std::string text) { return {MessageRole::Assistant, std::move(text)}; }
inline Conversation hi() { return {.messages = {user("hi")}}; }
inline Conversation hi_with_tools() { return {.messages = {user("hi")}, .tools = {kTool}}; }

// Bytes, ChatML's tokens, tags of the given kind, and `pieces`.
inline Tokenizer make_tokenizer(const std::vector<std::string>& pieces = {}, TokenKind tags = TokenKind::UserDefined,
                                bool adds_bos = false) {
  TokenizerSpec spec = byte_level_spec();
  spec.bos = add_token(spec, "<s>", TokenKind::Control);
  if (adds_bos) spec.prefix = {*spec.bos};
  add_token(spec, "<|im_start|>", TokenKind::Control);
  spec.eos = add_token(spec, "<|im_end|>", TokenKind::Control);
  for (const char* tag : {"<think>", "</think>", "<tool_call>", "</tool_call>"}) add_token(spec, tag, tags);
  for (const std::string& piece : pieces) {
    if (piece.size() > 1) add_token(spec, spell_bytes(piece));
  }
  return Tokenizer(std::move(spec));
}

inline Token token_of(const Tokenizer& tokenizer, std::string_view piece) { return tokenizer.find(piece).value_or(-1); }

template <class Action>
std::string error_of(Action action) {
  try {
    action();
  } catch (const Error& error) {
    return error.what();
  }
  return "no error";
}

// Keeps warnings off the test's output, and for it to check.
class ChatTest : public testing::Test {
 protected:
  void SetUp() override {
    log::set_sink([this](log::Level, std::string_view line) { warnings.emplace_back(line); });
  }
  void TearDown() override { log::set_sink({}); }

  std::vector<std::string> warnings;
};

}  // namespace sluice
