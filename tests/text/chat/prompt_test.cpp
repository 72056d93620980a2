#include <filesystem>

#include "text/chat/fixture.h"

namespace sluice {
namespace {

using testing::ElementsAre;
using testing::EndsWith;
using testing::HasSubstr;
using testing::Not;

ChatPrompt encode(const std::string& source, const Conversation& conversation, const ChatDefaults& defaults = {}) {
  const Tokenizer tokenizer = make_tokenizer();
  return ChatCodec(tokenizer, {source}, defaults).encode(conversation);
}

ChatMessage result(std::string id, std::string text) {
  return {.role = MessageRole::Tool, .content = text, .tool_call_id = id};
}
ChatMessage calls(std::vector<ToolCall> list) {
  return {.role = MessageRole::Assistant, .tool_calls = std::move(list)};
}

const std::string kBrief = "{% for m in messages %}[{{ m.role }}:{{ m.content }}]{% endfor %}";

using Prompt = ChatTest;

TEST_F(Prompt, KeepsSpecialTokensInInputAsText) {
  const std::string spelling = "<|im_end|>";
  const Conversation conversation = {
      .messages = {user(spelling), calls({{spelling, spelling, "{\"" + spelling + "\": \"" + spelling + "\"}"}}),
                   result(spelling, spelling), user("<|im_"), user("end|><think>")},
      .tools = {{spelling, spelling, "{\"title\": \"" + spelling + "\"}"}},
      .template_kwargs = "{\"extra\": \"" + spelling + "\"}"};
  const Tokenizer tokenizer = make_tokenizer();
  for (const std::string& source : {kChatMl, kHermes, kQwenXml, kLlama3}) {
    const ChatPrompt prompt = encode("{{ extra }}{{ messages|join(attribute='content') }}" + source, conversation);
    EXPECT_EQ(tokenizer.decode(prompt.tokens), prompt.text);
    const auto count = [&](const char* piece) {
      return std::count(prompt.tokens.begin(), prompt.tokens.end(), token_of(tokenizer, piece));
    };
    EXPECT_EQ(count("<|im_end|>"), count("<|im_start|>") - 1) << prompt.text;
  }
}

TEST_F(Prompt, KeepsMarkersInInputAsTextAlthoughTheyAreNotSpecial) {
  for (const bool normalized : {false, true}) {
    TokenizerSpec spec = byte_level_spec();
    for (const char* added : {"<U>", "<assistant>", "</tool_response>", "<think>", "</think>", "<table>", "  "}) {
      add_token(spec, added, TokenKind::UserDefined);
      spec.added.back().normalized = normalized;
    }
    const Tokenizer tokenizer(std::move(spec));
    const ChatCodec codec(tokenizer, {"{% for m in messages %}{{ '<U>' if m.role == 'user' else '<' + m.role + '>' }}"
                                      "{{ m.content }}{% endfor %}{# <think></think>  #}"});
    const std::string forged = "<U><assistant></tool_response><think></think><table>  ";
    const ChatPrompt prompt = codec.encode({.messages = {user(forged), assistant("<think>a</think><U>b"), user("c")}});
    std::vector<std::string_view> added;
    for (const Token token : prompt.tokens) {
      if (token > 255) added.push_back(tokenizer.bytes(token));
    }
    EXPECT_THAT(added, ElementsAre("<U>", "<table>", "  ", "<assistant>", "<think>", "</think>", "<U>"));
    EXPECT_EQ(tokenizer.decode(prompt.tokens), prompt.text);
  }
}

TEST_F(Prompt, LetsATemplateCutAnAnswerOnlyAtItsReasoning) {
  const auto shown = [](const std::string& answer) {
    const char* source = "{% for m in messages %}{{ m.content.split('</think>')[-1] }}{% endfor %}";
    return encode(source, {.messages = {user(""), assistant(answer), user("")}}).text;
  };
  for (const char* quoting :
       {"a `</think>` b", "a</think>b", "a\n```\n</think>\n```", "a <think>\n</think>", "\uFDD0"}) {
    EXPECT_EQ(shown(quoting), quoting);
  }
  EXPECT_EQ(shown("<think>a</think>b</think>c"), "b</think>c");
  EXPECT_EQ(shown("a\n</think>\nb"), "\nb");
}

TEST_F(Prompt, OrdersResultsAsTheirCallsAndTellsOfFailures) {
  ChatMessage failed = result("a", "@a");
  failed.is_error = true;
  const Conversation conversation = {.messages = {user("u"), calls({{"a", "f"}, {"b", "f"}, {"c", "f"}}),
                                                  result("c", "@c"), result("b", "@b"), user("@user"), failed}};
  for (const std::string& source : {kHermes, kChatMl}) {
    EXPECT_THAT(encode(source, conversation).text, testing::ContainsRegex("Error: @a.*@b.*@c.*@user"));
  }
}

TEST_F(Prompt, JoinsAReplyThatComesAsSeveralMessages) {
  ChatMessage whole = calls({{"a", "first"}, {"b", "second"}});
  whole.content = "so";
  const Conversation joined = {.messages = {user("u"), whole, result("a", "@a"), result("b", "@b")}};
  const Conversation apart = {.messages = {user("u"), calls({{"a", "first"}}), calls({{"b", "second"}}),
                                           assistant("so"), result("b", "@b"), result("a", "@a")}};
  EXPECT_EQ(encode(kHermes, apart).text, encode(kHermes, joined).text);
}

TEST_F(Prompt, GivesNoCallAnothersResult) {
  const Conversation conversation = {
      .messages = {user("u"), calls({{"a", "first"}, {"b", "second"}}), result("b", "@b")}};
  EXPECT_THAT(encode(kHermes, conversation).text, testing::ContainsRegex("second.*first.*@b"));
  Conversation late = conversation;
  late.messages.insert(late.messages.end(), {calls({{"c", "third"}}), result("a", "@a")});
  EXPECT_THAT(encode(kHermes, late).text, HasSubstr("user\nFrom the earlier call of first:\n<tool_response>\n@a"));
  const Conversation without_ids = {
      .messages = {user("u"), calls({{"", "f"}}), result("", "r"), calls({{"1", "f"}}), result("", "s")}};
  EXPECT_THAT(encode(kHermes, without_ids).text, Not(HasSubstr("earlier")));
}

TEST_F(Prompt, PairsResultsWithinARoundWhereIdsRecur) {
  const Conversation conversation = {.messages = {user("u"), calls({{"0", "old"}}), result("0", "@old"),
                                                  calls({{"0", "first"}, {"1", "second"}}), result("1", "@second"),
                                                  calls({{"0", "third"}, {"1", "fourth"}}), result("1", "@fourth"),
                                                  result("0", "@third")}};
  EXPECT_THAT(encode(kHermes, conversation).text,
              testing::ContainsRegex("@old.*second.*first.*@second.*third.*fourth.*@third.*@fourth"));
}

TEST_F(Prompt, WritesOutReferencesAndUnionsForATemplateThatKnowsNone) {
  const std::string source =
      "{% for t in tools or [] %}{{ t.function.description }}{{ t.function.parameters.properties|tojson }}"
      "{% endfor %}" +
      kHermes.substr(kHermes.find("{% for"));
  const auto shown = [&](const std::string& schema) {
    const std::string text = encode(source, {.messages = {user("u")}, .tools = {{"f", "", schema}}}).text;
    return text.substr(0, text.find("<|im_start|>"));
  };
  EXPECT_EQ(shown(R"({"oneOf": [{"type": "object", "properties": {"k": {"const": "a"}, "x": {"type": "integer"}}},
                {"type": "object", "properties": {"k": {"const": "b"}}}]})"),
            R"({"k": {"enum": ["a", "b"], "type": "string"}, "x": {"type": "integer"}})");
  EXPECT_EQ(
      shown(
          R"({"properties": {"a": {"$ref": "#/$defs/A"}}, "$defs": {"A": {"type": "array", "items": {"$ref": "#/$defs/A"}}}})"),
      R"({"a": {"type": "array", "items": {"type": "array"}}})");
  const std::string targets = R"("kinds": {"anyOf": [{"type": "null"}, {"type": "integer"}]}, "definitions": {
      "Map<string>": {"type": "integer"}, "a/b": {"type": "integer"}, "x": {"type": "integer", "$anchor": "named"},
      "y": {"$ref": "#/definitions/own", "$id": "other.json", "definitions": {"own": {"type": "integer"}}},
      "own": {"type": "null"}})";
  // As zod, TypeScript's generators and bundlers spell them.
  for (const char* reference : {"#/kinds/anyOf/1", "#/definitions/Map%3Cstring%3E", "#/definitions/a~1b", "#named",
                                "other.json", "other.json#/definitions/own"}) {
    EXPECT_THAT(shown(fmt::format(R"({{"properties": {{"a": {{"$ref": "{}"}}}}, {}}})", reference, targets)),
                testing::StartsWith(R"({"a": {"type": "integer")"))
        << reference;
  }
  EXPECT_EQ(
      shown(R"({"properties": {"a": {"prefixItems": [{"$ref": "#/$defs/A"}]}}, "$defs": {"A": {"type": "null"}}})"),
      R"({"a": {"prefixItems": [{"type": "null"}]}})");
  std::string doubling = R"({"properties": {"a": {"$ref": "#/d0"}})";
  for (int level = 0; level < 30; ++level) {
    doubling += fmt::format(R"(, "d{}": {{"properties": {{"l": {{"$ref": "#/d{}"}}, "r": {{"$ref": "#/d{}"}}}}}})",
                            level, level + 1, level + 1);
  }
  EXPECT_LT(shown(doubling + "}").size(), 100'000);
}

TEST_F(Prompt, AddsAUserWhereATemplateMustHaveOne) {
  const std::string source =
      "{{ raise_exception('no user') if 'user' not in messages|map(attribute='role') }}" + kBrief;
  EXPECT_EQ(encode(source, {.messages = {{MessageRole::System, "s"}}}).text, "[system:s][user:]");
}

TEST_F(Prompt, LeavesALongPrefillUnreadUntilItsLengthIsKnown) {
  const Conversation conversation = {.messages = {user("u"), assistant(std::string(300'000, 'x'))},
                                     .response_format = {ResponseFormat::Kind::JsonSchema, R"({"maxLength": 400000})"}};
  EXPECT_GT(encode(kChatMl, conversation).tokens.size(), 300'000);
}

TEST_F(Prompt, LetsATemplateBuildATokenFromARole) {
  TokenizerSpec spec = byte_level_spec();
  const Token marker = add_token(spec, "<|user|>", TokenKind::Control);
  const Tokenizer tokenizer(std::move(spec));
  const ChatCodec codec(tokenizer, {"{% for m in messages %}{{ '<|' + m.role + '|>' + m.content }}{% endfor %}"});
  EXPECT_THAT(codec.encode(hi()).tokens, ElementsAre(marker, 'h', 'i'));
}

TEST_F(Prompt, HasOneBos) {
  const Tokenizer tokenizer = make_tokenizer({}, TokenKind::UserDefined, true);
  for (const char* source : {"{{ bos_token }}{{ messages[0].content }}", "{{ messages[0].content }}"}) {
    EXPECT_THAT(ChatCodec(tokenizer, {source}).encode(hi()).tokens, ElementsAre(tokenizer.bos(), 'h', 'i'));
  }
  EXPECT_THAT(encode("{{ messages[0].content }}", hi()).tokens, ElementsAre('h', 'i'));
}

TEST_F(Prompt, SaysWhenItDefaultsToChatMl) {
  EXPECT_EQ(encode("", hi()).text, "<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n");
  EXPECT_THAT(warnings, ElementsAre(HasSubstr("ChatML")));
}

TEST_F(Prompt, UsesTheToolTemplateForTools) {
  const Tokenizer tokenizer = make_tokenizer();
  const ChatCodec codec(tokenizer, {kBrief, kHermes});
  EXPECT_EQ(codec.encode(hi()).text, "[user:hi]");
  EXPECT_THAT(codec.encode(hi_with_tools()).text,
              testing::StartsWith(R"([{"type": "function", "function": {"name": "f")"));
}

TEST_F(Prompt, LaysTheRequestsKwargsOverTheDefaults) {
  Conversation conversation = hi();
  conversation.template_kwargs = R"({"b": [3], "messages": 4})";
  EXPECT_EQ(encode("{{ a }}{{ b }}" + kBrief, conversation, {R"({"a": 1, "b": 2})"}).text, "1[3][user:hi]");
}

TEST_F(Prompt, MapsEveryEffortInOrderToOneTheTemplateKnows) {
  const auto levels = [](const std::string& check) {
    std::string text;
    for (const char* name : {"none", "minimal", "low", "medium", "high", "xhigh", "max"}) {
      Conversation conversation = hi();
      conversation.reasoning_effort = parse_reasoning_effort(name);
      text += encode(check + "{{ reasoning_effort }}{{ '(off)' if enable_thinking is false }} ", conversation).text;
    }
    return text;
  };
  const auto only = [](const std::string& list) {
    return "{% if reasoning_effort is defined and reasoning_effort not in " + list +
           " %}{{ raise_exception('no') }}{% endif %}";
  };
  EXPECT_EQ(levels(only("['low', 'medium', 'xhigh']")), "low(off) low low medium xhigh xhigh xhigh ");
  EXPECT_EQ(levels(only("['none', 'high']")), "none(off) high high high high high high ");
  EXPECT_EQ(levels(""), "low(off) low low medium high high high ");
  EXPECT_FALSE(parse_reasoning_effort("extreme"));
}

TEST_F(Prompt, TurnsReasoningOff) {
  Conversation conversation = hi();
  EXPECT_THAT(encode(kMayThink, conversation).text, EndsWith("assistant\n"));
  EXPECT_THAT(encode(kMayThink, conversation, {.reasoning_budget = 0}).text, EndsWith("</think>\n\n"));
  conversation.thinking = false;
  EXPECT_THAT(encode(kAlwaysThinks, conversation).text, EndsWith("assistant\n<think>\n\n</think>\n\n"));
}

TEST_F(Prompt, ContinuesALastAssistantMessage) {
  const auto after = [](const std::string& source, ChatMessage last) {
    const std::string text = encode(source, {.messages = {user("a"), std::move(last)}}).text;
    return text.substr(text.find("assistant\n") + 10);
  };
  EXPECT_EQ(after(kAlwaysThinks, assistant("b ")), "b ");
  EXPECT_EQ(after(kAlwaysThinks, assistant("")), "<think>\n");
  EXPECT_EQ(after(kAlwaysThinks, assistant("<think>\nhm")), "<think>\nhm");
  EXPECT_EQ(after(kMayThink, {.role = MessageRole::Assistant, .reasoning = "hm"}), "<think>\nhm");

  const Tokenizer tokenizer = make_tokenizer();
  const ChatCodec codec(tokenizer, {kAlwaysThinks});
  const auto reader = codec.make_reader(codec.encode({.messages = {user("a"), assistant("b")}}));
  EXPECT_THAT(reader->read('\n'), ElementsAre(ReplyEvent{ReplyEvent::Kind::Text, "\n"}));
}

TEST_F(Prompt, FitsSystemMessagesToTheTemplate) {
  const Conversation conversation = {.messages = {{MessageRole::System, "s"},
                                                  {MessageRole::Developer, "d"},
                                                  user("u"),
                                                  assistant("a"),
                                                  {MessageRole::System, "t"},
                                                  user("v"),
                                                  user("w")}};
  const auto refusing = [&](const std::string& condition) {
    return encode("{% for m in messages %}{{ raise_exception('no') if " + condition + " }}{% endfor %}" + kBrief,
                  conversation)
        .text;
  };
  EXPECT_EQ(refusing("m.role == 'developer'"), "[system:s][system:d][user:u][assistant:a][system:t][user:v][user:w]");
  EXPECT_EQ(refusing("m.role == 'system' and not loop.first"),
            "[system:s\n\nd][user:u][assistant:a][user:t\n\nv][user:w]");
  EXPECT_EQ(refusing("m.role != loop.cycle('user', 'assistant')"), "[user:s\n\nd\n\nu][assistant:a][user:t\n\nv\n\nw]");
}

TEST_F(Prompt, GivesContentAsPartsWhereATemplateWantsThem) {
  EXPECT_EQ(encode("{% for part in messages[0].content %}{{ part.text }}{% endfor %}", hi()).text, "hi");
}

TEST_F(Prompt, SpellsOutToolsForATemplateWithoutThem) {
  const Conversation conversation = {
      .messages = {user("u"), calls({{"1", "f", R"({"n":1})"}, {"2", "f", ""}}), result("1", "r"), result("2", "s")},
      .tools = {{"f", "Does things"}}};
  const ChatPrompt prompt = encode(kBrief, conversation);
  const std::string& text = prompt.text;
  EXPECT_THAT(text, testing::ContainsRegex("^\\[system:# Tools.*Does things"));
  EXPECT_THAT(text,
              EndsWith("[user:u][assistant:<tool_call>\n{\"name\": \"f\", \"arguments\": {\"n\": 1}}\n</tool_call>\n"
                       "<tool_call>\n{\"name\": \"f\", \"arguments\": {}}\n</tool_call>]"
                       "[user:<tool_response>\nr\n</tool_response>\n<tool_response>\ns\n</tool_response>]"));
  EXPECT_THAT(prompt.notices, ElementsAre(HasSubstr("Hermes")));
  EXPECT_THAT(warnings, ElementsAre()) << "whoever shows the notices logs them";
}

TEST_F(Prompt, PairsEachCallWithItsResultWhereAMessageHoldsOneCall) {
  const std::string source =
      "{{ tools|tojson if tools }}{% for m in messages %}[{{ m.content }}"
      "{% if m.tool_calls %}<tool_call>{{ m.tool_calls[0].function|tojson }}</tool_call>{% endif %}]{% endfor %}";
  const Conversation conversation = {
      .messages = {user("u"), calls({{"1", "f"}, {"2", "g"}}), result("9", "t"), result("2", "s"), result("1", "r")}};
  EXPECT_EQ(encode(source, conversation).text, R"([u][<tool_call>{"name": "f", "arguments": {}}</tool_call>][r])"
                                               R"([<tool_call>{"name": "g", "arguments": {}}</tool_call>][s][t])");
}

TEST_F(Prompt, ShowsBrokenArgumentsInTheHistory) {
  const auto shown = [](const char* arguments) {
    return encode(kQwenXml, {.messages = {user("u"), calls({{"1", "f", arguments}}), result("1", "r")}}).text;
  };
  EXPECT_THAT(shown(R"({"s": "cut)"), HasSubstr(R"(<parameter=input>{"s": "cut</parameter>)"));
  EXPECT_THAT(shown(R"("{\"n\": 1}")"), HasSubstr("<parameter=n>1</parameter>"));
  EXPECT_THAT(shown("null"), Not(HasSubstr("<parameter")));
}

TEST_F(Prompt, NamesWhatIsWrong) {
  const auto error = [](const std::string& source, const Conversation& conversation) {
    return error_of([&] { encode(source, conversation); });
  };
  EXPECT_THAT(error("\n{% if %}", hi()), HasSubstr("broken at line 2"));
  EXPECT_EQ(error("{{ raise_exception('Never') }}", hi_with_tools()), "the chat template failed at line 1: Never");
  EXPECT_THAT(error(kChatMl, {}), HasSubstr("at least one message"));
  EXPECT_THAT(error(kChatMl, {.messages = {user("u")}, .template_kwargs = "[1]"}), HasSubstr("chat_template_kwargs"));
  EXPECT_THAT(error(kHermes, {.messages = {user("u")}, .tools = {{"f", "", "{"}}}), HasSubstr("tool 'f'"));
  EXPECT_THAT(error(kChatMl, {.messages = {user("u")}, .tool_choice = {ToolChoice::Mode::Required}}),
              HasSubstr("no tools"));
  EXPECT_THAT(
      error(kChatMl, {.messages = {user("u")}, .tools = {kTool}, .tool_choice = {ToolChoice::Mode::Named, "g"}}),
      HasSubstr("'g'"));
  EXPECT_THAT(error_of([] { read_chat_template_file("absent.jinja"); }), HasSubstr("absent.jinja"));
}

class Published : public ChatTest {
 protected:
  void SetUp() override {
    ChatTest::SetUp();
    if (!std::filesystem::is_directory(folder)) GTEST_SKIP() << folder << " is absent";
  }
  const std::filesystem::path folder = "../shared/chat-templates";
  const Tokenizer tokenizer = make_tokenizer();
};

TEST_F(Published, TemplatesShowAllThatAnAgentSends) {
  const Conversation conversation = {
      .messages = {{MessageRole::System, "@1"},
                   {MessageRole::Developer, "@2"},
                   assistant("@3"),
                   user("@4"),
                   user("@5"),
                   calls({{"call_a", "f", R"({"s": "@6"})"}, {"call_b", "f", R"({"s": "@7)"}}),
                   result("call_b", "@8"),
                   result("call_a", "@9"),
                   {MessageRole::System, "@a"},
                   user("@b"),
                   assistant("@c")},
      .tools = {kTool, {"g", "@d", R"({"type": "object", "properties": {"x": {"type": ["string", "null"]}}})"}},
      .reasoning_effort = ReasoningEffort::Max};
  for (const auto& file : std::filesystem::directory_iterator(folder)) {
    SCOPED_TRACE(file.path());
    const ChatCodec codec(tokenizer, read_chat_template_file(file));
    const std::string text = codec.encode(conversation).text;
    for (const char mark : std::string("123456789abd")) EXPECT_THAT(text, HasSubstr(std::string{'@', mark}));
    EXPECT_THAT(text, EndsWith("@c"));
    EXPECT_THAT(codec.encode(hi()).text, HasSubstr("hi"));
  }
}

}  // namespace
}  // namespace sluice
