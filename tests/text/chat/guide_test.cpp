#include <random>

#include "text/chat/fixture.h"
#include "text/jinja/json.h"

namespace sluice {
namespace {

using Mode = ToolChoice::Mode;
using testing::AnyOf;

const Tool kSwitch = {"g", "Switches", R"({"type": "object", "additionalProperties": false, "required": ["on", "room"],
    "properties": {"on": {"type": "boolean"}, "room": {"enum": ["1", "hall"]}}})"};
const Tool kWait = {"wait", "Waits", R"({"type": "object", "properties": {}, "additionalProperties": false})"};
const ResponseFormat kVerdict = {ResponseFormat::Kind::JsonSchema, R"({"enum": ["yes", "no"]})"};

class Guide : public ChatTest {
 protected:
  // A model that says each of `wishes` if it is allowed to. Then it ends if it may, and otherwise draws at random.
  Reply generate(const std::string& source, const Conversation& conversation, const std::string& wishes = "") {
    const ChatCodec codec(tokenizer, {source});
    const ChatPrompt prompt = codec.encode(conversation);
    const auto guide = codec.make_guide(prompt);
    const auto reader = codec.make_reader(prompt);
    const std::vector<Token> wished = tokenizer.encode(wishes);
    std::vector<uint32_t> mask(12);
    for (size_t step = 0; step < 5000; ++step) {
      const bool masked = guide->fill_mask(mask);
      Token token = step < wished.size() ? wished[step] : token_of(tokenizer, "<|im_end|>");
      while (masked && (mask[token / 32] >> token % 32 & 1) == 0)
        token = static_cast<Token>(random() % (32 * mask.size()));
      EXPECT_LT(token, tokenizer.size());
      if (tokenizer.ends_generation(token)) break;
      guide->accept(token);
      reader->read(token);
    }
    reader->finish();
    return reader->reply();
  }

  Tokenizer tokenizer = make_tokenizer();
  std::mt19937 random{3};
};

TEST_F(Guide, IsAbsentWhenNothingIsRestricted) {
  const ChatCodec codec(tokenizer, {kMayThink});
  EXPECT_EQ(codec.make_guide(codec.encode(hi_with_tools())), nullptr);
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
  EXPECT_THAT(reply.content, testing::ContainsRegex("^\\s*\"(yes|no)\"$"));
}

TEST_F(Guide, EnforcesAFormatFromWhereAMessageLeftOff) {
  Conversation conversation = {.messages = {user("u"), assistant("\"y")}, .response_format = kVerdict};
  EXPECT_EQ(generate(kMayThink, conversation).content, "es\"");
  conversation.messages.back().content = "maybe";
  EXPECT_THAT(error_of([&] { generate(kMayThink, conversation); }), testing::HasSubstr("does not begin as"));
}

TEST_F(Guide, MakesARandomModelCallTools) {
  const auto parse = [](const std::string& json) { return jinja::parse_json(json, {}).value_or(jinja::Value()); };
  for (const std::string& source : {kHermes, kQwenXml, kLlama3, kAlwaysThinks}) {
    for (int round = 0; round < 12; ++round) {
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

TEST_F(Guide, ForbidsCallsHoweverTheTagIsSpelled) {
  const Conversation conversation = {.messages = {user("u")}, .tools = {kWait}, .tool_choice = {Mode::None}};
  const ChatCodec codec(tokenizer, {kHermes});
  const ChatPrompt prompt = codec.encode(conversation);
  EXPECT_THAT(prompt.text, testing::HasSubstr("Waits")) << "the prompt stays the same, for the cache";
  const auto guide = codec.make_guide(prompt);
  std::vector<uint32_t> mask(12);
  const auto allows = [&](const char* piece) {
    const Token token = token_of(tokenizer, piece);
    return !guide->fill_mask(mask) || (mask[token / 32] >> token % 32 & 1) != 0;
  };
  EXPECT_FALSE(allows("<tool_call>"));
  EXPECT_TRUE(allows(">"));
  for (const char c : std::string("<tool_call")) guide->accept(c);
  EXPECT_FALSE(allows(">"));
  EXPECT_TRUE(allows("s"));
}

}  // namespace
}  // namespace sluice
