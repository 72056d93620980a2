// What is particular to one shape of reply. calls_test.cpp has what holds for all.

#include "text/chat/speaker.h"

namespace sluice {
namespace {

using Mode = ToolChoice::Mode;
using testing::ElementsAre;
using testing::EndsWith;
using testing::HasSubstr;
using testing::Not;

const std::string kAnalysis = "<|channel|>analysis<|message|>";
const std::string kNext = "<|end|><|start|>assistant";
const std::string kFinal = "<|channel|>final<|message|>";

// As muse's: every message has a recipient, and a call's is the tool.
const std::string kRecipients =
    "{{ tools|tojson if tools }}{% for m in messages %}"
    "{% if m.reasoning_content %}<|start|>assistant to=self<|message|>{{ m.reasoning_content }}<|end|>{% endif %}"
    "{% for c in m.tool_calls|map(attribute='function') %}<|start|>assistant to={{ c.name }}<|message|>"
    "{{ c.arguments|tojson }}{{ '<|im_end|>' if loop.last else '<|end|>' }}{% else %}<|start|>{{ m.role }}"
    "{{ ' to=user' if m.role == 'assistant' }}<|message|>{{ m.content }}<|im_end|>{% endfor %}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}";

std::string xml(const std::string& parameters) {
  return "<tool_call>\n<function=f>\n" + parameters + "</function>\n</tool_call>";
}
std::string parameter(const std::string& name, const std::string& value) {
  return "<parameter=" + name + ">\n" + value + "\n</parameter>\n";
}
Conversation with_schema(std::string schema) {
  return {.messages = {user("u")}, .tools = {{"f", "", std::move(schema)}}};
}

using Formats = SpeakerTest;

TEST_F(Formats, HarmonySortsMessagesByChannel) {
  EXPECT_EQ(say(kHarmony, kAnalysis + "a\n" + kNext + kFinal + "\nb <|", hi()), (Reply{"a\n", "\nb <|"}));
  EXPECT_EQ(say(kHarmony, kAnalysis + "a" + kNext + kAnalysis + "b" + kFinal + "c" + kNext), (Reply{"a\n\nb", "c"}));
  EXPECT_EQ(say(kHarmony, "<|channel|>final <|constrain|>JSON<|message|>{}"), Reply{.content = "{}"});
  EXPECT_EQ(say(kHarmony, "to be headless"), Reply{.content = "to be headless"});
  EXPECT_EQ(say(kHarmony, "<|channel|>anal"), Reply{});
}

TEST_F(Formats, HarmonyAnswersWithoutItsMessageTag) {
  for (const std::string& answer : {std::string("It is 4."), std::string(200, 'x')}) {
    EXPECT_EQ(say(kHarmony, kAnalysis + "a" + kNext + "<|channel|>final" + answer), (Reply{"a", answer}));
    EXPECT_EQ(say(kHarmony, "<|channel|>final " + answer, hi()), (Reply{"", answer}));
  }
}

TEST_F(Formats, HarmonyCallsWhicheverWayTheHeaderRuns) {
  const std::string arguments = R"({"s": "<|end|>"})";
  for (const char* header :
       {"<|channel|>commentary to=functions.f <|constrain|>json", " to=functions.f<|channel|>commentary json",
        "<|channel|>analysis to=functions.f<|channel|>commentary", "<|channel|>commentary to=f json",
        "<|channel|>analysis to=f json", " to=f<|channel|>commentary"}) {
    EXPECT_EQ(say(kHarmony, kAnalysis + "a" + kNext + "<|channel|>commentary<|message|>b" + kNext + header +
                                "<|message|>«" + arguments + "»"),
              calls_f(arguments, "a", "b"));
  }
}

TEST_F(Formats, HarmonyCallsOnlyTheToolsThatItIsGiven) {
  for (const std::string header : {"<|channel|>commentary to=", "<|channel|>analysis to=", " to="}) {
    const Reply reply = generate(kHarmony, hi_with_tools(), header + R"(container.exec<|message|>{"cmd": []})");
    EXPECT_EQ(overruled, header + "c");
    EXPECT_THAT(reply.content + reply.reasoning, testing::Not(testing::HasSubstr("to=")));
  }
  EXPECT_EQ(say(kHarmony, "<|channel|>commentary to=user<|message|>a"), Reply{.content = "a"});
  EXPECT_EQ(say(kHarmony, " to=assistant" + kAnalysis + "a" + kNext + kFinal + "b"), (Reply{"a", "b"}));
  EXPECT_EQ(say(kHarmony, " to=user" + kFinal + "b", {.messages = {user("u")}, .tools = {{"user_info"}}}),
            Reply{.content = "b"});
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
  EXPECT_EQ(say(kHarmony, kAnalysis + "«<|start|>»" + kNext + kFinal + "\"«<|end|>»\"", conversation),
            (Reply{"<|start|>", "\"<|end|>\""}));
  conversation.messages.push_back(assistant("\"a"));
  EXPECT_EQ(say(kHarmony, "b\"", conversation), Reply{.content = "b\""});
}

TEST_F(Formats, HeadersAreLearnedFromTheTemplate) {
  const std::string thought = " to=self<|message|>a" + kNext;
  EXPECT_EQ(say(kRecipients, thought + " to=user<|message|>b to=f"), (Reply{"a", "b to=f"}));
  EXPECT_EQ(say(kRecipients, thought + R"( to=f<|message|>{"n": 1})"), calls_f(R"({"n": 1})", "a"));
  generate(kRecipients, hi_with_tools(), " to=unknown<|message|>{}");
  EXPECT_EQ(overruled, " to=un");
  Conversation conversation = hi_with_tools();
  conversation.tool_choice.mode = Mode::None;
  EXPECT_EQ(say(kRecipients, " to=user<|message|>b", conversation), Reply{.content = "b"});
}

TEST_F(Formats, GemmaArgumentsBecomeJson) {
  const auto call = [&](const std::string& arguments) {
    return say(kGemma, "<|tool_call>call:f" + arguments + "<tool_call|>", with_schema("{}"));
  };
  EXPECT_EQ(call("{s:<|\"|> a\n\"}\\n<|é<|\"|>,b:<|\"|><|\"|>}"), calls_f(R"({"s":" a\n\"}\\n<|é","b":""})"));
  EXPECT_EQ(call("{list:[{k:null},-1.5e-07,true,[]],<|\"|>a:b<|\"|>:{}}"),
            calls_f(R"({"list":[{"k":null},-1.5e-07,true,[]],"a:b":{}})"));
  EXPECT_EQ(call("{Due Date:1,ids[]:2,size (KiB):3}"), calls_f(R"json({"Due Date":1,"ids[]":2,"size (KiB)":3})json"));
}

TEST_F(Formats, GemmaCannotMakeAKeyOfPythonsKeywords) {
  for (const char* schema : {"{}", R"({"properties": {"path": {"type": "string"}}})"}) {
    generate(kGemma, with_schema(schema), "<|tool_call>call:f{path='a.txt'}<tool_call|>");
    EXPECT_EQ(overruled, "<|tool_call>call:f{path=");
  }
}

TEST_F(Formats, GemmaReasonsInAChannel) {
  const std::string call = "<|tool_call>call:f{}<tool_call|>";
  EXPECT_EQ(say(kGemma, "<|channel>thought\na\n<channel|>b" + call), calls_f("{}", "a", "b"));
  EXPECT_EQ(say(kGemma, "<|channel>thought\na" + call), calls_f("{}", "a"));
  EXPECT_EQ(say(kGemma + "<|channel>thought\n<channel|>", "<|channel>thought\n<channel|>b"), Reply{.content = "b"});
  EXPECT_EQ(generate(kGemma, hi_with_tools(), "a<|\"|>b" + call + "<channel|>"), calls_f("{}", "", "ab"))
      << "stray tags";
}

TEST_F(Formats, MistralCallsWithOrWithoutIds) {
  const Reply two = {"", "[a]", {{"", "f", R"({"n": 1})"}, {"", "f", "{}"}}};
  EXPECT_EQ(say(kMistral, R"([a][TOOL_CALLS]f[CALL_ID]abcdefghi[ARGS]{"n": 1}[TOOL_CALLS]f[ARGS]{})"), two);
  const std::string source =
      with_tools(R"({{ dict(c, id='123456789')|tojson }}{{ ', ' if not loop.last }})", "[TOOL_CALLS][", "]");
  EXPECT_EQ(say(source, R"([a][TOOL_CALLS] [{"name": "f", "arguments": {"n": 1}, "id": "abcdefghi"},)"
                        R"({"name":"f","arguments":{}}])"),
            two);
}

TEST_F(Formats, KimiHasItsNamesInItsIds) {
  const std::string source =
      "{{ tools|tojson if tools }}{% for m in messages %}{{ m.tool_call_id }}{{ m.content }}{% for c in m.tool_calls %}"
      "<|call_begin|>{{ c.id }}<|sep|>{{ c.function.arguments|tojson }}<|call_end|>{% endfor %}{% endfor %}";
  EXPECT_EQ(say(source, "<|call_begin|>functions.f:12<|sep|>{}<|call_end|>"), calls_f("{}"));
  const Conversation conversation = {
      .messages = {user("u"),
                   {MessageRole::Assistant, "", "", {{"call_x", "f", "{}"}}},
                   {.role = MessageRole::Tool, .content = " ok", .tool_call_id = "call_x"}}};
  EXPECT_EQ(ChatCodec(tokenizer, {source}).encode(conversation).text,
            "u<|call_begin|>functions.f:0<|sep|>{}<|call_end|>functions.f:0 ok");
}

TEST_F(Formats, PythonKeepsABackslashThatEscapesNothing) {
  EXPECT_EQ(say(kPython, R"(<|calls_begin|>[f(s='\d+\.py\n\é')]<|calls_end|>)"), calls_f(R"({"s":"\\d+\\.py\n\\é"})"));
}

TEST_F(Formats, PythonsKeywordsBecomeJson) {
  EXPECT_EQ(say(kPython, R"(<|calls_begin|>[f(s='it\'s ("x") ', flag=True, list=[{'k': None}, "a'"])]<|calls_end|>)"),
            calls_f(R"({"s":"it's (\"x\") ", "flag":true, "list":[{"k": null}, "a'"]})"));
}

TEST_F(Formats, JsonArgumentsPassExactly) {
  const std::string arguments = R"({ "s":"</tool_call> }\"\\\u00e9\ud83d\ude00é", "list":[1.50, -0, 1e3, {}] })";
  EXPECT_EQ(say(kHermes, "<tool_call>\n{\"name\": \"f\", \"arguments\": «" + arguments + "»}\n</tool_call>"),
            calls_f(arguments));
}

TEST_F(Formats, LlamaCallsAreToldFromJsonAnswers) {
  EXPECT_EQ(say(kLlama3, R"({"type": "function", "name": "f", "parameters": {"n": 1}})"), calls_f(R"({"n": 1})"));
  EXPECT_EQ(say(kLlama3, R"({"name": "f", "parameters": {}}; {"name": "f", "parameters": {}})").tool_calls.size(), 2);
  for (const char* text : {R"({"name": "fred", "age": 36})", "As in\n{\"name\": \"f\", \"parameters\": {}}", "{}"}) {
    EXPECT_EQ(say(kLlama3, text), Reply{.content = text});
  }
}

TEST_F(Formats, XmlStringsAreExact) {
  EXPECT_EQ(say(kQwenXml, xml(parameter("b", "007") + parameter("a", "  x\n") + parameter("s", ""))),
            calls_f(R"({"b":"007","a":"  x\n","s":""})"));
  EXPECT_EQ(say(kQwenXml, xml("<parameter=s>\na</parameter>\n")), calls_f(R"({"s":"a"})"));
  EXPECT_EQ(say(kQwenXml, xml(parameter("s", "a</parameter></function>b"))),
            calls_f(R"({"s":"a</parameter></function>b"})"));
  EXPECT_EQ(say(kQwenXml, xml("<parameter=level>\n1</parameter><parameter=n>\n2</parameter>")),
            calls_f(R"({"level":"1","n":2})"));
  EXPECT_EQ(say(kQwenXml, "<tool_call><function=f><parameter=s>a</parameter><parameter=n>1</parameter></function>"),
            calls_f(R"({"s":"a","n":1})"));
  EXPECT_EQ(say(kGlm, "<tool_call>f\n<arg_key>s</arg_key>\n<arg_value>\n007</b></arg_value>\n</tool_call>"),
            calls_f(R"({"s":"\n007</b>"})"));
}

TEST_F(Formats, XmlValuesAreTypedByTheSchema) {
  const std::string cases[][3] = {{"n", "7", "7"},
                                  {"flag", "True", "true"},
                                  {"list", "[1, 'a']", R"([1, "a"])"},
                                  {"list", R"(["</parameter>\n</function>"])", R"(["</parameter>\n</function>"])"},
                                  {"level", "1", R"("1")"},
                                  {"maybe", "None", "null"},
                                  {"maybe", "Nobody", R"("Nobody")"},
                                  {"maybe", "12", R"("12")"},
                                  {"maybe", "\"q\"", R"("\"q\"")"},
                                  {"s", "{\"k\": 1}", R"("{\"k\": 1}")"}};
  for (const auto& [name, text, json] : cases) {
    EXPECT_EQ(say(kQwenXml, xml(parameter(name, text))), calls_f(fmt::format("{{\"{}\":{}}}", name, json)));
  }
  EXPECT_EQ(say(kQwenXml, xml(parameter("a", "1.5") + parameter("b", "[1] x")), with_schema("{}")),
            calls_f(R"({"a":1.5,"b":"[1] x"})"));
  EXPECT_EQ(say(kQwenXml, xml(parameter("a", "1")), with_schema(R"({"additionalProperties": {"type": "string"}})")),
            calls_f(R"({"a":"1"})"));
}

TEST_F(Formats, XmlValuesAreTypedByTheBranchThatTheyAreIn) {
  const Conversation conversation = with_schema(R"({"oneOf": [
      {"properties": {"kind": {"const": "zip"}, "code": {"type": "string"}}, "required": ["kind", "code"]},
      {"properties": {"kind": {"const": "port"}, "code": {"type": "integer"}}, "required": ["kind", "code"]}]})");
  EXPECT_EQ(say(kQwenXml, xml(parameter("code", "1234") + parameter("kind", "zip")), conversation),
            calls_f(R"({"code":"1234","kind":"zip"})"));
  EXPECT_EQ(say(kQwenXml, xml(parameter("kind", "port") + parameter("code", "1234")), conversation),
            calls_f(R"({"kind":"port","code":1234})"));
}

TEST_F(Formats, ATemplateMayMarkWhichValuesAreStrings) {
  const Conversation conversation = with_schema(R"({"additionalProperties": {"type": ["string", "integer"]}})");
  EXPECT_EQ(say(kInvoke,
                "<calls><invoke name=\"f\"><arg name=\"a\" string=\"true\">1</arg>\n"
                "<arg name=\"b\" string=\"false\">1</arg>\n</invoke></calls>",
                conversation),
            calls_f(R"({"a":"1","b":1})"));
}

// The grammar alone would take "</function" for more of the value, and leave it there.
TEST_F(Formats, AnXmlCallCannotBeginToEndWhileAKeyIsMissing) {
  const std::string schema = R"({"properties": {"a": {"type": "string"}, "b": {"type": "string"}},
      "required": ["a", "b"], "additionalProperties": false})";
  const std::string source =
      with_tools("<tool_call>\n<function={{ c.name }}>\n" + kEachMember +
                 "<parameter={{ k }}>\n{{ v }}\n</parameter>\n{% endfor %}</function>\n</tool_call>");
  generate(source, with_schema(schema), xml(parameter("a", "x")));
  EXPECT_THAT(overruled.value_or(""), EndsWith("x\n</parameter>\n</"));
  generate(source, with_schema(schema), xml(parameter("a", "x") + parameter("b", "y") + parameter("c", "z")));
  EXPECT_THAT(overruled.value_or(""), EndsWith("y\n</parameter>\n<p"));
}

TEST_F(Formats, HundredsOfToolsAreAllEnforced) {
  Conversation conversation = hi();
  for (int number = 0; number < 200; ++number) {
    conversation.tools.push_back({fmt::format("f{}", number), "",
                                  fmt::format(R"({{"properties": {{"mode": {{"enum": ["a", "b{}"]}},
        "title": {{"type": "string", "minLength": 1}}, "text": {{"type": "string"}}}}}})",
                                              number)});
  }
  const ChatCodec codec(tokenizer, {kQwenXml});
  EXPECT_THAT(codec.encode(conversation).notices, ElementsAre());
  generate(codec, conversation, spell("<tool_call><function=f199><parameter=mode>b198</parameter></function>"));
  EXPECT_THAT(overruled.value_or(""), EndsWith("b198"));
}

TEST_F(Formats, QwenMayForgetItsOuterTag) {
  const std::string call = "<function=f>\n" + parameter("n", "1") + "</function>\n</tool_call>";
  EXPECT_EQ(say(kQwenXml, "Now:\n" + call), calls_f(R"({"n":1})", "", "Now:"));
  for (const char* text : {"<function=other>", "Write <function=f> to call it."}) {
    EXPECT_EQ(say(kQwenXml, text), Reply{.content = text});
  }
}

// As DeepSeek's first templates: calls count only where content is none, and their arguments must be text.
TEST_F(Formats, CallsTakeTheShapeThatATemplateNeeds) {
  const std::string source =
      "{% for m in messages %}[{% if m.content is none %}{% for c in m.tool_calls|map(attribute='function') %}"
      "{{ c.name + '<|sep|>' + c.arguments }}{% endfor %}{% else %}{{ m.content }}{% endif %}]{% endfor %}";
  Conversation conversation = hi_with_tools();
  conversation.messages.push_back({MessageRole::Assistant, "text", "", {{"1", "f", R"({"n":1})"}}});
  const std::string text = ChatCodec(tokenizer, {source}).encode(conversation).text;
  EXPECT_THAT(text, testing::ContainsRegex("^\\[# Tools.*Does things.*NAME<\\|sep\\|>JSON"));
  EXPECT_THAT(text, EndsWith(R"([hi][text][f<|sep|>{"n": 1}])"));
  EXPECT_THAT(warnings, ElementsAre(Not(HasSubstr("Hermes"))));
}

TEST_F(Formats, AShapeThatCannotBeLearnedGetsAStandIn) {
  for (const std::string& call : {std::string("<{{ c.name }}>{{ c.arguments|tojson }}</{{ c.name }}>"),
                                  "<call {{ c.name }}>" + kEachMember + "<{{ k }}>{{ v }}</{{ k }}>{% endfor %}</call>",
                                  std::string("{{ c.arguments|tojson }} to {{ c.name }}")}) {
    EXPECT_THAT(ChatCodec(tokenizer, {with_tools(call)}).encode(hi_with_tools()).notices,
                ElementsAre(HasSubstr("stand-in")));
  }
}

// As DeepSeek V2's.
TEST_F(Formats, TheSpaceThatATemplateWouldWriteIsNotTheReplys) {
  const std::string source = "{% for m in messages %}{{ m.role }}: {{ m.content }};{% endfor %}assistant:";
  EXPECT_EQ(say(source, "  a;", hi()).content, " a;");
  EXPECT_EQ(say(source, " b", {.messages = {user("u"), assistant("a")}}).content, " b");
}

}  // namespace
}  // namespace sluice
