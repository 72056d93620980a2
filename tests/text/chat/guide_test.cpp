#include "text/chat/speaker.h"

namespace sluice {
namespace {

using Mode = ToolChoice::Mode;
using testing::AnyOf;

const Tool kSwitch = {"g", "Switches", R"({"type": "object", "additionalProperties": false, "required": ["on", "room"],
    "properties": {"on": {"type": "boolean"}, "room": {"enum": ["1", "hall"]}}})"};
const Tool kWait = {"wait", "Waits", R"({"type": "object", "properties": {}, "additionalProperties": false})"};
const ResponseFormat kVerdict = {ResponseFormat::Kind::JsonSchema, R"({"enum": ["yes", "no"]})"};

class Guide : public SpeakerTest {
 protected:
  Guide() { tokenizer = make_tokenizer(); }
};

TEST_F(Guide, IsAbsentWhenNothingIsRestricted) {
  const ChatCodec codec(tokenizer, {kMayThink});
  EXPECT_EQ(codec.make_guide(codec.encode(hi())), nullptr);
  EXPECT_EQ(codec.make_guide(codec.encode({.messages = {user("u")}, .thinking = false})), nullptr);
}

TEST_F(Guide, ClosesReasoningAtTheBudget) {
  Conversation conversation = hi();
  conversation.reasoning_budget = 3;
  for (const TokenKind tags : {TokenKind::UserDefined, TokenKind::Control}) {
    tokenizer = make_tokenizer({}, tags);
    EXPECT_EQ(generate(kMayThink, conversation, "<think>abcdefg"), (Reply{"abc", "fg"}));
    EXPECT_EQ(generate(kAlwaysThinks, conversation, "a</think>bcdefg"), (Reply{"a", "bcdefg"}));
  }
}

TEST_F(Guide, TurnsOffReasoningThatTheTemplateCannot) {
  EXPECT_EQ(generate(kChatMl + "{# <think> #}", {.messages = {user("u")}, .thinking = false}, "<think>abc"),
            (Reply{"", "c"}));
}

TEST_F(Guide, EnforcesAFormatAfterAnyReasoning) {
  Conversation conversation = {.messages = {user("u")}, .response_format = kVerdict};
  EXPECT_EQ(generate(kMayThink, conversation, "<think>free text</think>\n\n\"no\" more"),
            (Reply{"free text", "\"no\""}));
  EXPECT_EQ(generate(kAlwaysThinks, conversation, "free</think>\"yes\""), (Reply{"free", "\"yes\""}));
  EXPECT_EQ(generate(kChatMl, conversation, "<think>free").reasoning, "") << "the model is not one that reasons";
  conversation.reasoning_budget = 4;
  const Reply reply = generate(kAlwaysThinks, conversation, "endless");
  EXPECT_EQ(reply.reasoning, "endl");
  EXPECT_THAT(parse(reply.content).string(), AnyOf("yes", "no"));
}

TEST_F(Guide, EnforcesAFormatFromWhereAMessageLeftOff) {
  Conversation conversation = {.messages = {user("u"), assistant("\"y")}, .response_format = kVerdict};
  EXPECT_TRUE(parse("\"y" + generate(kMayThink, conversation).content) == "yes");
  conversation.messages.back().content = "maybe";
  EXPECT_THAT(error_of([&] { generate(kMayThink, conversation); }), testing::HasSubstr("does not begin as"));
}

TEST_F(Guide, MakesARandomModelCallTools) {
  for (const std::string& source : {kHermes, kQwenXml, kLlama3, kAlwaysThinks}) {
    for (int round = 0; round < 4; ++round) {
      const bool named = round % 2 == 0;
      const Reply reply = generate(source, {.messages = {user("u")},
                                            .tools = {kWait, kSwitch},
                                            .tool_choice = {named ? Mode::Named : Mode::Required, "g"},
                                            .reasoning_budget = 5});
      EXPECT_EQ(reply.content, "");
      ASSERT_EQ(reply.tool_calls.size(), 1);
      const jinja::Value arguments = parse(reply.tool_calls[0].arguments);
      if (!named && reply.tool_calls[0].name == "wait") {
        EXPECT_EQ(arguments.dict().size(), 0);
        continue;
      }
      EXPECT_EQ(reply.tool_calls[0].name, "g");
      EXPECT_TRUE(arguments.dict().get("on").is_bool());
      EXPECT_THAT(arguments.dict().get("room").string(), AnyOf("1", "hall"));
    }
  }
}

const std::string kCall = "<tool_call>\n{\"name\": \"wait\", \"arguments\": {}}\n</tool_call>";

TEST_F(Guide, AllowsASecondCallOnlyIfCallsMayBeParallel) {
  for (const Mode mode : {Mode::Auto, Mode::Required}) {
    Conversation conversation = {
        .messages = {user("u")}, .tools = {kWait}, .tool_choice = {mode}, .reasoning_budget = 9};
    EXPECT_EQ(generate(kHermes, conversation, kCall + "\n" + kCall).tool_calls.size(), 2);
    conversation.parallel_tool_calls = false;
    EXPECT_EQ(generate(kHermes, conversation, kCall + "\n" + kCall), (Reply{.tool_calls = {{"", "wait", "{}"}}}));
  }
}

TEST_F(Guide, AllowsACallInPlaceOfAFormattedAnswer) {
  const Conversation conversation = {.messages = {user("u")}, .tools = {kWait}, .response_format = kVerdict};
  EXPECT_EQ(generate(kHermes, conversation, kCall).tool_calls.size(), 1);
  EXPECT_EQ(generate(kHermes, conversation, "\"no\""), Reply{.content = "\"no\""});
}

TEST_F(Guide, ForbidsCallsAndLeavesThePromptAlone) {
  const Conversation conversation = {.messages = {user("u")}, .tools = {kWait}, .tool_choice = {Mode::None}};
  EXPECT_THAT(ChatCodec(tokenizer, {kHermes}).encode(conversation).text, testing::HasSubstr("Waits"));
  generate(kHermes, conversation, "a > `<tool_call>` " + kCall);
  EXPECT_EQ(overruled, "a > `<tool_call>` <tool_call>");
  tokenizer = make_tokenizer({}, TokenKind::Unused);
  generate(kHermes, conversation, "<tool_calls> " + kCall);
  EXPECT_EQ(overruled, "<tool_calls> <tool_call>");
}

TEST_F(Guide, ConstrainsOnlyWithinACallAndCanLookAhead) {
  const ChatCodec codec(tokenizer, {kHermes});
  const auto guide = codec.make_guide(codec.encode({.messages = {user("u")}, .tools = {kWait}}));
  const auto ahead = guide->clone();
  const auto constrains_after = [&](const std::string& text) {
    for (const Token token : spell(text)) ahead->accept(token);
    return ahead->constrains();
  };
  EXPECT_FALSE(constrains_after("<think><tool_call>{\"name\": \"wait\""));
  EXPECT_FALSE(constrains_after("</think>So."));
  EXPECT_TRUE(constrains_after("<tool_call>{\"name\": \""));
  EXPECT_TRUE(ahead->allows('w') && !ahead->allows('x'));
  EXPECT_TRUE(!guide->constrains() && guide->allows('x'));
  EXPECT_FALSE(constrains_after("wait\", \"arguments\": {}}</tool_call>"));
}

TEST_F(Guide, HoldsARawCompletionToASchema) {
  const ChatCodec codec(tokenizer, {kHermes});
  std::vector<std::string> notices;
  const auto guide = codec.make_guide(kVerdict, notices);
  guide->accept('"');
  EXPECT_TRUE(guide->allows('y') && !guide->allows('x'));
  EXPECT_EQ(codec.make_guide(ResponseFormat(), notices), nullptr);
}

TEST_F(Guide, SaysWhatItCannotEnforceOrRefusesItIfStrict) {
  const ChatCodec codec(tokenizer, {kHermes});
  Conversation conversation = hi();
  conversation.tools = {{"f", "", R"({"properties": {"a": {"type": "array", "uniqueItems": true}}})"}};
  const auto names_it = testing::AllOf(testing::HasSubstr("uniqueItems"), testing::HasSubstr("'f'"));
  EXPECT_THAT(codec.encode(conversation).notices, testing::ElementsAre(names_it));
  conversation.tools[0].strict = true;
  EXPECT_THAT(error_of([&] { codec.encode(conversation); }), names_it);
}

}  // namespace
}  // namespace sluice
