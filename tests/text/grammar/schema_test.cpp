#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "text/grammar/grammar_fixture.h"

namespace sluice::grammar {
namespace {

using Json = nlohmann::json;
using testing::HasSubstr;

class Schema : public GrammarTest {
 protected:
  void expect_enforced(const std::string& schema, const Texts& valid, const Texts& invalid) {
    SCOPED_TRACE(schema);
    expect_language(Form::json(schema, {Rigor::Strict}), valid, invalid);
  }

  // The message of the Error, or nothing.
  std::string refusal(const std::string& schema, Rigor rigor) const try {
    compiler.compile(Form::json(schema, {rigor, "the tool's schema"}));
    return "";
  } catch (const Error& error) {
    return error.what();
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

TEST_F(Schema, PropertiesComeInAnyOrder) {
  expect_enforced(R"({"properties":{"a":{},"é":{},"c":{}},"required":["a"],"minProperties":2,"maxProperties":2})",
                  {R"({"c":1,"a":2})", R"({"\u00e9":1,"a":2})", R"({"a":1,"é":2})"},
                  {R"({"a":1})", R"({"c":1,"é":2})", R"({"a":1,"a":2})", R"({"a":1,"c":2,"é":3})"});
  expect_enforced("{\"properties\":{" + listed("\"p{0}\":{{}}", 300) + "}}", {R"({"p299":1,"p0":2,"p70":3})"},
                  {R"({"p299":1,"p0":2,"p299":3})"});
  expect_enforced(R"({"const":{"a":[1,"é"],"b":2.5}})", {R"({"b": 25e-1, "a": [1, "\u00E9"]})"}, {R"({"b":2.5})"});
  expect_enforced(R"({"properties":{"free":{"type":"object","properties":{}}}})", {R"({"free":{"a":1}})"}, {});
}

TEST_F(Schema, NamesAreDistinct) {
  expect_enforced(R"({"type":"object","minProperties":3})", {R"({"a":1,"ab":{"a":1},"":3})"},
                  {R"({"a":1,"b":2,"a":3})", R"({"é":1,"b":2,"\u00e9":3})", R"({"a":1,"b":2})"});
  expect_enforced(R"({"properties":{"a":{}},"minProperties":2})", {R"({"x":1,"a":2})"}, {R"({"a":1,"a":2})"});
  // A name that can only end as a taken one is refused at its first character, and a comma if no name is left.
  const Form few = Form::json(R"({"type":"object","propertyNames":{"pattern":"^[ab]x$"}})");
  EXPECT_FALSE(may_begin(few, R"({"ax":1,"a)"));
  EXPECT_FALSE(may_begin(few, R"({"ax":1,"\u0061)"));
  EXPECT_FALSE(may_begin(few, R"({"ax":1,"bx":2,)"));
  EXPECT_TRUE(matches(few, R"({"ax":1,"bx":2})"));
}

TEST_F(Schema, PatternsAndDependenciesOfProperties) {
  expect_enforced(R"({"type":"object","patternProperties":{"^n":{"type":"number"},"t$":{"minimum":5}},
                      "properties":{"nut":{"maximum":6}},"additionalProperties":false})",
                  {R"({"nt":5,"n":1,"t":"x","nut":6})"}, {R"({"nt":4})", R"({"x":1})", R"({"nut":4})", R"({"nut":7})"});
  expect_enforced(R"({"type":"object","dependentRequired":{"a":["b"]},"dependentSchemas":{"b":{"maxProperties":2}}})",
                  {"{}", R"({"a":1,"b":2})", R"({"x":1,"y":2,"z":3})"}, {R"({"a":1})", R"({"a":1,"b":2,"c":3})"});
}

TEST_F(Schema, UniqueItems) {
  expect_enforced(R"({"items":{"type":"string"},"uniqueItems":true})", {"[]", R"(["a","ab"])"}, {R"(["a","b","a"])"});
  expect_enforced(R"({"items":{"enum":["a",1,2.5,null]},"uniqueItems":true,"minItems":2})", {R"([2.5,null,"a",1])"},
                  {"[1]", "[1,1.0]", R"(["a","a"])"});
  expect_enforced(R"({"items":{"type":"integer","minimum":1,"maximum":49},"uniqueItems":true})", {"[4,49,9]"},
                  {"[4,4]"});
}

TEST_F(Schema, Negations) {
  expect_enforced(R"({"oneOf":[{"type":"integer","minimum":3},{"type":"integer","maximum":5}]})", {"2", "6"},
                  {"3", "5"});
  expect_enforced(R"({"properties":{"a":{},"b":{}},"oneOf":[{"required":["a"]},{"required":["b"]}]})",
                  {R"({"a":1})", R"({"b":1})"}, {"{}", R"({"a":1,"b":1})"});
  expect_enforced(R"({"type":"string","not":{"enum":["a","bc"]}})", {R"("b")", R"("ab")"}, {R"("a")", R"("bc")"});
  expect_enforced(
      R"({"type":"object","properties":{"kind":{"enum":["a","b"]},"n":{"type":"integer"}},"required":["kind"],
                      "if":{"properties":{"kind":{"const":"a"}}},"then":{"required":["n"]},
                      "else":{"properties":{"n":{"maximum":0}}}})",
      {R"({"n":1,"kind":"a"})", R"({"kind":"b"})"}, {R"({"kind":"a"})", R"({"n":1,"kind":"b"})"});
  const std::string variant = R"({{"type":"object","additionalProperties":false,"required":["tag"],
                                   "properties":{{"tag":{{"enum":["t{0}"]}},"next":{{"$ref":"#"}}}}}})";
  expect_enforced("{\"oneOf\":[" + listed(variant, 30) + "]}", {R"({"next":{"tag":"t29"},"tag":"t0"})"}, {"{}"});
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
  expect_enforced(R"({"items":{"$ref":"#n"},"$defs":{"a":{"$anchor":"n","type":"null"}}})", {"[null]"}, {"[1]"});
  expect_enforced(
      R"({"$ref":"urn:a","$defs":{"n":false,"a":{"$id":"urn:a","$ref":"#/$defs/n","$defs":{"n":{"const":1}}}}})", {"1"},
      {"2"});
  expect_enforced(R"({"enum":[1,9,"a","abc"],"maximum":5,"minLength":2})", {"1", R"("abc")"}, {"9", R"("a")"});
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
  expect_pattern(R"x("pattern":"^(?=.*\\d)(?!.*\\.\\.)[\\w.]+$","maxLength":4)x", {"a.1", "1234"},
                 {"abc", "1..", "12345"});
  expect_pattern(R"x("pattern":"^(ab)+(c|$)","minLength":3,"maxLength":4)x", {"abc", "abab", "abcx"}, {"ab", "aba"});
  expect_pattern(R"("pattern":"^\\p{Lu}\\p{L}*$")", {"Été", "Жук"}, {"été", "A1"});
  expect_enforced(R"({"enum":["😀/"]})", {R"("\ud83d\uDE00\/")", R"("😀\u002f")"}, {R"("\ud83d\ude01/")"});
  expect_pattern(R"("format":"ipv6")", {"::", "1::2:3.4.5.6", "1:2:3:4:5:6:7:8", "1:2:3:4:5:6:7::"},
                 {"1::2::3", "1:2"});
  expect_pattern(R"("format":"duration")", {"P1Y2DT3S", "PT5M", "P2W"}, {"P", "P1DT", "PT1D"});
  expect_pattern(R"("format":"uri")", {"http://[::1]:80/a?b#c", "urn:a"}, {"a b", "/a"});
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
                  {"0.000000000001", "123456.50", "5e-324", "1e300"}, {"0", "0.0", "-1", "1e-400", "1.1e300"});
}

TEST_F(Schema, NumbersMayBeSpelledInAnyWay) {
  expect_enforced(R"({"type":"number","minimum":0})",
                  {"2.5e-3", "6.02E+23", "-0.0", "3.14159265358979323846264338327950288", "1" + std::string(40, '0')},
                  {"-2.5e-3", "2e308", "1e", "1" + std::string(80, '0')});
  expect_enforced(R"({"type":"number","minimum":0.1,"maximum":1})", {"250e-3", "0.001e03", "1e-1"}, {"250e-2", "9e-2"});
  expect_enforced(R"({"type":"integer","maximum":5000})", {"1e3", "2.5e3", "30.0"}, {"2.55e1", "6e3", "1e-1"});
  expect_enforced(R"({"type":"number","multipleOf":25,"minimum":-50,"maximum":1000})", {"-50", "0", "975", "7.5e2"},
                  {"-75", "10", "1025", "25.5"});
  EXPECT_FALSE(may_begin(Form::json(R"({"type":"integer","multipleOf":25,"maximum":999,"minimum":0})"), "11"));
}

TEST_F(Schema, AnIntegerThatCannotGrowEndsWithItsDigits) {
  expect_enforced(R"({"type":"integer","minimum":0,"maximum":5})", {"0", "4"}, {"0.0", "0e1", "4.0", "4e0"});
  expect_enforced(R"({"type":"integer","maximum":100})", {"30", "10.00", "4.0", "4.5e1"}, {"30.0", "100.0", "10.0e1"});
}

TEST_F(Schema, ASpellingIsNoWayAroundAValueThatIsRuledOut) {
  const std::string zeros(21, '0');
  for (const auto& [schema, start] : std::vector<std::pair<std::string, std::string>>{
           {R"({"type":"integer","minimum":100})", "34."},
           {R"({"type":"integer"})", "3.14159265358979323846"},
           {R"({"type":"integer"})", "34." + zeros},
           {R"({"type":"number","minimum":100})", "34.1234567890123456789"},
           {R"({"enum":[0.5,2]})", "2." + zeros},
           {R"({"const":"food"})", R"("foo\)"},
           {R"({"type":"string","pattern":"^[a-z]+$"})", R"("a\)"},
           {R"({"enum":["é","e"]})", R"("\u006)"},
       }) {
    const Form form = Form::json(schema);
    EXPECT_TRUE(may_begin(form, start.substr(0, start.size() - 1))) << schema;
    EXPECT_FALSE(may_begin(form, start)) << schema;
  }
  expect_enforced(R"({"type":"string","maxLength":2})", {R"("\u0061")"}, {});
  expect_enforced(R"({"enum":["a=<é"]})", {R"("a\u003d\u003C\u00e9")"}, {R"("\u0061=<é")"});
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

// Each is the schema of the required property "a", beside a boolean "b" that must stay enforced.
struct FaultySchema {
  std::string schema;
  std::string named;
  std::string allowed;  // once it is relaxed
  std::string refused;  // even then

  std::string whole() const {
    return R"({"type":"object","required":["a"],"properties":{"b":{"type":"boolean"},"a":)" + schema + "}}";
  }
};

class Faults : public Schema {
 protected:
  void expect_relaxed(const FaultySchema& fault, Rigor rigor) {
    const Form form = Form::json(fault.whole(), {rigor});
    EXPECT_THAT(relaxed_keywords(*compiler.compile(form)), testing::ElementsAre(HasSubstr(fault.named)));
    const std::string start = R"({"a":)";
    expect_language(form, {start + fault.allowed + "}"},
                    {"-98", start + fault.allowed + R"(,"b":1})", start + fault.refused + "}"});
  }
};

TEST_F(Faults, AMistakeIsAnErrorOrRelaxedAlone) {
  for (const FaultySchema& fault : std::vector<FaultySchema>{
           {R"({"type":"string","enum":[]})", "'enum' at #/properties/a is empty", R"("x")", "1"},
           {R"({"type":"integer","enum":["1"]})", "'enum' at #/properties/a", "2", R"("1")"},
           {R"({"properties":{"name":{}},"required":["nmae"],"additionalProperties":false})",
            "'required' at #/properties/a names 'nmae'", R"({"name":1})", R"({"nmae":1})"},
           {R"({"type":"text","maxLength":1})", "'type' at #/properties/a names the unknown type 'text'", "1",
            R"("ab")"},
           {R"({"type":"array","minItems":2,"maxItems":1})", "'minItems' at #/properties/a", "[]", "[1,2]"},
           {R"({"type":"null","$ref":"#/$defs/gone"})", "'$ref' at #/properties/a", "null", "1"},
           {R"({"type":"array","minItems":1,"items":{"type":"integer","minimum":0.2,"maximum":0.8}})",
            "#/properties/a/items has a schema that nothing satisfies", "[1]", "[]"}}) {
    SCOPED_TRACE(fault.schema);
    EXPECT_THAT(refusal(fault.whole(), Rigor::Strict), HasSubstr(fault.named));
    EXPECT_THAT(refusal(fault.whole(), Rigor::Checked),
                testing::AllOf(HasSubstr(fault.named), HasSubstr("the tool's")));
    expect_relaxed(fault, Rigor::Lenient);
  }
}

TEST_F(Faults, AKeywordThatCannotBeEnforcedIsNamed) {
  for (const FaultySchema& fault : std::vector<FaultySchema>{
           {R"({"items":{"type":"object"},"uniqueItems":true})", "'uniqueItems' at #/properties/a", "[{},{}]", "[1]"},
           {R"({"type":"number","multipleOf":0.01,"minimum":0})", "'multipleOf'", "0.001", "-1"},
           {R"({"type":"string","pattern":"(a)\\1","maxLength":2})", "'pattern'", R"("b")", R"("aaa")"},
           {R"({"type":"string","format":"colour"})", "'format'", R"("b")", "1"},
           {R"({"type":"array","contains":{"const":1}})", "'contains'", "[]", "1"},
           {R"({"type":"array","not":{"items":{"const":1}}})", "'not'", "[1]", "1"},
           {R"({"oneOf":[{"type":"integer"},{"type":"number"}]})", "'oneOf'", "1.5", "null"},
           {R"({"type":"integer","if":{"multipleOf":2},"then":{"minimum":9}})", "'if'", "2", "null"},
           {R"({"type":"null","$ref":"other.json"})", "'$ref'", "null", "1"}}) {
    SCOPED_TRACE(fault.schema);
    EXPECT_THAT(refusal(fault.whole(), Rigor::Strict), HasSubstr(fault.named));
    expect_relaxed(fault, Rigor::Checked);
  }
}

TEST_F(Schema, HundredsOfStrictToolsFitInOneForm) {
  const std::string schema = R"({"properties":{"url":{"type":"string","format":"uri"},"to":{"format":"email"},
      "id":{"type":"string","pattern":"^[a-z0-9_-]{1,64}$"},)" +
                             listed("\"p{0}\":{{\"enum\":[\"a\",\"b\"]}}", 10) + "}}";
  const Form tool = Form::json(schema, {Rigor::Strict});
  std::vector<Form> calls(300);
  for (size_t i = 0; i < calls.size(); ++i) calls[i] = Form::sequence({Form::literal(std::to_string(i)), tool});
  expect_language(Form::choice(calls), {R"(299{"id":"a","p9":"b"})"}, {R"(299{"id":"A"})"});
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
      R"({"not":{"$ref":"#"}})",
      R"({"oneOf":[{"items":{"$ref":"#"}},{"not":{"$ref":"#"}},{}]})",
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
    random_reply(parameters(schema), random);
  }
}

TEST_F(Schema, SurvivesReadingsThatDoubleAtEachLevel) {
  const std::string schema = R"({"anyOf":[{"items":{"$ref":"#"},"maxItems":5},{"items":{"$ref":"#"},"maxItems":6}]})";
  EXPECT_TRUE(matches(Form::json(schema), repeated("[", 14) + repeated("]", 14)));
  EXPECT_THAT(logged, HasSubstr("too many readings"));
}

}  // namespace
}  // namespace sluice::grammar
