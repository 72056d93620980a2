#include <thread>

#include "base/error.h"
#include "base/utf8.h"
#include "text/grammar/grammar_fixture.h"

namespace sluice::grammar {
namespace {

using testing::Contains;
using testing::ElementsAre;
using testing::Not;
using Matching = GrammarTest;

Form parameters(std::string schema) { return Form::tagged_members(std::move(schema), "<p=", ">\n", "\n</p>\n"); }

TEST_F(Matching, FollowsCombinedForms) {
  const Form call = Form::sequence(
      {Form::literal("<call>"), Form::space(), Form::choice({Form::literal("f"), Form::json(R"({"type":"null"})")})});
  expect_language(Form::sequence({Form::optional(Form::text_through("aab")), call, Form::repeat(call)}),
                  {"<call>f", "é aaab<call>\n  null<call> f"}, {"", "<call>", "aabaab<call>f", "\xff aab<call>f"});
}

TEST_F(Matching, AllowsTheEndExactlyWhenComplete) {
  Matcher matcher(compiler.compile(Form::literal("abc")));
  EXPECT_THAT(allowed(matcher), ElementsAre('a', token("ab") - 1, token("ab"), token("abc")));
  EXPECT_FALSE(matcher.accept(token("<|stop|>")));
  EXPECT_FALSE(matcher.accept(-1));
  EXPECT_FALSE(matcher.accept(tokenizer.size()));
  EXPECT_TRUE(matcher.accept(token("abc")));
  EXPECT_THAT(allowed(matcher), ElementsAre(token("<|stop|>")));
  EXPECT_TRUE(matcher.accept(token("<|stop|>")));
}

TEST_F(Matching, EndsAFormThatNothingMatches) {
  Matcher matcher(compiler.compile(Form::choice({})));
  EXPECT_THAT(allowed(matcher), ElementsAre(token("<|stop|>")));
}

TEST_F(Matching, AllowsOnlyTheControlTokensThatTheFormSpells) {
  Matcher matcher(compiler.compile(Form::sequence({Form::literal("<|tag|>"), Form::json(R"({"type":"string"})")})));
  ASSERT_TRUE(matcher.accept(token("<|tag|>")) && matcher.accept('"'));
  EXPECT_THAT(allowed(matcher), Contains(token("<call>")));
  EXPECT_THAT(allowed(matcher), Not(Contains(token("<|other|>"))));
  EXPECT_THAT(allowed(matcher), Not(Contains(token("<|stop|>"))));
}

// The mask takes short cuts through the vocabulary. Feeding each token's bytes one at a time takes none.
TEST_F(Matching, MasksExactlyTheTokensWhoseBytesFit) {
  std::mt19937 random(1);
  for (const Form& form : {Form::json_object(), Form::json(R"({"type":"string","minLength":2,"maxLength":40})"),
                           Form::json(R"({"items":{"type":"string","pattern":"^[^c]{2,30}c?$"}})"),
                           Form::text_through("bc"), parameters(R"({"properties":{"a":{"maxLength":3},"b":{}}})")}) {
    Matcher matcher(compiler.compile(form));
    std::string reply;
    for (int step = 0; step < 150; ++step) {
      const std::vector<Token> tokens = allowed(matcher);
      for (Token t = 256; t <= token("<call>"); ++t) {
        const std::string text = reply + std::string(tokenizer.bytes(t));
        ASSERT_EQ(std::binary_search(tokens.begin(), tokens.end(), t), may_begin(form, text)) << text;
      }
      const Token next = tokens[random() % tokens.size()];
      ASSERT_TRUE(matcher.accept(next));
      reply += tokenizer.bytes(next);
      if (!tokenizer.ends_generation(next)) continue;
      matcher = Matcher(compiler.compile(form));
      reply.clear();
    }
  }
}

TEST_F(Matching, AllowsInAStringExactlyTheBytesThatKeepItValid) {
  const Form form = Form::json(R"({"type":"string"})");
  for (int lead = 0x80; lead < 256; ++lead) {
    const std::string text(1, static_cast<char>(lead));
    const bool starts = first_utf8_unit(text).kind != Utf8Unit::Kind::Invalid;
    ASSERT_EQ(may_begin(form, '"' + text), starts) << lead;
    for (int next = 0; starts && next < 256; ++next) {
      const std::string pair = text + static_cast<char>(next);
      const bool fits = first_utf8_unit(pair).kind != Utf8Unit::Kind::Invalid;
      ASSERT_EQ(may_begin(form, '"' + pair), fits) << lead << " " << next;
    }
  }
}

// Each character of this string makes new states, far more than are kept.
TEST_F(Matching, KeepsItsPlaceWhenItForgetsStates) {
  Matcher matcher(compiler.compile(Form::json(R"({"type":"string","maxLength":3000})")));
  ASSERT_TRUE(feed(matcher, '"' + std::string(3000, 'x')));
  EXPECT_FALSE(matcher.accept('x'));
  EXPECT_TRUE(feed(matcher, "\"") && matcher.complete());
}

TEST_F(Matching, ReusesACompiledForm) {
  const auto first = compiler.compile(Form::json_object());
  EXPECT_NE(compiler.compile(Form::literal(R"({"type":"object"})")), first);
  EXPECT_EQ(compiler.compile(Form::json_object()), first);
}

TEST_F(Matching, GivesThreadsThatShareAGrammarTheRepliesTheyGetAlone) {
  const auto replies = [&](int seed) {
    std::mt19937 random(seed);
    std::string text;
    for (int i = 0; i < 10; ++i) text += random_reply(Form::json_object(), random);
    return text;
  };
  Texts together(4);
  std::vector<std::thread> threads(together.size());
  for (int i = 0; i < std::ssize(threads); ++i) threads[i] = std::thread([&, i] { together[i] = replies(i); });
  for (std::thread& thread : threads) thread.join();
  for (int i = 0; i < std::ssize(threads); ++i) EXPECT_EQ(together[i], replies(i));
}

TEST_F(Matching, TakesTaggedMembersInAnyOrderButOnce) {
  const Form form = parameters(R"({"properties":{"a":{"type":"string"},"b":{"type":"integer"},"c":{"enum":["x y",[1]]}},
                                   "required":["a"]})");
  const std::string a = "<p=a>\n  \"x\n</p\n\n</p>\n";
  const std::string b = "<p=b>\n7\n</p>\n";
  expect_language(
      form,
      {a, a + b, b + a, "<p=a>\n\n</p>\n", "<p=a>\nx</p>\n" + b, a + "<p=c>\nx y\n</p>\n", a + "<p=c>\n[1]\n</p>\n"},
      {"", b, a + a, a + b + b, a + "<p=b>\nx\n</p>\n", a + "<p=c>\n\"x y\"\n</p>\n", a + "<p=d>\n1\n</p>\n"});
}

TEST_F(Matching, CountsTheCharactersOfARawString) {
  const auto member = [](const std::string& value) { return "<p=s>\n" + value + "\n</p>\n"; };
  expect_language(parameters(R"({"properties":{"s":{"type":"string","minLength":2,"maxLength":3}}})"),
                  {member("ab"), member("世界é"), member("a\n"), member("\n\n\n"), member("ab<")},
                  {member(""), member("世"), member("abcd"), member("ab\n<")});
}

TEST_F(Matching, NeverStrandsAReplyInTaggedMembers) {
  std::mt19937 random(2);
  const Form form =
      parameters(R"({"properties":{"s":{"type":"string","minLength":3,"maxLength":3}},"required":["s"]})");
  for (int round = 0; round < 100; ++round) {
    EXPECT_THAT(random_reply(form, random),
                testing::AllOf(testing::StartsWith("<p=s>\n"), testing::EndsWith("\n</p>\n")));
  }
}

}  // namespace
}  // namespace sluice::grammar
