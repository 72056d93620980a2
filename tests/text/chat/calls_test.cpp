// A call is what the model meant, in every shape of call.

#include "text/chat/speaker.h"

namespace sluice {
namespace {

using Mode = ToolChoice::Mode;
using Members = std::vector<std::pair<std::string, std::string>>;
using testing::ElementsAre;
using testing::IsEmpty;

// How a model writes a call whose arguments are strings.
struct Shape {
  const char* label;
  std::string source;
  std::string call;    // with {0} for the name and {1} for the members
  std::string member;  // with {0} for the key, {1} for the text, and {2} for the text in JSON
  std::string separator;
  std::string closing;  // what ends a string

  std::string write(const std::string& name, const Members& members = {}) const {
    std::string all;
    for (const auto& [key, text] : members) {
      const jinja::Text json = jinja::to_json(jinja::Text(text));
      all += (all.empty() ? "" : separator) + fmt::format(fmt::runtime(member), key, text, json.view());
    }
    return fmt::format(fmt::runtime(call), name, all);
  }
};

void PrintTo(const Shape& shape, std::ostream* out) { *out << shape.label; }  // NOLINT

const std::string kJsonMember = R"("{0}": {2})";
const std::vector<Shape> kShapes = {
    {"Hermes", kHermes, "<tool_call>\n{{\"name\": \"{0}\", \"arguments\": {{{1}}}}}\n</tool_call>", kJsonMember, ", ",
     "\"}}</tool_call>"},
    {"StandIn", kChatMl, R"(<tool_call>{{"name":"{0}","arguments":{{{1}}}}}</tool_call>)", kJsonMember, ",", "\""},
    {"QwenXml", kQwenXml, "<tool_call>\n<function={0}>\n{1}</function>\n</tool_call>",
     "<parameter={0}>\n{1}\n</parameter>\n", "", "</parameter>"},
    {"Glm", kGlm, "<tool_call>{0}{1}</tool_call>", "<arg_key>{0}</arg_key><arg_value>{1}</arg_value>", "",
     "</arg_value>"},
    {"Invoke", kInvoke, "<calls>\n<invoke name=\"{0}\">\n{1}</invoke>\n</calls>",
     "<arg name=\"{0}\" string=\"true\">{1}</arg>\n", "", "</arg>"},
    {"Gemma", kGemma, "<|tool_call>call:{0}{{{1}}}<tool_call|>", R"({0}:<|"|>{1}<|"|>)", ",", R"(<|"|>)"},
    {"DeepSeek", kDeepSeek, "<|calls_begin|><|call_begin|>{0}<|sep|>{{{1}}}<|call_end|><|calls_end|>", kJsonMember,
     ", ", "<|call_end|>"},
    {"Mistral", kMistral, "[TOOL_CALLS]{0}[ARGS]{{{1}}}", kJsonMember, ", ", "[TOOL_CALLS]"},
    {"MistralList", kMistralList, R"([TOOL_CALLS][{{"name": "{0}", "arguments": {{{1}}}}}])", kJsonMember, ", ", "}]"},
    {"Python", kPython, "<|calls_begin|>[{0}({1})]<|calls_end|>", "{0}={2}", ", ", ")]"},
    {"Harmony", kHarmony, "<|channel|>commentary to=functions.{0}<|message|>{{{1}}}", kJsonMember, ", ", "<|end|>"},
    {"Llama3", kLlama3, R"({{"name": "{0}", "parameters": {{{1}}}}})", kJsonMember, ", ", "\"}}"}};

class Calls : public SpeakerTest, public testing::WithParamInterface<Shape> {
 protected:
  bool is(std::string_view label) const { return shape.label == label; }
  std::string text(const std::string& words) const {
    return (is("Harmony") ? "<|channel|>final<|message|>" : "") + words;
  }
  std::string think() const {
    return is("Harmony") ? "<|channel|>analysis<|message|>" : is("Gemma") ? "<|channel>thought" : "<think>";
  }
  std::string end_thought() const { return is("Harmony") ? "<|end|>" : is("Gemma") ? "<channel|>" : "</think>"; }

  static Members members_of(const Reply& reply) {
    Members members;
    EXPECT_EQ(reply.tool_calls.size(), 1) << testing::PrintToString(reply);
    for (const ToolCall& call : reply.tool_calls) {
      const jinja::Value arguments = parse(call.arguments);
      for (const auto& [key, value] : arguments.dict()) members.emplace_back(key.string(), value.string());
    }
    return members;
  }

  const Shape& shape = GetParam();
  Conversation conversation = hi_with_tools();
};

TEST_P(Calls, KeysComeInTheModelsOrder) {
  const Members members = {{"b", "007"}, {"s", " é\n\"x\"\\"}, {"a", ""}};
  for (const Mode mode : {Mode::Auto, Mode::Required}) {
    conversation.tool_choice.mode = mode;
    EXPECT_EQ(members_of(say(shape.source, shape.write("f", members), conversation)), members);
  }
}

TEST_P(Calls, AQuotedCallIsText) {
  const std::string call = shape.write("f", {{"s", "x"}});
  std::string line = call;
  std::erase(line, '\n');
  for (const std::string& quoted :
       {"Like this:\n```xml\n" + call + "\n```\nSee?", "So: ```\n" + call + "```", "~~~~\n~~~\n" + call + "\n~~~~",
        "Write `" + line + "` then.", "He said\n> " + line}) {
    EXPECT_EQ(say(shape.source, text(quoted)), Reply{.content = quoted});
  }
}

TEST_P(Calls, ACallAfterCodeIsACall) {
  if (is("Llama3")) GTEST_SKIP() << "its call is the whole reply";
  for (const char* before : {"```sh\nls `pwd`\n```", "Run `ls`, or ``a`b``, in ~/x.", "It`s ``` here\nso"}) {
    EXPECT_EQ(say(shape.source, text(before) + (is("Harmony") ? "" : "\n") + shape.write("f")),
              calls_f("{}", "", before));
  }
}

TEST_P(Calls, ACallMayFollowABlockQuotesLastSentence) {
  if (is("Harmony") || is("Llama3")) GTEST_SKIP() << "no call follows text on its line";
  EXPECT_EQ(say(shape.source, "> Careful." + shape.write("f")), calls_f("{}", "", "> Careful."));
  EXPECT_THAT(generate(shape.source, conversation, "As in `..." + shape.write("f") + "`").tool_calls, IsEmpty());
}

TEST_P(Calls, ATagThatProseMentionsIsText) {
  const std::string prose = "The " + shape.call.substr(0, shape.call.find_first_of(">]") + 1) + " tag opens one.";
  if (is("Harmony") || is("Llama3")) GTEST_SKIP() << "no tag alone opens a call";
  EXPECT_EQ(say(shape.source, prose), Reply{.content = prose});
}

TEST_P(Calls, ATagThatIsSpelledOutIsText) {
  if (is("Invoke") || is("Llama3")) GTEST_SKIP() << "it has no tokens for tags";
  const std::string call = shape.write("f");
  EXPECT_EQ(generate(shape.source, conversation, text("«" + call + "»")), Reply{.content = call});
  EXPECT_EQ(generate(shape.source, conversation, think() + "a«" + end_thought() + "»b" + end_thought() + text("c")),
            (Reply{"a" + end_thought() + "b", "c"}));
}

TEST_P(Calls, ACallThatBreaksOffIsNeverWhole) {
  const std::string call = shape.write("f", {{"a", "x"}, {"s", "/srv/app/tmp/old"}});
  const Reply given_up = say(shape.source, call.substr(0, call.find("/old")));
  EXPECT_THAT(given_up.tool_calls, IsEmpty());
  ASSERT_TRUE(given_up.unfinished_call);
  EXPECT_THAT(given_up.unfinished_call->arguments, testing::EndsWith("/srv/app/tmp"));

  const ChatCodec codec(tokenizer, {shape.source});
  const std::vector<Token> tokens = spell(call);
  const Reply whole = generate(codec, conversation, tokens);
  for (limit = 0; limit < tokens.size(); ++limit) {
    const Reply reply = generate(codec, conversation, tokens);
    EXPECT_TRUE(reply.tool_calls.empty() || reply.tool_calls == whole.tool_calls) << limit;
    if (!is("Llama3")) {
      EXPECT_THAT(reply.content, testing::Not(testing::HasSubstr("f"))) << "a call's head is no text";
    }
  }
}

TEST_P(Calls, AnOpenCallIsHeldToItsSchema) {
  conversation.tools = {{"paint", "", R"({"properties": {"color": {"enum": ["red", "green"]}}, "required": ["color"],
      "additionalProperties": false})"}};
  const ChatCodec codec(tokenizer, {shape.source});
  for (const std::string& wish : {shape.write("paint", {{"color", "purple"}}), shape.write("paint"),
                                  shape.write(is("Llama3") ? "paint" : "rm", {{"colour", "red"}})}) {
    const Reply reply = generate(codec, conversation, spell(wish));
    EXPECT_TRUE(overruled) << wish;
    for (const ToolCall& call : reply.tool_calls) {
      EXPECT_EQ(call.name, "paint");
      EXPECT_THAT(parse(call.arguments).dict().get("color").string(), testing::AnyOf("red", "green"));
    }
    if (wish.find("purple") != std::string::npos) {
      EXPECT_EQ(reply.tool_calls.size(), 1);
    }
  }
}

TEST_P(Calls, AStringMayHoldWhatEndsIt) {
  conversation.tool_choice.mode = Mode::Required;
  conversation.tools[0].parameters =
      R"({"properties": {"s": {"type": "string"}, "a": {"type": "string", "maxLength": 99}}})";
  const ChatCodec codec(tokenizer, {shape.source});
  for (const std::string& value : {shape.closing, "a " + shape.closing + " b", "a\n" + shape.closing + "\nb",
                                   "<x>\n" + shape.closing + "\n<y>" + shape.closing}) {
    const Reply reply =
        generate(codec, conversation, spell(shape.write("f", {{"s", "«" + value + "»"}, {"a", "«" + value + "»"}})));
    EXPECT_EQ(overruled, std::nullopt);
    EXPECT_THAT(members_of(reply), ElementsAre(std::pair("s", value), std::pair("a", value)));
  }
}

TEST_P(Calls, ACallInReasoningCountsOnlyIfTheReplyEndsWithIt) {
  if (is("Llama3")) GTEST_SKIP() << "its models do not reason";
  const std::string call = shape.write("f", {{"s", "v"}});
  for (const std::string& end : {std::string(), end_thought(), "\n" + end_thought() + "\n\n"}) {
    const Reply reply = say(shape.source, think() + "x" + call + end);
    EXPECT_EQ(reply.reasoning + reply.content, "x");
    EXPECT_THAT(members_of(reply), ElementsAre(std::pair("s", "v")));
  }
  EXPECT_EQ(say(shape.source, think() + call + " no" + end_thought() + text("ok")), (Reply{call + " no", "ok"}));
  EXPECT_EQ(say(shape.source, think() + call + end_thought() + shape.write("f")), calls_f("{}", call));
  for (const std::string& broken : {call.substr(0, call.rfind('v')), shape.write("f", {{"level", "7"}})}) {
    const Reply reply = generate(shape.source, conversation, think() + broken);
    EXPECT_TRUE(!overruled && reply.tool_calls.empty() && !reply.unfinished_call) << broken;
  }
}

TEST_P(Calls, ToolChoiceLimitsHowManyThereAre) {
  const std::string two = shape.write("f") + shape.write("f");
  EXPECT_EQ(say(shape.source, two).tool_calls.size(), 2);
  conversation.parallel_tool_calls = false;
  EXPECT_EQ(generate(shape.source, conversation, two), calls_f("{}"));
  conversation.tool_choice.mode = Mode::None;
  EXPECT_THAT(generate(shape.source, conversation, two).tool_calls, IsEmpty());
  EXPECT_TRUE(overruled);
}

TEST_P(Calls, ARandomModelIsMadeToCall) {
  const Tool tool = {"g", "", R"({"required": ["room", "on", "any", "a b", "code", "note"], "properties": {
      "room": {"enum": ["\"hall\"", {"k": ["1"]}]}, "on": {"type": "boolean"}, "a b": {"const": 1},
      "any": {"type": "object", "maxProperties": 0}, "code": {"type": "string", "pattern": "^x.{0,3}$"},
      "note": {"type": "string", "minLength": 2, "maxLength": 4}}, "additionalProperties": false})"};
  const ChatCodec codec(tokenizer, {shape.source});
  conversation = {
      .messages = {user("u")}, .tools = {kTool, tool}, .tool_choice = {Mode::Named, "g"}, .reasoning_budget = 5};
  for (int round = 0; round < 6; ++round) {
    const Reply reply = generate(codec, conversation, {});
    SCOPED_TRACE(testing::PrintToString(reply));
    EXPECT_EQ(reply.content, "");
    ASSERT_THAT(reply.tool_calls, ElementsAre(testing::Field(&ToolCall::name, "g")));
    const jinja::Dict arguments = parse(reply.tool_calls[0].arguments).dict();
    ASSERT_EQ(arguments.size(), 6);
    EXPECT_TRUE(arguments.get("room") == "\"hall\"" || arguments.get("room") == parse(R"({"k": ["1"]})"));
    EXPECT_TRUE(arguments.get("on").is_bool() && arguments.get("any").is_dict() && arguments.get("a b") == parse("1"));
    EXPECT_TRUE(arguments.get("code").string().starts_with('x'));
    EXPECT_THAT(jinja::count_characters(arguments.get("note").string()), testing::AnyOf(2, 3, 4));
  }
}

// `generate` checks that the events add up, and that every whole call is JSON.
TEST_P(Calls, AnyMixtureOfPiecesGivesOnlyCallsThatFit) {
  const std::string call = shape.write("f", {{"s", "v"}, {"level", "1"}});
  std::vector<std::string> pieces = {call, call, think(), end_thought(), shape.closing, "```", "\n", " ", "é", "\xff"};
  for (size_t size = 3; size < call.size(); size += 7)
    pieces.insert(pieces.end(), {call.substr(0, size), call.substr(size)});
  const ChatCodec codec(tokenizer, {shape.source});
  limit = 400;
  for (int round = 0; round < 40; ++round) {
    std::string wish;
    for (size_t count = 1 + random() % 5; count > 0; --count) wish += pieces[random() % pieces.size()];
    SCOPED_TRACE(wish);
    for (const ToolCall& made : generate(codec, conversation, spell(wish)).tool_calls) {
      const jinja::Value level = parse(made.arguments).dict().get("level");
      EXPECT_TRUE(made.name == "f" && (level.is_undefined() || level == "1" || level == "2")) << made.arguments;
    }
    ASSERT_FALSE(HasFailure());
  }
}

INSTANTIATE_TEST_SUITE_P(, Calls, testing::ValuesIn(kShapes), testing::PrintToStringParamName());

}  // namespace
}  // namespace sluice
