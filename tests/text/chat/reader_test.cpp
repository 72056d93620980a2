#include <random>

#include "text/chat/fixture.h"
#include "text/jinja/json.h"
#include "text/stream/utf8_repairer.h"

namespace sluice {
namespace {

using Kind = ReplyEvent::Kind;
using Pieces = std::vector<std::string>;
using Calls = std::vector<ToolCall>;
using testing::ElementsAre;

struct Heard {
  Reply reply;
  std::vector<ReplyEvent> events;
  size_t events_before_finish = 0;
};

// Also checks what every reply promises.
Heard hear(ReplyReader& reader, const Tokenizer& tokenizer, const Pieces& pieces) {
  Heard heard;
  for (const std::string& piece : pieces) {
    for (const ReplyEvent& event : reader.read(token_of(tokenizer, piece))) heard.events.push_back(event);
  }
  heard.events_before_finish = heard.events.size();
  for (const ReplyEvent& event : reader.finish()) heard.events.push_back(event);
  Reply& sum = heard.reply;
  for (const ReplyEvent& event : heard.events) {
    EXPECT_TRUE(!event.text.empty() && event.text == repair_utf8(event.text)) << event.text;
    if (event.kind == Kind::Reasoning) sum.reasoning += event.text;
    if (event.kind == Kind::Text) sum.content += event.text;
    if (event.kind == Kind::ToolCall) sum.tool_calls.push_back({.name = event.text});
    if (event.kind == Kind::ToolArguments) sum.tool_calls.at(event.call).arguments += event.text;
  }
  sum.stop_string = reader.reply().stop_string;
  EXPECT_EQ(sum, reader.reply());
  for (const ToolCall& call : sum.tool_calls) {
    EXPECT_TRUE(jinja::parse_json(call.arguments, {}).value_or(jinja::Value()).is_dict()) << call.arguments;
  }
  return heard;
}

Heard say(const Pieces& pieces, const std::string& source = kChatMl, const Conversation& conversation = hi(),
          const Pieces& stops = {}) {
  const Tokenizer tokenizer = make_tokenizer(pieces);
  const ChatCodec codec(tokenizer, {source});
  return hear(*codec.make_reader(codec.encode(conversation), stops), tokenizer, pieces);
}

Heard say_raw(const Pieces& pieces, const Pieces& stops) {
  const Tokenizer tokenizer = make_tokenizer(pieces);
  return hear(*make_raw_reader(tokenizer, stops), tokenizer, pieces);
}

Pieces bytes_of(const std::string& text) {
  Pieces pieces;
  for (const char c : text) pieces.emplace_back(1, c);
  return pieces;
}

// The same whether it comes whole or a byte at a time.
Reply read(const std::string& text, const std::string& source) {
  Reply reply = say({text}, source, hi_with_tools()).reply;
  EXPECT_EQ(say(bytes_of(text), source, hi_with_tools()).reply, reply);
  return reply;
}

Reply calls_f(std::string arguments, std::string content = "") { return {"", content, {{"", "f", arguments}}}; }
std::string hermes(const std::string& arguments) {
  return "<tool_call>\n{\"name\": \"f\", \"arguments\": " + arguments + "}\n</tool_call>";
}
std::string xml(const std::string& parameters) {
  return "<tool_call>\n<function=f>\n" + parameters + "</function>\n</tool_call>";
}
std::string parameter(const std::string& name, const std::string& value) {
  return "<parameter=" + name + ">\n" + value + "\n</parameter>\n";
}

using Reader = ChatTest;

TEST_F(Reader, RepairsInvalidUtf8) { EXPECT_EQ(say({"A", "\xff", "B"}).reply.content, "A\uFFFDB"); }

TEST_F(Reader, SendsACharacterWhole) {
  EXPECT_THAT(say(bytes_of("😀")).events, ElementsAre(ReplyEvent{Kind::Text, "😀"}));
  EXPECT_EQ(say({"\xf0", "\x9f"}).reply.content, "\uFFFD");
}

TEST_F(Reader, NeverSendsPartOfAStopString) {
  EXPECT_EQ(say_raw({"ok", "?\n", "x"}, {"\n"}).reply, (Reply{.content = "ok?", .stop_string = "\n"}));
  EXPECT_EQ(say_raw({"ok", "EN", "<|im_end|>"}, {"END"}).reply, Reply{.content = "okEN"});
  EXPECT_EQ(say_raw({"ok", "EN", "D", "x"}, {"END"}).reply, (Reply{.content = "ok", .stop_string = "END"}));
}

TEST_F(Reader, LeavesRawTextAsItIs) {
  EXPECT_EQ(say_raw({"\n", "<think>", "a", "</think>", "\n"}, {}).reply, Reply{.content = "\n<think>a</think>\n"});
}

TEST_F(Reader, AppliesStopStringsToContentOnly) {
  EXPECT_EQ(say({"<think>", "END", "</think>", "yes", "END"}, kChatMl, hi(), {"END"}).reply,
            (Reply{"END", "yes", {}, "END"}));
  EXPECT_EQ(say({"E", hermes(R"({"s": "END"})")}, kHermes, hi_with_tools(), {"END"}).reply,
            calls_f(R"({"s": "END"})", "E"));
  EXPECT_EQ(say({"aEND" + hermes("{}")}, kHermes, hi_with_tools(), {"END"}).reply, (Reply{"", "a", {}, "END"}));
}

TEST_F(Reader, SeparatesReasoning) {
  EXPECT_EQ(read("\n<think>\na\n\nb\n</think>\n\n  c\n", kMayThink), (Reply{"a\n\nb", "  c\n"}));
  EXPECT_EQ(read("\na</think>b</think>", kAlwaysThinks), (Reply{"a", "b</think>"}));
  EXPECT_EQ(read("<think>cut </thi", kMayThink), Reply{"cut </thi"});
  EXPECT_EQ(read(" <thinker> <think>a</think>", kMayThink), Reply{.content = " <thinker> <think>a</think>"});
}

TEST_F(Reader, ReadsTagsThatAreControlTokensAndCountsReasoning) {
  const Tokenizer tokenizer = make_tokenizer({R"({"name":"f"})"}, TokenKind::Control);
  const ChatCodec codec(tokenizer, {kHermes});
  const auto reader = codec.make_reader(codec.encode(hi_with_tools()));
  const Pieces pieces = {"<think>", "a", "</think>", "<s>", "<tool_call>", R"({"name":"f"})", "</tool_call>"};
  EXPECT_EQ(hear(*reader, tokenizer, pieces).reply, (Reply{"a", "", {{"", "f", "{}"}}}));
  EXPECT_EQ(reader->reasoning_tokens(), 3);
}

TEST_F(Reader, TakesCallsInReasoningOnlyIfTheyEndTheReply) {
  EXPECT_EQ(read("<think>x" + hermes(R"({"s": "v"})"), kHermes), (Reply{"x", "", {{"", "f", R"({"s": "v"})"}}}));
  EXPECT_EQ(read("<think>use <tool_call> here</think>ok", kHermes), (Reply{"use <tool_call> here", "ok"}));
  EXPECT_EQ(read("<think>" + hermes("{}") + " no</think>ok", kHermes), (Reply{hermes("{}") + " no", "ok"}));
  EXPECT_EQ(read("<think>" + hermes("{}") + "</think>" + hermes("{}"), kHermes),
            (Reply{hermes("{}"), "", {{"", "f", "{}"}}}));
  EXPECT_EQ(read(R"(<think><tool_call>{"name": "f", "argu)", kHermes), Reply{R"(<tool_call>{"name": "f", "argu)"});
}

TEST_F(Reader, StreamsArgumentsAfterTheWholeName) {
  const Heard json = say({"a\n", R"(<tool_call>{"name": "f)", R"(", "arguments": {"s": "x)", R"(y"}}</tool_call>)"},
                         kHermes, hi_with_tools());
  EXPECT_THAT(json.events,
              ElementsAre(ReplyEvent{Kind::Text, "a"}, ReplyEvent{Kind::ToolCall, "f"},
                          ReplyEvent{Kind::ToolArguments, R"({"s": "x)"}, ReplyEvent{Kind::ToolArguments, R"(y"})"}));
  const Heard tagged =
      say({"<tool_call>\n<function=f>\n<parameter=s>\nx", "y\n</parameter>\n</function>"}, kQwenXml, hi_with_tools());
  EXPECT_THAT(tagged.events, ElementsAre(ReplyEvent{Kind::ToolCall, "f"}, ReplyEvent{Kind::ToolArguments, R"({"s":"x)"},
                                         ReplyEvent{Kind::ToolArguments, R"(y"})"}));
}

TEST_F(Reader, KeepsValidJsonArgumentsExactly) {
  const std::string arguments =
      R"({ "s" :"</tool_call> }\"\\\u00e9\ud83d\ude00é", "n":[1.50, -0, 123456789012345678901234, {}] })";
  EXPECT_EQ(read(hermes(arguments), kHermes), calls_f(arguments));
  EXPECT_EQ(read("Sure.\n\n" + hermes("{}") + "\n" + hermes(arguments) + "\n", kHermes),
            (Reply{"", "Sure.", {{"", "f", "{}"}, {"", "f", arguments}}}));
}

TEST_F(Reader, MendsMalformedJsonCalls) {
  const std::pair<std::string, std::string> cases[] = {
      {hermes("{\"s\": \"a\nb\\d\\ud83d\"}"), R"({"s": "a\nb\\d\\ud83d"})"},
      {hermes("{'s': 'it\\'s \"x\"', n: True, 'a': None,}"), R"({"s": "it's \"x\"", "n": true, "a": null})"},
      {hermes(R"({"s": "say "hi" now" "n": 1})"), R"({"s": "say \"hi\" now", "n": 1})"},
      {hermes(R"("{\"n\": 1}")"), R"({"n": 1})"},
      {hermes("null"), "{}"},
      {hermes("[1]"), R"({"input": [1]})"},
      {hermes("{}}"), "{}"},
      {R"(<tool_call>{"arguments": {"n": 1}, "name": "f"}</tool_call>)", R"({"n": 1})"},
      {R"(<tool_call>{{"name": "f", "n": 1}}</tool_call>)", R"({"n": 1})"},
      {"<tool_call>{\"name\": \"f\", \"arguments\": {\"n\": [1\n</tool_call>", R"({"n": [1]})"},
      {R"(<tool_call>{"name": "f", "arguments": {"s": "cut\u00)", R"({"s": "cut"})"},
      {R"(<tool_call>{"name": "f", "arguments": {"n": 1}}</tool_)", R"({"n": 1})"},
      {xml(parameter("n", "1")), R"({"n":1})"},
  };
  for (const auto& [text, arguments] : cases) EXPECT_EQ(read(text, kHermes), calls_f(arguments)) << text;
}

TEST_F(Reader, ReturnsWhatIsNoCallAsText) {
  for (const char* text : {"a <tool_call> b", "<tool_call>\n{\"x\": 1}\n</tool_call>", "<tool_call>{\"name\": \"f",
                           "a <tool_", "<tool_call>", "<function=other>", "</tool_call> \n", "{\"name\": \"f\"}"}) {
    EXPECT_EQ(read(text, kQwenXml), Reply{.content = text});
  }
  EXPECT_EQ(say({hermes("{}")}).reply, Reply{.content = hermes("{}")}) << "without tools";
  EXPECT_EQ(read("a" + hermes("{}") + " b", kHermes), calls_f("{}", "a b"));
}

TEST_F(Reader, EndsAnXmlValueAtATagOnItsLine) {
  const Calls expected = {{"", "f", R"({"s":"a"})"}, {"", "f", R"({"s":"b"})"}};
  EXPECT_EQ(read(xml("<parameter=s>\na</parameter>\n") + "\n" + xml(parameter("s", "b")), kQwenXml).tool_calls,
            expected);
  EXPECT_EQ(read(xml("<parameter=s>\na") + "\n" + xml(parameter("s", "b")), kQwenXml).tool_calls, expected);
}

TEST_F(Reader, KeepsXmlStringsExactly) {
  EXPECT_EQ(read(xml(parameter("b", "007") + parameter("a", "  x\n")), kQwenXml),
            calls_f(R"({"b":"007","a":"  x\n"})"));
  EXPECT_EQ(read(xml(parameter("s", "\n</parameter> \"<b>\"\n</function>\t") + parameter("a", "")), kQwenXml),
            calls_f(R"({"s":"\n</parameter> \"<b>\"\n</function>\t","a":""})"));
}

TEST_F(Reader, TypesXmlValuesByTheSchema) {
  const std::string cases[][3] = {{"n", " 7 ", "7"},
                                  {"n", "seven", R"("seven")"},
                                  {"flag", "True", "true"},
                                  {"list", "[1, 'a']", R"([1, "a"])"},
                                  {"level", "1", R"("1")"},
                                  {"maybe", "null", "null"},
                                  {"maybe", "12", R"("12")"},
                                  {"maybe", "\"q\"", R"("\"q\"")"},
                                  {"s", "{\"k\": 1}", R"("{\"k\": 1}")"},
                                  {"other", "1.5", "1.5"},
                                  {"other", "x", R"("x")"}};
  for (const auto& [name, text, json] : cases) {
    EXPECT_EQ(read(xml(parameter(name, text)), kQwenXml), calls_f(fmt::format("{{\"{}\":{}}}", name, json)));
  }
}

TEST_F(Reader, MendsMalformedXmlCalls) {
  EXPECT_EQ(read("<function=f>\n" + parameter("n", "1") + "</function>\n</tool_call>", kQwenXml),
            calls_f(R"({"n":1})"));
  EXPECT_EQ(read(xml("<parameter=a>\nx\n" + parameter("b", "y")), kQwenXml), calls_f(R"({"a":"x","b":"y"})"));
  EXPECT_EQ(read("<tool_call><function=f>" + parameter("a", "x") + "</tool_call>", kQwenXml), calls_f(R"({"a":"x"})"));
  EXPECT_EQ(read("<tool_call><function=f><parameter=a>\ncut", kQwenXml), calls_f(R"({"a":"cut"})"));
  EXPECT_EQ(read("<tool_call><function=f>oops", kQwenXml), calls_f("{}", "oops"));
}

TEST_F(Reader, TellsLlamaCallsFromJsonAnswers) {
  EXPECT_EQ(read(R"({"type": "function", "name": "f", "parameters": {"n": 1}})", kLlama3), calls_f(R"({"n": 1})"));
  EXPECT_EQ(read(R"({"name": "f", "parameters": {}}; {"name": "f", "parameters": {}})", kLlama3).tool_calls.size(), 2);
  for (const char* text : {R"({"name": "Ada", "age": 36})", R"(As in {"name": "f", "parameters": {}})", "{}"}) {
    EXPECT_EQ(read(text, kLlama3), Reply{.content = text});
  }
  EXPECT_EQ(say({R"({"answer": "lo)"}, kLlama3, hi_with_tools()).events_before_finish, 1);
}

TEST_F(Reader, GivesTheSameReplyForAnySplit) {
  const Pieces fragments = {"<think>",
                            "</think>",
                            "<tool_call>",
                            "</tool_call>",
                            "<function=f>",
                            "</function>",
                            "<parameter=s>",
                            "<parameter=list>",
                            "</parameter>",
                            R"({"name": "f")",
                            R"(, "arguments": )",
                            R"(<tool_call>{"name": "f", "arguments": {)",
                            "<tool_call><function=f><parameter=a>",
                            "{",
                            "}",
                            "[",
                            "]",
                            "\"",
                            "'",
                            ",",
                            ":",
                            "\\",
                            "\\ud83d",
                            "\n",
                            " ",
                            "<",
                            "1",
                            "é😀",
                            "\xff",
                            "\xf0\x9f",
                            "EN",
                            "END"};
  const std::string sources[] = {kHermes, kQwenXml, kLlama3, kAlwaysThinks};
  std::mt19937 random(7);
  for (int round = 0; round < 1500; ++round) {
    std::string text;
    for (size_t count = 1 + random() % 24; count > 0; --count) text += fragments[random() % fragments.size()];
    Pieces pieces;
    for (size_t at = 0; at < text.size(); at += pieces.back().size())
      pieces.push_back(text.substr(at, 1 + random() % 9));
    const Tokenizer tokenizer = make_tokenizer(pieces);
    const ChatCodec codec(tokenizer, {sources[round % 4]});
    const ChatPrompt prompt = codec.encode(hi_with_tools());
    SCOPED_TRACE(text);
    ASSERT_EQ(hear(*codec.make_reader(prompt, {"END"}), tokenizer, pieces).reply,
              hear(*codec.make_reader(prompt, {"END"}), tokenizer, bytes_of(text)).reply);
    ASSERT_FALSE(HasFailure());
  }
}

}  // namespace
}  // namespace sluice
