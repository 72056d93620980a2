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

Form text_through(const std::string& end) { return Form::sequence({Form::text_without({end}), Form::literal(end)}); }

TEST_F(Matching, FollowsCombinedForms) {
  const Form call = Form::sequence(
      {Form::literal("<call>"), Form::space(), Form::choice({Form::literal("f"), Form::json(R"({"type":"null"})")})});
  expect_language(Form::sequence({Form::optional(text_through("aab")), call, Form::repeat(call)}),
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

TEST_F(Matching, ReadsAMarkedTagByItsTokenAlone) {
  const std::string quote = kTagMark + std::string("<|tag|>");
  Matcher matcher(compiler.compile(Form::sequence(
      {Form::raw_json(R"({"type":"string"})", quote), Form::literal(kTagMark + std::string("<call>"))})));
  EXPECT_THAT(allowed(matcher), ElementsAre(token("<|tag|>")));
  ASSERT_TRUE(matcher.accept(token("<|tag|>")) && feed(matcher, "<|tag|>"));
  EXPECT_THAT(allowed(matcher), testing::IsSupersetOf({token("<call>"), token("<|tag|>"), Token{'x'}}));
  EXPECT_THAT(allowed(matcher), Not(Contains(testing::AnyOf(token("<|other|>"), token("<|stop|>"), 0xff))));
  ASSERT_TRUE(matcher.accept(token("<call>")) && matcher.accept(quote));
  EXPECT_THAT(allowed(matcher), ElementsAre(token("<call>")));
}

// The one member has no name, so its value stands alone.
Form python_value(const std::string& schema) {
  const std::string object = R"({"additionalProperties":false,"required":[""],"properties":{"":)" + schema + "}}";
  return Form::tagged_members(object, {.raw_strings = false});
}

// The mask takes short cuts through the vocabulary. Feeding a token's bytes takes none.
TEST_F(Matching, MasksExactlyTheTokensWhoseBytesFit) {
  std::mt19937 random(1);
  const Token two_names = token("\":1,\"a\"");  // is allowed only where its second name is listed
  for (const Form& form : {Form::json_object(), Form::json(R"({"type":"string","minLength":2,"maxLength":40})"),
                           Form::json(R"({"items":{"type":"string","pattern":"^[^c]{2,30}c?$"}})"),
                           Form::json(R"({"type":"string","pattern":"ab","maxLength":12})"),
                           python_value(R"({"items":{"type":"string","maxLength":2},"uniqueItems":true})"),
                           text_through("bc"), parameters(R"({"properties":{"a":{"maxLength":3},"b":{}}})")}) {
    Matcher matcher(compiler.compile(form));
    for (int step = 0; step < 100; ++step) {
      const std::vector<Token> tokens = allowed(matcher);
      for (Token t = 0; t < tokenizer.size(); ++t) {
        const bool in_mask = std::binary_search(tokens.begin(), tokens.end(), t);
        ASSERT_EQ(matcher.allows(t), in_mask) << t;
        if (t > token("<call>") || (t == two_names && !in_mask)) continue;
        ASSERT_EQ(Matcher(matcher).accept(tokenizer.bytes(t)), in_mask) << form.schema << " " << t;
      }
      const Token next = step % 5 == 4 && matcher.allows('"') ? '"' : tokens[random() % tokens.size()];
      ASSERT_TRUE(matcher.accept(next));
      if (tokenizer.ends_generation(next)) matcher = Matcher(compiler.compile(form));
    }
  }
}

TEST_F(Matching, RewindsToACopy) {
  Matcher matcher(compiler.compile(Form::json_object()));
  ASSERT_TRUE(matcher.accept(R"({"a":1,)"));
  Matcher draft = matcher;
  ASSERT_TRUE(draft.accept(R"("b":2,)"));
  EXPECT_FALSE(draft.accept(R"("b")"));
  EXPECT_FALSE(matcher.accept(R"("a")"));
  EXPECT_TRUE(matcher.accept(R"("b":3})") && matcher.complete());
}

TEST_F(Matching, RemembersANameThatEndsInsideAToken) {
  Matcher matcher(compiler.compile(Form::json(R"({"items":{"type":"string"},"uniqueItems":true})")));
  ASSERT_TRUE(matcher.accept("[\"") && matcher.accept(token("a\",\"")));
  EXPECT_FALSE(matcher.allows(token("a\"")));
  EXPECT_TRUE(matcher.accept(token("ab")) && matcher.accept(token("\"]")));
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

// Each character of this string makes new states, more than are kept.
TEST_F(Matching, KeepsItsPlaceWhenItForgetsStates) {
  Matcher matcher(compiler.compile(Form::json(R"({"type":"object","additionalProperties":{"maxLength":30000}})")));
  ASSERT_TRUE(matcher.accept(R"({"a":1,"b":")" + std::string(30'000, 'x')));
  EXPECT_FALSE(matcher.accept('x'));
  EXPECT_FALSE(matcher.accept(R"(","a")"));
  EXPECT_TRUE(matcher.accept(R"(","c":1})") && matcher.complete());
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
      form, {a, a + b, b + a, "<p=a>\n\n</p>\n", a + "<p=c>\nx y\n</p>\n", a + "<p=c>\n[1]\n</p>\n"},
      {"", b, a + a, a + b + b, a + "<p=b>\nx\n</p>\n", a + "<p=c>\n\"x y\"\n</p>\n", a + "<p=d>\n1\n</p>\n"});
}

TEST_F(Matching, TakesTaggedMembersUnderARootChoice) {
  const Form form = parameters(R"({"oneOf":[
      {"properties":{"kind":{"const":"id"},"value":{"type":"string"}},"required":["kind","value"]},
      {"properties":{"kind":{"const":"on"},"value":{"type":"boolean"}},"required":["kind"]}]})",
                               {Rigor::Strict});
  const auto call = [](const std::string& value, const std::string& kind) {
    return "<p=value>\n" + value + "\n</p>\n<p=kind>\n" + kind + "\n</p>\n";
  };
  expect_language(form, {call("1234", "id"), call("True", "on"), call("false", "on")}, {call("1234", "on")});
}

TEST_F(Matching, TakesOtherTaggedMembersOnceEach) {
  const Form form = parameters(R"({"properties":{"a":{"type":"null"}},"additionalProperties":{"type":"integer"}})");
  const std::string x = "<p=x>\n1\n</p>\n";
  expect_language(form, {x + "<p=a>\nNone\n</p>\n<p=xy>\n2\n</p>\n"}, {x + x, "<p=a>\n1\n</p>\n"});
}

TEST_F(Matching, TakesOtherNotations) {
  const std::string schema = R"({"properties":{"b":{"type":"string"},"a b":{"enum":[true,"it's"]}},
                                 "additionalProperties":{"type":"null"}})";
  expect_language(python_value(schema), {"{'a b': True, \"b\": 'x\"\ny', 'c': None}", R"({'a b': 'it\'s'})"},
                  {"{'a b': 'it's'}", "{'c': null, \"c\": null}", "{'b': 'x\"}"});
  expect_language(Form::raw_json(schema, "<q>"), {"{b:<q>\"\\\n<q>,<q>a b<q>:<q>it's<q>,c:null}"},
                  {"{c:null,<q>c<q>:null}", "{b:null}", "{path='a':null}"});
  const Form keywords = Form::tagged_members(
      schema, {.separator = Form::literal(", "), .before_value = Form::literal("="), .raw_strings = false});
  expect_language(keywords, {"", "c=None, b='x'"}, {"b=x", "b='x', ", "c=None, c=None"});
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
