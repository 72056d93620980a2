// Every published template, by what it renders itself.

#include <filesystem>
#include <map>
#include <regex>
#include <set>

#include "text/chat/speaker.h"

namespace sluice {
namespace {

using Mode = ToolChoice::Mode;
using testing::AllOf;
using testing::ElementsAre;
using testing::EndsWith;
using testing::HasSubstr;
using testing::IsEmpty;

// With these the models end their turns.
const std::vector<std::string> kEnds = {"<|im_end|>",
                                        "<|eot_id|>",
                                        "<|eom_id|>",
                                        "<|return|>",
                                        "<|call|>",
                                        "<turn|>",
                                        "<|tool_response>",
                                        "</s>",
                                        "<｜end▁of▁sentence｜>",
                                        "<seed:eos>",
                                        "<|END_OF_TURN_TOKEN|>",
                                        "<|ifm|im_end|>",
                                        "<|end_of_msg|>",
                                        "<end_of_sentence>",
                                        "[e~[",
                                        "<SPECIAL_12>",
                                        "<sep>",
                                        "<|end_of_text|>",
                                        "<|role_end|>",
                                        "<|eot|>",
                                        "</assistant>",
                                        "<|calls|>",
                                        "<｜hy_eos:opensource｜>",
                                        "<|content_model_end_sampling|>",
                                        "<|assistant_end|>"};

// These render no call, or fail in jinja2 as they do here. MiniMax M3 nests XML, which is a shape of its own.
const std::set<std::string> kStandIns = {"HuggingFaceTB-SmolLM3-3B",
                                         "google-gemma-2-2b-it",
                                         "Kimi-K2-Instruct",
                                         "Kimi-K2-Thinking",
                                         "LFM2-8B-A1B",
                                         "LFM2.5-Instruct",
                                         "Qwen3-ASR",

                                         "microsoft-Phi-3.5-mini-instruct",
                                         "MiniMax-M3"};
// These fail on any conversation that transformers could give them.
const std::set<std::string> kUnusable = {"fireworks-ai-llama-3-firefunction-v2", "google-translategemma-4b-it"};

class PublishedFormats : public SpeakerTest {
 protected:
  void SetUp() override {
    SpeakerTest::SetUp();
    for (const char* folder : {"../shared/chat-templates", "../shared/more-templates"}) {
      if (!std::filesystem::is_directory(folder)) GTEST_SKIP() << folder << " is absent";
      for (const auto& file : std::filesystem::directory_iterator(folder)) files[file.path().stem()] = file.path();
    }
  }

  ChatTemplates source(const std::string& name) const { return read_chat_template_file(files.at(name)); }

  // The rendering of the last message, less what the prompt for it holds.
  std::vector<Token> last_turn(const ChatCodec& codec, Conversation conversation) const {
    conversation.add_generation_prompt = false;
    const std::string whole = codec.encode(conversation).text;
    conversation.messages.pop_back();
    conversation.add_generation_prompt = true;
    const std::string prompt = codec.encode(conversation).text;
    size_t at = whole.rfind("@hi");
    size_t done = prompt.rfind("@hi");
    // Templates differ from their own prompts in line breaks and in tags for reasoning.
    for (size_t next = at; next < whole.size() && done < prompt.size(); ++done) {
      if (whole[next] != prompt[done] && prompt[done] != '\n') break;
      if (whole[next] == prompt[done]) ++next;
      if (prompt[done] == '>' || prompt[done] == '\n' || done + 1 == prompt.size()) at = next;
    }
    // Command R+ puts instructions between the user's message and its prompt.
    constexpr std::string_view kCommandR = "<|CHATBOT_TOKEN|>";
    if (whole.compare(at, kCommandR.size(), kCommandR) == 0) at += kCommandR.size();
    return tokenizer.encode(whole.substr(at));
  }

  void expect_round_trip(const std::string& name);

  std::map<std::string, std::filesystem::path> files;
};

void PublishedFormats::expect_round_trip(const std::string& name) {
  const Tool tool = {"f", "Does things", R"({"type": "object", "properties": {
      "s": {"type": "string", "description": ""}, "B": {"type": "string", "description": ""},
      "n": {"type": "integer", "description": ""}, "on": {"type": "boolean", "description": ""},
      "list": {"type": "array", "items": {"type": "object"}, "description": ""}}})"};
  const Tool other = {"f_2", "Waits"};
  // LFM2.5 escapes no quotes, so what it renders of them is not what its model writes.
  const std::string text = name.starts_with("LFM2.5") ? R"(" a\n<b> é\n")" : R"(" a\n\"<b>\" é\n")";
  const std::string arguments =
      R"({"s": )" + text + R"(, "B": "007", "n": 7, "on": true, "list": [{"k": [true, 1.5]}]})";
  const ChatCodec codec(tokenizer, source(name));
  Conversation asking = {.messages = {user("@hi")}, .tools = {tool, other}, .thinking = true};
  if (name == "tencent-Hy3") asking.reasoning_effort = ReasoningEffort::High;  // its only switch
  EXPECT_THAT(codec.encode(asking).notices, IsEmpty());

  // A template that cannot render reasoning is asked for none.
  Conversation answered = asking;
  ChatMessage& reply = answered.messages.emplace_back(ChatMessage{MessageRole::Assistant, "Yes.", "Hm,\n\nso."});
  const auto shows = [&](const std::string& part) {
    return tokenizer.decode(last_turn(codec, answered)).find(part) != std::string::npos;
  };
  const auto fit_thinking = [&] {
    answered.thinking = true;
    asking.thinking = answered.thinking = shows(reply.reasoning);
    return *asking.thinking ? reply.reasoning : "";
  };
  std::string reasoning = fit_thinking();
  Reply heard = generate(codec, asking, last_turn(codec, answered));
  EXPECT_EQ(heard.reasoning, reasoning);
  EXPECT_THAT(heard.content, testing::MatchesRegex("\\s*Yes\\.\\s*"));

  reply.content.clear();
  reply.tool_calls = {{"call_1", "f", arguments}, {"call_2", "f_2", "{}"}};
  // A template that takes one call a message gives each a turn, and the model would have ended after the first.
  reasoning = fit_thinking();
  std::vector<Token> turn = last_turn(codec, answered);
  const auto end = std::ranges::find_if(turn, [&](Token token) { return tokenizer.ends_generation(token); });
  if (tokenizer.decode({turn.begin(), end}).find("f_2") == std::string::npos || name.starts_with("GigaChat") ||
      name.starts_with("llm-jp")) {
    reply.tool_calls.pop_back();
    reasoning = fit_thinking();
    turn = last_turn(codec, answered);
  }
  SCOPED_TRACE(tokenizer.decode(turn));
  for (const Mode mode : {Mode::Auto, Mode::Required}) {
    asking.tool_choice.mode = mode;
    heard = generate(codec, asking, turn);
    EXPECT_EQ(heard.reasoning, reasoning);
    if (mode == Mode::Auto) {
      EXPECT_EQ(overruled, std::nullopt);
    }
    EXPECT_EQ(heard.content, "");
    ASSERT_EQ(heard.tool_calls.size(), reply.tool_calls.size()) << overruled.value_or("");
    for (size_t index = 0; index < reply.tool_calls.size(); ++index) {
      EXPECT_EQ(heard.tool_calls[index].name, reply.tool_calls[index].name);
      EXPECT_TRUE(parse(heard.tool_calls[index].arguments) == parse(reply.tool_calls[index].arguments))
          << heard.tool_calls[index].arguments;
    }
  }
  asking.tool_choice = {Mode::Named, "f_2"};
  asking.reasoning_budget = 2;
  heard = generate(codec, asking, {});
  EXPECT_EQ(heard.content, "");
  EXPECT_THAT(heard.tool_calls, ElementsAre(testing::Field(&ToolCall::name, "f_2")));
}

// A template shows how its model writes, so what it renders must be allowed, and read back the same.
TEST_F(PublishedFormats, ATurnReadsBackAByteAtATime) {
  tokenizer = make_vocabulary(TokenKind::Control, {}, kEnds);
  for (const auto& [name, path] : files) {
    SCOPED_TRACE(name);
    if (!kStandIns.contains(name) && !kUnusable.contains(name)) expect_round_trip(name);
  }
}

TEST_F(PublishedFormats, ATurnReadsBackWhereItsTagsAreTokens) {
  const std::regex tag(R"(<\|[\w:"|]+>|<\w+\|>|<｜[^<>D]+｜>|｜DSML｜|</?(think|tool_call|arg_\w+)>|\[/?[A-Z_]{4,}\])");
  for (const auto& [name, path] : files) {
    if (kStandIns.contains(name) || kUnusable.contains(name)) continue;
    SCOPED_TRACE(name);
    const std::string text = source(name).chat;
    std::set<std::string> tags(std::sregex_token_iterator(text.begin(), text.end(), tag), {});
    for (const std::string& end : kEnds) tags.erase(end);
    tokenizer = make_vocabulary(TokenKind::Control, {tags.begin(), tags.end()}, kEnds);
    expect_round_trip(name);
  }
}

TEST_F(PublishedFormats, Lfm2KeepsItsOwnCallsWhereItsTemplateShowsNone) {
  tokenizer = make_vocabulary(TokenKind::Control, {"<|tool_call_start|>", "<|tool_call_end|>"});
  for (const char* name : {"LFM2-8B-A1B", "LFM2.5-Instruct"}) {
    expect_round_trip(name);
    EXPECT_EQ(generate(ChatCodec(tokenizer, source(name)), hi_with_tools(),
                       spell(R"(<|tool_call_start|>[f(s="a")]<|tool_call_end|>So.)")),
              calls_f(R"({"s":"a"})", "", "So."));
  }
}

TEST_F(PublishedFormats, TheOthersSayThatAFormatStandsIn) {
  for (const std::string& name : kStandIns) {
    SCOPED_TRACE(name);
    const ChatCodec codec(tokenizer, source(name));
    EXPECT_THAT(codec.encode(hi_with_tools()).notices, ElementsAre(HasSubstr("stand-in")));
    EXPECT_THAT(codec.encode(hi()).notices, IsEmpty());
    EXPECT_EQ(generate(codec, hi_with_tools(), spell(R"(<tool_call>{"name": "f", "arguments": {}}</tool_call>)")),
              calls_f("{}"));
  }
}

// Given text beside a call, Gemma 4's template would end the turn and start no other, and gpt-oss's would refuse.
TEST_F(PublishedFormats, TheModelGoesOnAfterAResultEvenIfItSpokeBeforeItsCall) {
  Conversation conversation = hi_with_tools();
  conversation.messages.push_back({MessageRole::Assistant, "@text", "@reasoning", {{"1", "f", "{}"}}});
  conversation.messages.push_back({.role = MessageRole::Tool, .content = "@result", .tool_call_id = "1"});
  for (const auto& [name, ending] : {std::pair{"google-gemma-4-31B-it", "@result<|\"|>}<tool_response|>"},
                                     {"openai-gpt-oss-120b", "@result\"<|end|><|start|>assistant"}}) {
    const std::string text = ChatCodec(tokenizer, source(name)).encode(conversation).text;
    EXPECT_THAT(text, AllOf(HasSubstr("@reasoning\n\n@text"), EndsWith(ending)));
  }
  EXPECT_THAT(warnings, IsEmpty());
}

TEST_F(PublishedFormats, ASchemaThatTheTemplateCannotShowLeavesTheFormatAlone) {
  const Tool tool = {"f", "Does things", R"({"properties": {"n": {"type": "integer", "enum": [1, 2], "default": 1}}})"};
  const ChatCodec codec(tokenizer, source("openai-gpt-oss-120b"));
  const Conversation conversation = {.messages = {user("u")}, .tools = {tool}};
  EXPECT_THAT(codec.encode(conversation).text, HasSubstr("Does things"));
  EXPECT_EQ(generate(codec, conversation, tokenizer.encode(" to=functions.f<|message|>{}")), calls_f("{}"));
  EXPECT_THAT(warnings, ElementsAre(HasSubstr("described in the system message")));
}

TEST_F(PublishedFormats, AHistoryMayBeOnlyACallAndItsResult) {
  const Conversation conversation = {
      .messages = {{MessageRole::Assistant, "", "", {{"1", "f", R"({"s": "@call"})"}}},
                   {.role = MessageRole::Tool, .content = "@result", .tool_call_id = "1"}},
      .tools = {kTool}};
  for (const auto& [name, path] : files) {
    if (kUnusable.contains(name) || name == "Qwen3-ASR") continue;
    SCOPED_TRACE(name);
    const std::string text = ChatCodec(tokenizer, source(name)).encode(conversation).text;
    EXPECT_THAT(text, AllOf(HasSubstr("@call"), HasSubstr("@result")));
  }
}

TEST_F(PublishedFormats, NoResultIsLostWhereverItStands) {
  const ChatMessage call = {MessageRole::Assistant, "", "", {{"1", "f", R"({"s": "@call"})"}}};
  const ChatMessage result = {.role = MessageRole::Tool, .content = "@result", .tool_call_id = "1"};
  const std::vector<std::vector<ChatMessage>> histories = {
      {user("u"), call, {MessageRole::Developer, "@between"}, result},
      {user("u"), call, user("@between"), result},
      {user("u"), call, user("@between"), assistant("a"), result},
      {user("@call @between"), result}};
  for (const auto& [name, path] : files) {
    if (kUnusable.contains(name) || name == "Qwen3-ASR") continue;
    SCOPED_TRACE(name);
    const ChatCodec codec(tokenizer, source(name));
    for (const std::vector<ChatMessage>& messages : histories) {
      EXPECT_THAT(codec.encode({.messages = messages, .tools = {kTool}}).text,
                  AllOf(HasSubstr("@call"), HasSubstr("@between"), HasSubstr("@result")));
    }
  }
}

TEST_F(PublishedFormats, AnAgentsHistoryKeepsItsTextAndItsFormat) {
  const ChatMessage call = {MessageRole::Assistant, "@text", "", {{"1", "f", "{}"}}};
  const ChatMessage result = {.role = MessageRole::Tool, .content = "r", .tool_call_id = "1"};
  for (const auto& [name, path] : files) {
    if (kUnusable.contains(name) || kStandIns.contains(name)) continue;
    SCOPED_TRACE(name);
    const ChatCodec codec(tokenizer, source(name));
    const std::vector<Tool> tools = {{"f", "Waits"}};
    const std::string text = codec.encode({.messages = {user("u"), call, result}, .tools = tools}).text;
    if (name.find("Mistral-Small") == std::string::npos && name.find("Nemo-") == std::string::npos) {
      EXPECT_THAT(text, HasSubstr("@text"));
    }
    const Conversation broken_off = {.messages = {user("u"), call, result, user("v"), assistant(""), user("w")},
                                     .tools = tools};
    EXPECT_THAT(codec.encode(broken_off).notices, IsEmpty());
  }
}

TEST_F(PublishedFormats, ReasoningIsContinuedAfterTheTemplatesOwnOpening) {
  const Conversation conversation = {.messages = {user("u"), {MessageRole::Assistant, "", "r"}}};
  EXPECT_THAT(ChatCodec(tokenizer, source("muse-glimmer")).encode(conversation).text,
              EndsWith("assistant to=self<|message|>r"));
  EXPECT_THAT(ChatCodec(tokenizer, source("MiniMax-M3")).encode(conversation).text,
              testing::Not(HasSubstr("\n\n<mm:think>")));
}

TEST_F(PublishedFormats, MinistralSeesItsReasoningAgain) {
  const Conversation conversation = {.messages = {user("u"), {MessageRole::Assistant, "a", "r"}, user("v")}};
  EXPECT_THAT(ChatCodec(tokenizer, source("mistralai-Ministral-3-14B-Reasoning-2512")).encode(conversation).text,
              HasSubstr("[THINK]r[/THINK]a"));
}

TEST_F(PublishedFormats, AnAnswerMayQuoteAnyTag) {
  const std::string answer = "@a <think> b </think> c <|channel> d <channel|> e <|channel|>final<|message|> f";
  for (const auto& [name, path] : files) {
    if (kUnusable.contains(name) || name == "Qwen3-ASR" || name == "muse-spark") continue;  // that one escapes "<|"
    SCOPED_TRACE(name);
    const Conversation conversation = {.messages = {user("u"), assistant(answer), user("v")}};
    EXPECT_THAT(ChatCodec(tokenizer, source(name)).encode(conversation).text, HasSubstr(answer));
  }
}

TEST_F(PublishedFormats, FieldsBehindReferencesAndUnionsAreShown) {
  const Tool tool = {"f", "Does things", R"({"type": "object", "properties": {
      "to": {"$ref": "#/$defs/Place", "description": "Where"}, "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
      "stops": {"type": "array", "items": {"$ref": "#/$defs/Place"}}}, "$defs": {"Place": {"type": "object",
      "properties": {"city": {"type": "string"}, "near": {"$ref": "#/$defs/Place"}}, "required": ["city"]}}})"};
  const Conversation conversation = {.messages = {user("u")}, .tools = {tool}};
  const std::string text = ChatCodec(tokenizer, source("google-gemma-4-31B-it")).encode(conversation).text;
  EXPECT_THAT(text, HasSubstr(R"(to:{description:<|"|>Where<|"|>,properties:{city:{type:<|"|>STRING<|"|>},near:{)"));
  EXPECT_THAT(text, HasSubstr(R"(note:{nullable:true,type:<|"|>STRING<|"|>})"));
  EXPECT_THAT(text, testing::Not(HasSubstr(R"(type:<|"|><|"|>)")));
  EXPECT_THAT(ChatCodec(tokenizer, source("openai-gpt-oss-120b")).encode(conversation).text, HasSubstr("city: "));
  EXPECT_THAT(ChatCodec(tokenizer, source("Qwen3.8")).encode(conversation).text, HasSubstr("#/$defs/Place"))
      << "a template that shows the schema gets it unchanged";
}

TEST_F(PublishedFormats, OptionalFieldsAndThoseNamedAsKeywordsAreShown) {
  const Tool tool = {"f", "Does things", R"({"type": "object", "properties": {
      "description": {"type": "string", "description": "@keyword"}, "mode": {"enum": [null, "@listed"]},
      "kind": {"const": "@only"}, "at": {"type": ["object", "null"], "properties": {"@field": {"type": "string"}}}}})"};
  const Tool either = {"g", "Chooses", R"({"oneOf": [{"properties": {"@left": {"type": "string"}}},
      {"properties": {"@right": {"type": "string"}}}]})"};
  for (const char* name : {"google-gemma-4-31B-it", "gemma-4-E2B-it", "openai-gpt-oss-120b"}) {
    const std::string text =
        ChatCodec(tokenizer, source(name)).encode({.messages = {user("u")}, .tools = {tool, either}}).text;
    for (const char* part : {"@keyword", "@listed", "@only", "@field", "@left", "@right"}) {
      EXPECT_THAT(text, AllOf(HasSubstr(part), testing::Not(testing::ContainsRegex("\uFDD0|None")))) << name;
    }
  }
  EXPECT_THAT(warnings, IsEmpty());
}

}  // namespace
}  // namespace sluice
