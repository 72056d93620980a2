// The formats of gpt-oss, Gemma 4, DeepSeek, Mistral and GLM, and a round trip through every published template.

#include <filesystem>
#include <random>

#include "text/chat/fixture.h"
#include "text/jinja/json.h"

namespace sluice {
namespace {

using Mode = ToolChoice::Mode;
using Texts = std::vector<std::string>;
using testing::ElementsAre;
using testing::EndsWith;
using testing::HasSubstr;
using testing::Not;

const Texts kTags = {"<think>",
                     "</think>",
                     "<tool_call>",
                     "</tool_call>",
                     "<|start|>",
                     "<|channel|>",
                     "<|constrain|>",
                     "<|message|>",
                     "<|end|>",
                     "<|channel>",
                     "<channel|>",
                     "<|tool_call>",
                     "<tool_call|>",
                     "<|\"|>",
                     "<｜Assistant｜>",
                     "<｜tool▁calls▁begin｜>",
                     "<｜tool▁call▁begin｜>",
                     "<｜tool▁sep｜>",
                     "<｜tool▁call▁end｜>",
                     "<｜tool▁calls▁end｜>",
                     "[TOOL_CALLS]",
                     "[CALL_ID]",
                     "[ARGS]",
                     "<arg_key>",
                     "</arg_key>",
                     "<arg_value>",
                     "</arg_value>"};

Tokenizer make_vocabulary(TokenKind tags) {
  TokenizerSpec spec = byte_level_spec({"to", "to=", "an", "ana", "anal", "analy", "analys", "analysi", "analysis"});
  for (const std::string& tag : kTags) add_token(spec, tag, tags);
  for (const char* end :
       {"<|im_end|>", "<|eot_id|>", "<|return|>", "<|call|>", "<turn|>", "<|tool_response>", "<｜end▁of▁sentence｜>"}) {
    add_token(spec, end, TokenKind::UserDefined);  // the tokenizer knows them
  }
  spec.eos = add_token(spec, "</s>", TokenKind::Control);
  return Tokenizer(std::move(spec));
}

const std::string kHarmony =
    with_tools(" to=functions.{{ c.name }}<|message|>{{ c.arguments|tojson }}") + "{# <|channel|>final<|message|> #}";
const std::string kGemma =
    with_tools(
        "<|tool_call>call:{{ c.name }}{ {% for k, v in c.arguments|items %}{{ k }}:<|\"|>{{ v }}<|\"|>{% endfor %} }") +
    "{# <|channel>thought #}";
const std::string kDeepSeekV3 = with_tools("function<｜tool▁sep｜>{{ c.name }}\n```json\n{{ c.arguments|tojson }}");
const std::string kDeepSeekV31 = with_tools("{{ c.name }}<｜tool▁sep｜>{{ c.arguments|tojson }}");
const std::string kMistral = with_tools("[TOOL_CALLS]{{ c.name }}[ARGS]{{ c.arguments|tojson }}");
const std::string kMistralList = with_tools("[TOOL_CALLS][{{ c|tojson }}]");
const std::string kGlm = with_tools(
    "<tool_call>{{ c.name }}{% for k, v in c.arguments|items %}<arg_key>{{ k }}</arg_key><arg_value>{{ v }}{% endfor "
    "%}");
const Texts kSources = {kHarmony, kGemma, kDeepSeekV3, kDeepSeekV31, kMistral, kMistralList, kGlm};

const std::string kAnalysis = "<|channel|>analysis<|message|>";
const std::string kNext = "<|end|><|start|>assistant";
const std::string kFinal = "<|channel|>final<|message|>";

jinja::Value parse(std::string_view json) { return jinja::parse_json(json, {}).value_or(jinja::Value()); }

Reply calls_f(std::string arguments, std::string reasoning = "", std::string content = "") {
  return {std::move(reasoning), std::move(content), {{"", "f", std::move(arguments)}}};
}

class Formats : public ChatTest {
 protected:
  // A model that says each of `wishes` if it is allowed to. Then it ends if it may, and otherwise draws at random.
  Reply generate(const ChatCodec& codec, const Conversation& conversation, std::span<const Token> wishes) {
    const ChatPrompt prompt = codec.encode(conversation);
    const auto guide = codec.make_guide(prompt);
    const auto reader = codec.make_reader(prompt);
    std::vector<uint32_t> mask(10);
    overruled = false;
    for (size_t step = 0; step < 20'000; ++step) {
      const bool masked = guide && guide->fill_mask(mask);
      Token token = step < wishes.size() ? wishes[step] : *tokenizer.eos();
      for (; masked && (mask[token / 32] >> token % 32 & 1) == 0; overruled = true) {
        token = static_cast<Token>(random() % (32 * mask.size()));
      }
      if (tokenizer.ends_generation(token)) break;
      if (guide) guide->accept(token);
      reader->read(token);
    }
    reader->finish();
    return reader->reply();
  }

  Reply generate(const std::string& source, const Conversation& conversation, const std::string& wishes = "") {
    return generate(ChatCodec(tokenizer, {source}), conversation, tokenizer.encode(wishes));
  }

  // The same whether its tags are control tokens or come a byte at a time.
  Reply read(const std::string& source, const std::string& text, const Conversation& conversation = hi_with_tools()) {
    const ChatCodec codec(tokenizer, {source});
    Reply reply = generate(codec, conversation, tokenizer.encode(text));
    std::vector<Token> bytes;
    for (const uint8_t byte : text) bytes.push_back(byte);
    EXPECT_EQ(generate(codec, conversation, bytes), reply);
    return reply;
  }

  Tokenizer tokenizer = make_vocabulary(TokenKind::Control);
  std::mt19937 random{5};
  bool overruled = false;
};

TEST_F(Formats, HarmonySortsMessagesByChannel) {
  EXPECT_EQ(read(kHarmony, kAnalysis + "a\n" + kNext + kFinal + "\nb <|", hi()), (Reply{"a\n", "\nb <|"}));
  EXPECT_EQ(read(kHarmony, kAnalysis + "a" + kNext + kAnalysis + "b" + kFinal + "c" + kNext), (Reply{"a\n\nb", "c"}));
  EXPECT_EQ(read(kHarmony, "<|channel|>final <|constrain|>JSON<|message|>{}"), Reply{.content = "{}"});
  EXPECT_EQ(read(kHarmony, "to be headless"), Reply{.content = "to be headless"});
  EXPECT_EQ(read(kHarmony, "<|channel|>anal"), Reply{});
}

TEST_F(Formats, HarmonyCallsWhicheverWayTheHeaderRuns) {
  const std::string arguments = R"({"s": "<|end|>"})";
  for (const char* header :
       {"<|channel|>commentary to=functions.f <|constrain|>json", " to=functions.f<|channel|>commentary json",
        "<|channel|>analysis to=functions.f<|channel|>commentary", "<|channel|>commentary to=f"}) {
    EXPECT_EQ(read(kHarmony, kAnalysis + "a" + kNext + "<|channel|>commentary<|message|>b" + kNext + header +
                                 "<|message|>" + arguments),
              calls_f(arguments, "a", "b"));
  }
  const std::string call = "<|channel|>commentary to=functions.f<|message|>";
  EXPECT_EQ(read(kHarmony, call), calls_f("{}"));
  EXPECT_EQ(read(kHarmony, call + R"({"s": "cut)"), calls_f(R"({"s": "cut"})"));
  EXPECT_EQ(read(kHarmony, call + "print(\"a\")\n<|end|>"), calls_f(R"({"input": "print(\"a\")\n"})"));
  EXPECT_EQ(read(kHarmony, call + "{}}" + kNext + call + "{}").tool_calls.size(), 2);
}

TEST_F(Formats, HarmonyKeepsToABudget) {
  Conversation conversation = hi();
  conversation.reasoning_budget = 2;
  EXPECT_EQ(generate(kHarmony, conversation, kAnalysis + "123<|start|>assistant" + kFinal + "b"), (Reply{"12", "b"}));
  EXPECT_EQ(generate(kHarmony, conversation, kAnalysis + "12" + kNext + kAnalysis + "3").reasoning, "12");
  conversation.thinking = false;
  EXPECT_EQ(generate(kHarmony, conversation, kAnalysis + "123").reasoning, "");
}

TEST_F(Formats, HarmonyHoldsItsAnswerToAFormat) {
  Conversation conversation = {.messages = {user("u")},
                               .response_format = {ResponseFormat::Kind::JsonSchema, R"({"type": "string"})"}};
  EXPECT_EQ(read(kHarmony, kAnalysis + "<|start|>" + kNext + kFinal + "\"<|end|>\"", conversation),
            (Reply{"<|start|>", "\"<|end|>\""}));
  conversation.messages.push_back(assistant("\"a"));
  EXPECT_EQ(read(kHarmony, "b\"", conversation), Reply{.content = "b\""});
}

TEST_F(Formats, GemmaArgumentsBecomeJson) {
  const auto call = [&](const std::string& arguments) {
    return read(kGemma, "<|tool_call>call:f" + arguments + "<tool_call|>");
  };
  EXPECT_EQ(call("{s:<|\"|> a\n\"}\\n<|é<|\"|>,first name:<|\"|><|\"|>}"),
            calls_f(R"({"s":" a\n\"}\\n<|é","first name":""})"));
  EXPECT_EQ(call("{list:[{k:None},-1.5e-07,true,[]],<|\"|>a:b<|\"|>:{}}"),
            calls_f(R"({"list":[{"k":null},-1.5e-07,true,[]],"a:b":{}})"));
  EXPECT_EQ(call(R"({"s": "<b>", n: 1)"), calls_f(R"({"s": "<b>", "n": 1})"));
  EXPECT_EQ(call(""), calls_f("{}"));
  EXPECT_EQ(read(kGemma, "<|tool_call>call:f{s:<|\"|>cut"), calls_f(R"({"s":"cut"})"));
}

TEST_F(Formats, GemmaReasonsInAChannel) {
  const std::string call = "<|tool_call>call:f{}<tool_call|>";
  EXPECT_EQ(read(kGemma, "<|channel>thought\na\n<channel|>b" + call), calls_f("{}", "a", "b"));
  EXPECT_EQ(read(kGemma, "<|channel>thought\na" + call), calls_f("{}", "a"));
  EXPECT_EQ(read(kGemma + "<|channel>thought\n<channel|>", "<|channel>thought\n<channel|>b"), Reply{.content = "b"});
  EXPECT_EQ(generate(kGemma, hi_with_tools(), "a<|\"|>b" + call + "<channel|>"), calls_f("{}", "", "ab"))
      << "stray tags";
}

TEST_F(Formats, DeepSeekTakesEitherOfItsFormats) {
  const std::string text =
      "a<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>f\n```json\n{\"s\": "
      "\"```\"}\n```<｜tool▁call▁end｜>\n"
      "<｜tool▁call▁begin｜>function<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>";
  for (const std::string& source : {kDeepSeekV3, kDeepSeekV31}) {
    EXPECT_EQ(read(source, text), (Reply{"", "a", {{"", "f", R"({"s": "```"})"}, {"", "function", "{}"}}}));
    EXPECT_EQ(read(source, "<｜tool▁call▁begin｜> is a {tag}"), Reply{.content = "<｜tool▁call▁begin｜> is a {tag}"});
  }
}

TEST_F(Formats, MistralCallsWithOrWithoutIds) {
  const Reply two = {"", "[a]", {{"", "f", R"({"n": 1})"}, {"", "f", "{}"}}};
  EXPECT_EQ(read(kMistral, R"([a][TOOL_CALLS]f[CALL_ID]abcdefghi[ARGS]{"n": 1}[TOOL_CALLS]f[ARGS]{})"), two);
  EXPECT_EQ(
      read(kMistralList, R"([a][TOOL_CALLS] [{"name": "f", "arguments": {"n": 1}, "id": "abcdefghi"}, {"name": "f"}])"),
      two);
}

TEST_F(Formats, GlmValuesAreTypedByTheSchema) {
  EXPECT_EQ(read(kGlm,
                 "<tool_call>f\n<arg_key>s</arg_key>\n<arg_value>\n007</b></arg_value>\n<arg_key>n</"
                 "arg_key><arg_value>7</arg_value>\n</tool_call>"),
            calls_f(R"({"s":"\n007</b>","n":7})"));
  EXPECT_EQ(read(kGlm, "<tool_call>f<arg_key>s</arg_key><arg_value>cut"), calls_f(R"({"s":"cut"})"));
  EXPECT_EQ(read(kGlm, "<tool_call> is a <tag>"), Reply{.content = "<tool_call> is a <tag>"});
}

// As DeepSeek's first templates: calls count only where content is none, and their arguments must be text.
TEST_F(Formats, CallsTakeTheShapeThatATemplateNeeds) {
  const std::string source =
      "{% for m in messages %}[{% if m.content is none %}{% for c in m.tool_calls|map(attribute='function') %}"
      "{{ c.name + '<｜tool▁sep｜>' + c.arguments }}{% endfor %}{% else %}{{ m.content }}{% endif %}]{% endfor %}";
  Conversation conversation = hi_with_tools();
  conversation.messages.push_back({MessageRole::Assistant, "text", "", {{"1", "f", R"({"n":1})"}}});
  const std::string text = ChatCodec(tokenizer, {source}).encode(conversation).text;
  EXPECT_THAT(text, testing::ContainsRegex("^\\[# Tools.*Does things.*NAME<｜tool▁sep｜>"));
  EXPECT_THAT(text, EndsWith(R"([hi][text][f<｜tool▁sep｜>{"n": 1}])"));
  EXPECT_THAT(warnings, ElementsAre(Not(HasSubstr("Hermes"))));
}

// As DeepSeek V2's.
TEST_F(Formats, TheSpaceThatATemplateWouldWriteIsNotTheReplys) {
  const std::string source = "{% for m in messages %}{{ m.role }}: {{ m.content }};{% endfor %}assistant:";
  EXPECT_EQ(read(source, "  a", hi()).content, " a");
  EXPECT_EQ(read(source, " b", {.messages = {user("u"), assistant("a")}}).content, " b");
}

TEST_F(Formats, ARandomModelIsMadeToCall) {
  const Tool tool = {"g", "", R"({"required": ["room", "on", "any", "a b", "code", "note"], "properties": {
      "room": {"enum": ["\"hall\"", {"k": ["1"]}]}, "on": {"type": "boolean"}, "any": {"type": "object", "maxProperties": 1},
      "a b": {"const": 1}, "code": {"type": "string", "pattern": "^x.{0,3}$"}, "note": {"type": "string", "minLength": 2, "maxLength": 4}}})"};
  for (const std::string& source : kSources) {
    const ChatCodec codec(tokenizer, {source});
    for (int round = 0; round < 10; ++round) {
      const Reply reply = generate(
          codec,
          {.messages = {user("u")}, .tools = {kTool, tool}, .tool_choice = {Mode::Named, "g"}, .reasoning_budget = 5},
          {});
      SCOPED_TRACE(testing::PrintToString(reply));
      EXPECT_EQ(reply.content, "");
      ASSERT_THAT(reply.tool_calls, ElementsAre(testing::Field(&ToolCall::name, "g")));
      const jinja::Dict arguments = parse(reply.tool_calls[0].arguments).dict();
      ASSERT_EQ(arguments.size(), 6);
      EXPECT_TRUE(arguments.get("room") == "\"hall\"" || arguments.get("room") == parse(R"({"k": ["1"]})"));
      EXPECT_TRUE(arguments.get("on").is_bool() && arguments.get("any").is_dict() &&
                  arguments.get("a b") == parse("1"));
      EXPECT_TRUE(arguments.get("code").string().starts_with('x'));
      EXPECT_THAT(jinja::count_characters(arguments.get("note").string()), testing::AnyOf(2, 3, 4));
    }
  }
}

TEST_F(Formats, AClosingTagInsideAConstrainedListIsText) {
  tokenizer = make_vocabulary(TokenKind::UserDefined);
  const Conversation conversation = {.messages = {user("u")}, .tools = {kTool}, .tool_choice = {Mode::Required}};
  const std::string list = R"(["\"</arg_value></parameter></function>\\"])";
  EXPECT_EQ(
      read(kGlm, "<tool_call>f<arg_key>list</arg_key><arg_value>" + list + "</arg_value></tool_call>", conversation),
      calls_f("{\"list\":" + list + "}"));
  EXPECT_EQ(read(kQwenXml,
                 "<tool_call>\n<function=f>\n<parameter=list>\n" + list + "\n</parameter>\n</function>\n</tool_call>",
                 conversation),
            calls_f("{\"list\":" + list + "}"));
}

TEST_F(Formats, ToolChoiceLimitsHowManyCallsThereAre) {
  const std::string deepseek = "<｜tool▁call▁begin｜>f<｜tool▁sep｜>{}<｜tool▁call▁end｜>";
  const Texts calls = {" to=functions.f<|message|>{}" + kNext,
                       "<|tool_call>call:f{}<tool_call|>",
                       deepseek,
                       deepseek,
                       "[TOOL_CALLS]f[ARGS]{}",
                       R"([TOOL_CALLS][{"name": "f"}])",
                       "<tool_call>f</tool_call>"};
  for (size_t i = 0; i < calls.size(); ++i) {
    SCOPED_TRACE(calls[i]);
    Conversation conversation = hi_with_tools();
    EXPECT_EQ(generate(kSources[i], conversation, calls[i] + calls[i]).tool_calls.size(), 2);
    conversation.parallel_tool_calls = false;
    EXPECT_EQ(generate(kSources[i], conversation, calls[i] + calls[i]), calls_f("{}"));
    conversation.tool_choice.mode = Mode::None;
    EXPECT_EQ(generate(kSources[i], conversation, calls[i]).tool_calls.size(), 0);
    EXPECT_TRUE(overruled);
  }
}

TEST_F(Formats, AnyMixtureOfTagsGivesValidCallsHoweverItIsSplit) {
  tokenizer = make_vocabulary(TokenKind::UserDefined);
  Texts fragments = {"<|tool_call>call:f{",
                     "<｜tool▁call▁begin｜>f<｜tool▁sep｜>{",
                     "[TOOL_CALLS]f[ARGS]{",
                     " to=functions.f<|message|>",
                     "<tool_call>f<arg_key>list</arg_key><arg_value>",
                     "</arg_value>",
                     "<arg_key>s<arg_value>",
                     "thought",
                     "analysis",
                     "```",
                     "é",
                     "\\u00"};
  for (const char c : std::string("{}[]\"',:\\\n <1f")) fragments.emplace_back(1, c);
  for (const std::string& tag : kTags) {
    if (!tokenizer.is_control(token_of(tokenizer, tag))) fragments.push_back(tag);
  }
  for (int round = 0; round < 700; ++round) {
    std::string text = round % 2 == 0 ? "" : fragments[round % 5];
    for (size_t count = random() % 20; count > 0; --count) text += fragments[random() % fragments.size()];
    SCOPED_TRACE(text);
    for (const ToolCall& call : read(kSources[round % kSources.size()], text).tool_calls)
      EXPECT_TRUE(parse(call.arguments).is_dict()) << call.arguments;
    ASSERT_FALSE(HasFailure());
  }
}

class PublishedFormats : public Formats {
 protected:
  void SetUp() override {
    Formats::SetUp();
    if (!std::filesystem::is_directory(folder)) GTEST_SKIP() << folder << " is absent";
  }
  ChatTemplates source(const std::string& name) const { return read_chat_template_file(folder / (name + ".jinja")); }

  const std::filesystem::path folder = "../shared/chat-templates";
};

// A template shows how its model writes, so what it renders must be allowed by tool_choice, and read back the same.
TEST_F(PublishedFormats, ATurnReadsBackAsItIsRendered) {
  const Tool tool = {"f", "Does things",
                     R"({"type": "object", "properties": {"s": {"type": "string"}, "B": {"type": "string"},
      "n": {"type": "integer"}, "list": {"type": "array", "items": {"type": "object"}}}})"};
  const std::string arguments = R"({"s": " a\n\"<b>\" é\n", "B": "007", "n": 7, "list": [{"k": [true, 1.5]}]})";
  struct Case {
    std::string name;
    size_t calls = 2;
    bool reasons = false;
    size_t warnings = 0;
  };
  for (const Case& each : std::vector<Case>{{"Qwen-Qwen2.5-7B-Instruct"},
                                            {"Qwen-Qwen3-0.6B", 2, true},
                                            {"Qwen3-Coder"},
                                            {"GLM-4.7-Flash", 2, true},
                                            {"Qwen3.5-4B", 2, true},
                                            {"NousResearch-Hermes-3-Llama-3.1-8B-tool_use"},
                                            {"meta-llama-Llama-3.1-8B-Instruct", 1},
                                            {"meta-llama-Llama-3.2-3B-Instruct", 1},
                                            {"openai-gpt-oss-120b", 1, true},
                                            {"google-gemma-4-31B-it", 2, true},
                                            {"Mistral-Small-3.2-24B-Instruct-2506"},
                                            {"deepseek-ai-DeepSeek-V3.1", 2, false, 1},
                                            {"deepseek-ai-DeepSeek-R1-Distill-Qwen-32B", 2, false, 1},
                                            {"HuggingFaceTB-SmolLM3-3B", 2, false, 1}}) {
    SCOPED_TRACE(each.name);
    warnings.clear();
    const ChatCodec codec(tokenizer, source(each.name));
    Conversation asking = {.messages = {user("hi")}, .tools = {tool}, .thinking = each.reasons};
    Conversation answered = asking;
    answered.messages.push_back(
        {MessageRole::Assistant, "", each.reasons ? "Hm,\n\nso." : "", {each.calls, {"call_1", "f", arguments}}});
    answered.add_generation_prompt = false;
    const std::vector<Token> prompt = codec.encode(asking).tokens;
    const std::vector<Token> whole = codec.encode(answered).tokens;
    EXPECT_EQ(warnings.size(), each.warnings);

    const std::span<const Token> turn(std::mismatch(whole.begin(), whole.end(), prompt.begin(), prompt.end()).first,
                                      whole.end());
    SCOPED_TRACE(tokenizer.decode(turn));
    for (const Mode mode : {Mode::Auto, Mode::Required}) {
      asking.tool_choice.mode = mode;
      const Reply reply = generate(codec, asking, turn);
      EXPECT_FALSE(overruled);
      EXPECT_EQ(reply.reasoning + reply.content, answered.messages[1].reasoning);
      ASSERT_EQ(reply.tool_calls.size(), each.calls);
      for (const ToolCall& call : reply.tool_calls)
        EXPECT_TRUE(call.name == "f" && parse(call.arguments) == parse(arguments));
    }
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
    EXPECT_THAT(text, testing::AllOf(HasSubstr("@reasoning\n\n@text"), EndsWith(ending)));
  }
  EXPECT_THAT(warnings, ElementsAre());
}

TEST_F(PublishedFormats, ASchemaThatTheTemplateCannotShowLeavesTheFormatAlone) {
  const Tool tool = {"f", "Does things", R"({"properties": {"n": {"type": "integer", "enum": [1, 2], "default": 1}}})"};
  const ChatCodec codec(tokenizer, source("openai-gpt-oss-120b"));
  const Conversation conversation = {.messages = {user("u")}, .tools = {tool}};
  EXPECT_THAT(codec.encode(conversation).text, HasSubstr("Does things"));
  EXPECT_EQ(generate(codec, conversation, tokenizer.encode(" to=functions.f<|message|>{}")), calls_f("{}"));
  EXPECT_THAT(warnings, ElementsAre(HasSubstr("described in the system message")));
}

}  // namespace
}  // namespace sluice
