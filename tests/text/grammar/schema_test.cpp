#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "text/grammar/grammar_fixture.h"

namespace sluice::grammar {
namespace {

using Json = nlohmann::json;
using testing::HasSubstr;

class Schema : public GrammarTest {
 protected:
  void expect_enforced(const std::string& schema, const Texts& valid, const Texts& invalid) {
    SCOPED_TRACE(schema);
    expect_language(Form::json(schema), valid, invalid);
    EXPECT_EQ(logged, "");
  }

  void expect_pattern(const std::string& keywords, const Texts& valid, const Texts& invalid) {
    const auto quoted = [](Texts texts) {
      for (std::string& text : texts) text = Json(text).dump();
      return texts;
    };
    expect_enforced(R"({"type":"string",)" + keywords + "}", quoted(valid), quoted(invalid));
  }
};

std::string repeated(const std::string& text, int count) {
  std::string result;
  for (int i = 0; i < count; ++i) result += text;
  return result;
}

// `item` for each number below `count`, which replaces {0}; {1} is the next.
std::string listed(const std::string& item, int count) {
  std::string result;
  for (int i = 0; i < count; ++i) result += (i == 0 ? "" : ",") + fmt::format(fmt::runtime(item), i, i + 1);
  return result;
}

TEST_F(Schema, AnyValue) {
  expect_enforced("{}",
                  {"null", "-0.5e+10", R"("\ud83d\ude00\u00e9\/\n")", "[ ]", "{}", "{\n  \"a\": [1, {\"b\":true}]\n}",
                   repeated("[", 500) + repeated("]", 500)},
                  {"", " 1", "01", "1.", "+1", "1e999", "[1,]", R"({"a"})", R"("\ud83d")", R"("\x")", "\"\n\"",
                   "\"\xc0\x80\"", "[" + repeated("\n", 9) + "]"});
}

TEST_F(Schema, TypesAndListedValues) {
  expect_enforced(R"({"type":["integer","null"]})", {"-12", "null"}, {"1.5", "true", "\"1\""});
  expect_enforced(R"({"type":"boolean","nullable":true})", {"true", "null"}, {"0"});
  expect_enforced(R"({"enum":["a","ab","q\"",1,12,{"k":[]}]})",
                  {R"("a")", R"("ab")", R"("q\"")", "1", "12", R"({"k":[]})"}, {R"("abc")", "2", "{}"});
  expect_enforced(R"({"type":"string","enum":["a",1]})", {R"("a")"}, {"1"});
  expect_enforced(R"({"const":2,"enum":[1,2]})", {"2"}, {"1"});
  expect_enforced("{\"enum\":[" + listed("\"v{0}\"", 30'000) + "]}", {R"("v0")", R"("v29999")"}, {R"("v30000")"});
}

TEST_F(Schema, Objects) {
  expect_enforced(R"({"type":"object","properties":{"z":{"type":"integer"},"b":{"type":"null"},"c":{},"d":false},
                      "required":["b"]})",
                  {R"({"b":null})", R"({"z": 1, "b": null, "c": []})"},
                  {"{}", R"({"z":1})", R"({"b":1})", R"({"b":null,"x":1})", R"({"b":null,"d":1})", R"({,"b":null})"});
  expect_enforced(R"({"type":"object","properties":{}})", {"{}"}, {R"({"a":1})"});
  expect_enforced(R"({"type":"object","required":["a"]})", {R"({"a":1})", R"({"a":1,"b":2})"}, {R"({"b":2})"});
  expect_enforced(R"({"properties":{"ab":{"type":"null"}},"additionalProperties":{"type":"integer"}})",
                  {R"({"ab":null,"a":1,"abc":2,"":3})", R"({"x":1})"},
                  {R"({"ab":1})", R"({"a\u0062":1})", R"({"x":null})"});
  expect_enforced(R"({"type":"object","propertyNames":{"maxLength":1},"minProperties":1,"maxProperties":2})",
                  {R"({"a":1})", R"({"a":1,"b":2})"}, {"{}", R"({"ab":1})", R"({"a":1,"b":2,"c":3})"});
}

TEST_F(Schema, Arrays) {
  expect_enforced(R"({"items":{"type":"integer"},"minItems":2,"maxItems":3})", {"[1,2]", "[1, 2, 3]"},
                  {"[]", "[1]", "[1,2,3,4]", "[1,null]"});
  expect_enforced(R"({"type":"array","maxItems":0})", {"[]"}, {"[1]"});
  for (const char* tuple : {R"("prefixItems":[{"const":1},{"const":2}],"items":false)",
                            R"("items":[{"const":1},{"const":2}],"additionalItems":false)"}) {
    expect_enforced(fmt::format(R"({{"type":"array","minItems":1,{}}})", tuple), {"[1]", "[1,2]"},
                    {"[]", "[2]", "[1,2,2]"});
  }
}

TEST_F(Schema, ReferencesAndCombinations) {
  expect_enforced(R"({"properties":{"next":{"anyOf":[{"$ref":"#"},{"type":"null"}]}},"required":["next"]})",
                  {R"({"next":{"next":null}})"}, {R"({"next":{}})", "null"});
  expect_enforced(R"({"$ref":"#/$defs/a~1b%20c","maximum":5,"$defs":{"a/b c":{"type":"integer","minimum":3}}})",
                  {"3", "5"}, {"2", "6"});
  expect_enforced(R"({"allOf":[{"properties":{"a":{"type":"number"}},"required":["a"]},
                               {"properties":{"a":{"type":"integer"},"b":{}}}]})",
                  {R"({"a":1})", R"({"a":1,"b":2})"}, {R"({"a":1.5})", R"({"b":2})"});
  expect_enforced(R"({"properties":{"a":{},"b":{}},"anyOf":[{"required":["a"]},{"required":["b"]}]})",
                  {R"({"a":1})", R"({"b":1})"}, {"{}"});
}

TEST_F(Schema, Strings) {
  expect_pattern(R"("minLength":2,"maxLength":3)", {"ab", "😀\n\""}, {"a", "abcd"});
  expect_pattern(R"("pattern":"^(a|bc)+\\d{2,3}[^x-z\\s]?$")", {"a12", "bca123é", "a12\""},
                 {"12", "a1", "a12x", "a12 "});
  expect_pattern(R"("pattern":"b.d")", {"abcde", "b\\d"}, {"bd", "b\nd"});
  expect_pattern(R"("pattern":"^a|b$")", {"ax", "xb"}, {"xa", "bx"});
  expect_pattern(R"("pattern":"^[a-z][\\w-]*$","minLength":2,"maxLength":3)", {"a-", "a_1"}, {"a", "abcd"});
  expect_pattern(R"("pattern":"^[\\u07f0-\\u0842]$")", {"\u07f0", "\u07ff", "\u0800", "\u083f", "\u0842"},
                 {"\u07ef", "\u0843"});
  expect_pattern(R"("format":"date")", {"2024-02-29", "2000-02-29", "1999-12-31"},
                 {"1900-02-29", "2023-04-31", "0000-01-01"});
  expect_pattern(R"("format":"date-time")", {"2024-01-01T23:59:00.5+01:00"}, {"2024-01-01T24:00:00Z", "2024-01-01"});
  expect_pattern(R"("format":"ipv4")", {"10.0.255.1"}, {"10.0.256.1", "1.2.3"});
  expect_pattern(R"("format":"email")", {"a.b@example.org"}, {"a@b", "a b@example.org"});
}

TEST_F(Schema, NumbersMatchExactlyWhenTheyAreInRange) {
  std::mt19937 random(1);
  const auto hundredths = [&] { return static_cast<int>(random() % 3000) - 1500; };
  for (int round = 0; round < 40; ++round) {
    const int low = hundredths();
    const int high = low + 200 + std::abs(hundredths());
    const int open = round % 2;
    const bool integers = round % 4 < 2;
    const Json schema = {{"type", integers ? "integer" : "number"},
                         {open != 0 ? "exclusiveMinimum" : "minimum", low / 100.0},
                         {open != 0 ? "exclusiveMaximum" : "maximum", high / 100.0}};
    const Form form = Form::json(schema.dump());
    std::vector<int> values = {low - 1, low, low + 1, high - 1, high, high + 1, 0};
    for (int value = -2000; value < 4000; value += 50) values.push_back(value);
    for (const int value : values) {
      const bool expected = low + open <= value && value <= high - open && (!integers || value % 100 == 0);
      ASSERT_EQ(matches(form, fmt::format("{}", value / 100.0)), expected) << schema << " " << value;
    }
  }
  expect_enforced(R"({"type":"integer","minimum":-9223372036854775808,"maximum":9007199254740993})",
                  {"-9223372036854775808", "9007199254740993"}, {"-9223372036854775809", "9007199254740994", "007"});
  expect_enforced(R"({"type":"number","minimum":0,"exclusiveMinimum":true,"maximum":1e300})",
                  {"0.000000001", "123456.50"}, {"0", "0.0", "-1"});
}

TEST_F(Schema, RandomRepliesMeetTheSchema) {
  const Form form = Form::json(R"({"type":"object","required":["name","score","tags","extra"],"properties":{
      "name":{"type":"string","minLength":1,"maxLength":5},
      "score":{"type":"number","exclusiveMinimum":-0.25,"maximum":17.5},
      "tags":{"type":"array","items":{"enum":["a","b"]},"minItems":1,"maxItems":3},
      "count":{"type":"integer"},
      "extra":{}}})");
  std::mt19937 random(2);
  for (int round = 0; round < 200; ++round) {
    const std::string reply = random_reply(form, random);
    SCOPED_TRACE(reply);
    const Json value = Json::parse(reply);
    const auto name = value.at("name").get<std::string>();
    const auto characters = std::count_if(name.begin(), name.end(), [](char byte) { return (byte & 0xc0) != 0x80; });
    ASSERT_TRUE(characters >= 1 && characters <= 5);
    ASSERT_TRUE(value.at("score") > -0.25 && value.at("score") <= 17.5);
    ASSERT_THAT(value.at("tags").get<Texts>(),
                testing::AllOf(testing::SizeIs(testing::AnyOf(1, 2, 3)), testing::Each(testing::AnyOf("a", "b"))));
    ASSERT_TRUE(value.contains("extra") && value.size() == 4 + value.count("count"));
  }
}

TEST_F(Schema, RelaxesAndLogsWhatItCannotEnforce) {
  expect_language(Form::json(R"({"type":"array","uniqueItems":true,"items":{"type":"string","pattern":"(?=a)."}})"),
                  {R"(["b","b"])"}, {"[1]"});
  EXPECT_THAT(logged, testing::AllOf(HasSubstr("uniqueItems"), HasSubstr("pattern")));
  expect_language(Form::json(R"({"enum":[1,9],"maximum":5})"), {"1"}, {"2"});
  EXPECT_THAT(logged, HasSubstr("beside enum"));
}

TEST_F(Schema, AnyTextAsASchemaStillGivesJson) {
  const Texts schemas = {
      "",
      "{",
      "7",
      "false",
      R"({"enum":[]})",
      R"({"anyOf":[]})",
      R"({"$ref":"#"})",
      R"({"anyOf":[{"$ref":"#"}]})",
      R"({"$ref":"#/nowhere"})",
      R"({"$ref":"#%"})",
      R"({"$ref":"other.json"})",
      R"({"type":"text"})",
      R"({"properties":{"a":{"$ref":"#"}},"required":["a"]})",
      R"({"type":"integer","minimum":0.2,"maximum":0.8})",
      R"({"minLength":5,"maxLength":-1e99,"minimum":1e308,"maxItems":1e99})",
      R"({"type":"string","pattern":"[]"})",
      R"({"type":7,"properties":[],"required":{"a":1},"items":3,"enum":1,"allOf":"x","anyOf":{},"pattern":1,"$ref":[]})",
      R"({"type":"string","pattern":"^(((a?){0,99999}){0,99999}){0,99999}$"})",
      R"({"type":"string","pattern":"^((.{1,999}){1,999}){20,999}$"})",
      R"({"type":"string","pattern":")" + repeated("(", 4000) + "\"}",
      repeated(R"({"items":)", 50'000) + "{}" + repeated("}", 50'000),
      "{\"properties\":{" + listed("\"{0}\":{{}}", 50'000) + "}}",
      R"({"$ref":"#/d/0","d":[)" + listed(R"({{"$ref":"#/d/{1}"}})", 20'000) + "]}",
      R"({"$ref":"#/d/0","d":[)" + listed(R"({{"items":{{"$ref":"#/d/{1}"}}}})", 20'000) + "]}",
      "{\"allOf\":[" + listed(R"({{"anyOf":[{{"minimum":{0}}},{{"type":"number"}},{{}}]}})", 20) + "]}"};
  std::mt19937 random(3);
  for (const std::string& schema : schemas) {
    EXPECT_TRUE(Json::accept(random_reply(Form::json(schema), random))) << schema.substr(0, 100);
    random_reply(Form::tagged_members(schema, "<p=", ">\n", "\n</p>\n"), random);
  }
}

TEST_F(Schema, SurvivesReadingsThatDoubleAtEachLevel) {
  const std::string schema = R"({"anyOf":[{"items":{"$ref":"#"},"maxItems":5},{"items":{"$ref":"#"},"maxItems":6}]})";
  EXPECT_TRUE(matches(Form::json(schema), repeated("[", 14) + repeated("]", 14)));
  EXPECT_THAT(logged, HasSubstr("too many readings"));
}

}  // namespace
}  // namespace sluice::grammar
