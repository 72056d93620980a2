#pragma once

// A scripted model, and a template for each shape of call.

#include <map>
#include <optional>
#include <random>
#include <span>
#include <string>
#include <vector>

#include "text/chat/fixture.h"
#include "text/jinja/json.h"
#include "text/stream/utf8_repairer.h"

namespace sluice {

const std::string kEachMember = "{% for k, v in c.arguments|items %}";
const std::string kRawValue = "{{ v if v is string else v|tojson }}";

const std::string kHarmony = with_tools(" to=functions.{{ c.name }}<|message|>{{ c.arguments|tojson }}");
const std::string kGemma = with_tools(
                               "<|tool_call>call:{{ c.name }}{ {%- for k, v in c.arguments|items %}{{ k }}:"
                               "{{ '<|\"|>' + v + '<|\"|>' if v is string else v }}{{ ',' if not loop.last }}"
                               "{% endfor %}}<tool_call|>") +
                           "{# <|channel>thought #}";
const std::string kDeepSeek = with_tools("<|call_begin|>{{ c.name }}<|sep|>{{ c.arguments|tojson }}<|call_end|>",
                                         "<|calls_begin|>", "<|calls_end|>");
const std::string kMistral = with_tools("[TOOL_CALLS]{{ c.name }}[CALL_ID]123456789[ARGS]{{ c.arguments|tojson }}");
const std::string kMistralList = with_tools("{{ c|tojson }}{{ ', ' if not loop.last }}", "[TOOL_CALLS][", "]");
const std::string kGlm = with_tools("<tool_call>{{ c.name }}" + kEachMember + "<arg_key>{{ k }}</arg_key><arg_value>" +
                                    kRawValue + "</arg_value>{% endfor %}</tool_call>");
const std::string kInvoke = with_tools("<invoke name=\"{{ c.name }}\">\n" + kEachMember +
                                           "<arg name=\"{{ k }}\" string=\"{{ v is string|lower }}\">" + kRawValue +
                                           "</arg>\n{% endfor %}</invoke>\n",
                                       "<calls>\n", "</calls>");
const std::string kPython = with_tools("{{ c.name }}(" + kEachMember +
                                           "{{ k }}={{ v|tojson }}{{ ', ' if not loop.last }}{% endfor %})"
                                           "{{ ', ' if not loop.last }}",
                                       "<|calls_begin|>[", "]<|calls_end|>");

const std::vector<std::string> kTags = {
    "<think>",         "</think>",     "<tool_call>",    "</tool_call>", "<|start|>",  "<|channel|>",
    "<|constrain|>",   "<|message|>",  "<|end|>",        "<|channel>",   "<channel|>", "<|tool_call>",
    "<tool_call|>",    "<|\"|>",       "<|call_begin|>", "<|call_end|>", "<|sep|>",    "<|calls_end|>",
    "<|calls_begin|>", "[TOOL_CALLS]", "[CALL_ID]",      "[ARGS]",       "<arg_key>",  "</arg_key>",
    "<arg_value>",     "</arg_value>"};

// Bytes, a few words, `tags` as tokens of the given kind, and the tokens that end a reply.
inline Tokenizer make_vocabulary(TokenKind kind, const std::vector<std::string>& tags = kTags,
                                 const std::vector<std::string>& ends = {"<|im_end|>", "<|return|>", "<|call|>"}) {
  TokenizerSpec spec = byte_level_spec({"to", "an", "ana", "anal", "analy", "analys", "analysi", "analysis", "</"});
  for (const std::string& tag : tags) add_token(spec, tag, kind);
  for (const std::string& end : ends) spec.end_tokens.push_back(add_token(spec, end, TokenKind::Control));
  spec.bos = add_token(spec, "<s>", TokenKind::Control);
  spec.eos = add_token(spec, "<|the_end|>", TokenKind::Control);
  return Tokenizer(std::move(spec));
}

inline jinja::Value parse(std::string_view json) { return jinja::parse_json(json, {}).value_or(jinja::Value()); }

inline Reply calls_f(std::string arguments, std::string reasoning = "", std::string content = "") {
  return {std::move(reasoning), std::move(content), {{"", "f", std::move(arguments)}}};
}

// Also checks what every reply promises.
inline void add_events(const std::vector<ReplyEvent>& events, Reply& sum) {
  using Kind = ReplyEvent::Kind;
  for (const ReplyEvent& event : events) {
    EXPECT_TRUE(!event.text.empty() && event.text == repair_utf8(event.text)) << event.text;
    if (event.kind == Kind::Reasoning) sum.reasoning += event.text;
    if (event.kind == Kind::Text) sum.content += event.text;
    if (event.kind == Kind::ToolCall) sum.tool_calls.push_back({.name = event.text});
    if (event.kind == Kind::ToolArguments) sum.tool_calls.at(event.call).arguments += event.text;
  }
}

inline void expect_sum(Reply sum, const Reply& reply) {
  if (!sum.tool_calls.empty() && !parse(sum.tool_calls.back().arguments).is_dict()) {
    sum.unfinished_call = sum.tool_calls.back();
    sum.tool_calls.pop_back();
  }
  for (const ToolCall& call : sum.tool_calls) EXPECT_TRUE(parse(call.arguments).is_dict()) << call.arguments;
  sum.stop_string = reply.stop_string;
  EXPECT_EQ(sum, reply);
}

class SpeakerTest : public ChatTest {
 protected:
  // A model that says each of `wishes` if it is allowed to. Then it ends if it may, and otherwise draws at random.
  Reply generate(const ChatCodec& codec, const Conversation& conversation, std::span<const Token> wishes) {
    const ChatPrompt prompt = codec.encode(conversation);
    std::unique_ptr<TokenGuide> guide = codec.make_guide(prompt);
    const auto reader = codec.make_reader(prompt);
    Reply sum;
    overruled.reset();
    for (size_t step = 0; step < limit; ++step) {
      Token token = step < wishes.size() ? wishes[step] : *tokenizer.eos();
      if (guide && !guide->allows(token)) {
        if (!overruled) overruled = tokenizer.decode(wishes.first(std::min(step + 1, wishes.size())));
        token = draw(*guide);
      }
      if (tokenizer.ends_generation(token)) break;
      if (guide) guide = guide->clone();
      if (guide) guide->accept(token);
      add_events(reader->read(token), sum);
    }
    add_events(reader->finish(), sum);
    expect_sum(sum, reader->reply());
    return reader->reply();
  }

  Reply generate(const std::string& source, const Conversation& conversation, const std::string& wishes = "") {
    return generate(ChatCodec(tokenizer, {source}), conversation, spell(wishes));
  }

  // The model is never overruled, and the reply is the same whatever kind of token a tag is, or if there is none.
  Reply say(const std::string& source, const std::string& text, const Conversation& conversation = hi_with_tools()) {
    static const Tokenizer kVocabularies[] = {make_vocabulary(TokenKind::Control),
                                              make_vocabulary(TokenKind::UserDefined),
                                              make_vocabulary(TokenKind::Control, {})};
    static std::map<std::pair<std::string, size_t>, ChatCodec> codecs;  // they keep their grammars
    const Tokenizer own = tokenizer;
    std::vector<Reply> replies;
    for (const Tokenizer& vocabulary : kVocabularies) {
      tokenizer = vocabulary;
      const auto codec = codecs.try_emplace({source, replies.size()}, vocabulary, ChatTemplates{source}).first;
      replies.push_back(generate(codec->second, conversation, spell(text)));
      EXPECT_EQ(overruled, std::nullopt);
      EXPECT_EQ(replies.back(), replies.front()) << "with vocabulary " << replies.size();
    }
    tokenizer = own;
    return replies.front();
  }

  // Text between « and » comes a byte at a time, whatever it spells.
  std::vector<Token> spell(std::string_view text) const {
    constexpr std::string_view kOpen = "«";
    const size_t open = text.find(kOpen);
    std::vector<Token> tokens = tokenizer.encode(text.substr(0, open));
    if (open == std::string_view::npos) return tokens;
    const size_t close = text.find("»");
    for (const uint8_t byte : text.substr(open + kOpen.size(), close - open - kOpen.size())) tokens.push_back(byte);
    for (const Token token : spell(text.substr(close + kOpen.size()))) tokens.push_back(token);
    return tokens;
  }

  Tokenizer tokenizer = make_vocabulary(TokenKind::Control);
  std::mt19937 random{5};
  size_t limit = 100'000;
  std::optional<std::string> overruled;  // the wishes up to the first that was not allowed

 private:
  // Punctuation is preferred, so that strings and lists soon end.
  Token draw(TokenGuide& guide) {
    std::vector<uint32_t> mask(static_cast<size_t>(tokenizer.size()) / 32 + 2);
    EXPECT_TRUE(guide.constrains() && guide.fill_mask(mask));
    const auto allowed = [&](Token token) { return (mask[token / 32] >> token % 32 & 1) != 0; };
    std::vector<Token> tokens;
    for (Token token = 0; token < std::ssize(mask) * 32; ++token) {
      if (allowed(token)) tokens.insert(tokens.end(), token == '"' || token == '}' || token > 255 ? 8 : 1, token);
    }
    const auto probe = static_cast<Token>(random() % (mask.size() * 32));
    EXPECT_EQ(guide.allows(probe), allowed(probe)) << probe;
    return tokens.at(random() % std::max<size_t>(tokens.size(), 1));
  }
};

}  // namespace sluice
