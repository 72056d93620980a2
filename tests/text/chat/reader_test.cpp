#include <map>

#include "text/chat/speaker.h"

namespace sluice {
namespace {

using Kind = ReplyEvent::Kind;
using Pieces = std::vector<std::string>;
using testing::ElementsAre;

struct Heard {
  Reply reply;
  std::vector<ReplyEvent> events;
  size_t events_before_finish = 0;
};

Heard hear(ReplyReader& reader, const Tokenizer& tokenizer, const Pieces& pieces) {
  Heard heard;
  for (const std::string& piece : pieces) {
    for (const ReplyEvent& event : reader.read(token_of(tokenizer, piece))) heard.events.push_back(event);
  }
  heard.events_before_finish = heard.events.size();
  for (const ReplyEvent& event : reader.finish()) heard.events.push_back(event);
  add_events(heard.events, heard.reply);
  expect_sum(heard.reply, reader.reply());
  heard.reply = reader.reply();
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

// The same whether it comes whole or a byte at a time, where the vocabulary has no tags.
Reply read(const std::string& text, const std::string& source) {
  const Tokenizer tokenizer = make_tokenizer({text}, TokenKind::Unused);
  const ChatCodec codec(tokenizer, {source});
  const ChatPrompt prompt = codec.encode(hi_with_tools());
  Reply reply = hear(*codec.make_reader(prompt), tokenizer, {text}).reply;
  EXPECT_EQ(hear(*codec.make_reader(prompt), tokenizer, bytes_of(text)).reply, reply);
  return reply;
}

std::string hermes(const std::string& arguments) {
  return "<tool_call>\n{\"name\": \"f\", \"arguments\": " + arguments + "}\n</tool_call>";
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
  const auto with_call = [](const char* before) {
    const Pieces pieces = {before, "<tool_call>", R"({"name": "f", "arguments": {"s": "END"}})", "</tool_call>"};
    return say(pieces, kHermes, hi_with_tools(), {"END"}).reply;
  };
  EXPECT_EQ(with_call("E"), calls_f(R"({"s": "END"})", "", "E"));
  EXPECT_EQ(with_call("aEND"), (Reply{"", "a", {}, "END"}));
}

TEST_F(Reader, LetsNoStopStringCutAFormattedAnswer) {
  const Conversation conversation = {.messages = {user("u")}, .response_format = {ResponseFormat::Kind::JsonObject}};
  EXPECT_EQ(say({R"({"a": 1})"}, kChatMl, conversation, {":"}).reply, Reply{.content = R"({"a": 1})"});
}

TEST_F(Reader, SeparatesReasoning) {
  EXPECT_EQ(read("\n<think>\na\n\nb\n</think>\n\n  c\n", kMayThink), (Reply{"a\n\nb", "  c\n"}));
  EXPECT_EQ(read("\na</think>b</think>", kAlwaysThinks), (Reply{"a", "b</think>"}));
  EXPECT_EQ(read("<think>cut </thi", kMayThink), Reply{"cut </thi"});
  EXPECT_EQ(read(" <thinker> <think>a</think>", kMayThink), Reply{.content = " <thinker> <think>a</think>"});
}

TEST_F(Reader, ReadsTagsThatAreControlTokensAndCountsReasoning) {
  const Tokenizer tokenizer = make_tokenizer({R"({"name":"f","arguments":{}})"}, TokenKind::Control);
  const ChatCodec codec(tokenizer, {kHermes});
  const auto reader = codec.make_reader(codec.encode(hi_with_tools()));
  const Pieces pieces = {"<think>",     "a", "</think>", "<s>", "<tool_call>", R"({"name":"f","arguments":{}})",
                         "</tool_call>"};
  EXPECT_EQ(hear(*reader, tokenizer, pieces).reply, (Reply{"a", "", {{"", "f", "{}"}}}));
  EXPECT_EQ(reader->reasoning_tokens(), 3);
}

TEST_F(Reader, StreamsArgumentsAfterTheWholeName) {
  const Heard json =
      say({"a\n", "<tool_call>", R"({"name": "f)", R"(", "arguments": {"s": "x)", R"(y"}})"}, kHermes, hi_with_tools());
  EXPECT_THAT(json.events,
              ElementsAre(ReplyEvent{Kind::Text, "a"}, ReplyEvent{Kind::ToolCall, "f"},
                          ReplyEvent{Kind::ToolArguments, R"({"s": "x)"}, ReplyEvent{Kind::ToolArguments, R"(y"})"}));
  const Heard tagged = say({"<tool_call>", "\n<function=f>\n<parameter=maybe>\nx", "y\n</parameter>\n</function>"},
                           kQwenXml, hi_with_tools());
  EXPECT_THAT(tagged.events,
              ElementsAre(ReplyEvent{Kind::ToolCall, "f"}, ReplyEvent{Kind::ToolArguments, R"({"maybe":"x)"},
                          ReplyEvent{Kind::ToolArguments, R"(y"})"}));
  EXPECT_EQ(say({R"({"answer": "lo)"}, kLlama3, hi_with_tools()).events_before_finish, 1);
}

TEST_F(Reader, ReturnsWhatIsNoCallAsText) {
  for (const char* text : {"a <tool_call> b", "<tool_call>\n{\"x\": 1}\n</tool_call>", "a <tool_", "<tool_call>",
                           "</tool_call> \n", "{\"name\": \"f\"}"}) {
    EXPECT_EQ(read(text, kHermes), Reply{.content = text});
  }
  EXPECT_EQ(say({hermes("{}")}).reply, Reply{.content = hermes("{}")}) << "without tools";
  EXPECT_EQ(read("a\n\n" + hermes("{}") + "\n" + hermes("{}") + " b", kHermes),
            (Reply{"", "a b", {{"", "f", "{}"}, {"", "f", "{}"}}}));
}

TEST_F(Reader, MendsNothingEvenWithoutAGuide) {
  const std::string deep = R"({"list": )" + std::string(60, '[') + std::string(60, ']') + "}";
  for (const std::string& arguments : Pieces{R"({"level": "3"})", "{'s': 'a'}", R"({"list": [1})", deep}) {
    const Reply reply = read(hermes(arguments), kHermes);
    EXPECT_TRUE(reply.tool_calls.empty() && reply.unfinished_call) << arguments;
  }
}

TEST_F(Reader, MakesNoStringOfAListThatIsTooDeep) {
  const std::string deep = std::string(60, '[') + std::string(60, ']');
  const Reply reply = read(
      "<tool_call>\n<function=f>\n<parameter=list>\n" + deep + "\n</parameter>\n</function>\n</tool_call>", kQwenXml);
  EXPECT_TRUE(reply.tool_calls.empty() && reply.unfinished_call);
}

// In quadratic time these would not end.
TEST_F(Reader, TakesLongRunsInItsStride) {
  const std::string breaks(200'000, '\n');
  EXPECT_TRUE(say(bytes_of(breaks + "a"), kHermes, hi_with_tools()).reply.content == breaks + "a");
  const Pieces start = {"<tool_call>", "<function=f><parameter=maybe>"};
  Pieces pieces = bytes_of(breaks.substr(0, 60'000));
  pieces.insert(pieces.begin(), start.begin(), start.end());
  EXPECT_TRUE(say(pieces, kQwenXml, hi_with_tools()).reply.unfinished_call);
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
  std::mt19937 random(7);
  for (const std::string& source : {kHermes, kQwenXml, kLlama3, kAlwaysThinks}) {
    std::map<std::string, Pieces> splits;
    Pieces vocabulary;
    while (splits.size() < 150) {
      std::string text;
      for (size_t count = 1 + random() % 24; count > 0; --count) text += fragments[random() % fragments.size()];
      Pieces pieces;
      for (size_t at = 0; at < text.size(); at += pieces.back().size())
        pieces.push_back(text.substr(at, 1 + random() % 9));
      vocabulary.insert(vocabulary.end(), pieces.begin(), pieces.end());
      splits[text] = pieces;
    }
    const Tokenizer tokenizer = make_tokenizer(vocabulary, TokenKind::Unused);
    const ChatCodec codec(tokenizer, {source});
    const ChatPrompt prompt = codec.encode(hi_with_tools());
    for (const auto& [text, pieces] : splits) {
      SCOPED_TRACE(text);
      ASSERT_EQ(hear(*codec.make_reader(prompt, {"END"}), tokenizer, pieces).reply,
                hear(*codec.make_reader(prompt, {"END"}), tokenizer, bytes_of(text)).reply);
      ASSERT_FALSE(HasFailure());
    }
  }
}

}  // namespace
}  // namespace sluice
