// What jinja2 cannot vouch for: origins, limits and errors. tests/e2e/test_jinja.py checks the language.

#include <gmock/gmock.h>

#include <random>

#include "base/error.h"
#include "text/jinja/json.h"
#include "text/jinja/template.h"

namespace sluice::jinja {
namespace {

using testing::HasSubstr;

// The output, with its input ranges between « and ».
std::string marked(std::string_view source) {
  const Dict variables = {{"s", Text(" a<b> ", Origin::Input)},
                          {"d", parse_json(R"({"k": ["x\ny", 1]})", Origin::Input).value_or(Value())}};
  const Text text = Template(source).render(variables);
  std::string out(text.view());
  for (auto range = text.input_ranges().rbegin(); range != text.input_ranges().rend(); ++range) {
    out.insert(range->end, "»").insert(range->begin, "«");
  }
  return out;
}

std::string error_of(std::string_view source) {
  try {
    Template(source).render({}, {.steps = 200'000, .memory = 1 << 20});
  } catch (const Error& error) {
    return error.what();
  }
  return "no error";
}

std::string times(int count, std::string_view part) {
  std::string text;
  for (int i = 0; i < count; ++i) text += part;
  return text;
}

TEST(Origin, FollowsEveryWayOfBuildingText) {
  const std::pair<const char*, const char*> cases[] = {
      {"[{{ s }}]", "[« a<b> »]"},
      {"{{ '[' + s + ']' ~ s ~ 1 }}", "[« a<b> »]« a<b> »1"},
      {"{{ ('[' + s + ']')[:3] }}|{{ ('[' + s)[::-1] }}|{{ s[2] }}", "[« a»|« >b<a »[|«<»"},
      {"{{ s|trim|upper }}|{{ s|title }}|{{ s.strip() * 2 }}", "«A<B>»|« A<B> »|«a<b>a<b>»"},
      {"{{ s.replace('<', '(') }}|{{ '[x]'|replace('x', s) }}", "« a»(«b> »|[« a<b> »]"},
      {"{{ s.split('<')|join('-') }}|{{ s.rsplit('b')[0] }}|{{ s.partition('<')[1] }}", "« a»-«b> »|« a<»|«<»"},
      {"{{ '[%s]' % s }}{{ '[{}]'.format(s) }}{{ s.format() }}", "[« a<b> »][« a<b> »]« a<b> »"},
      {"{{ d|tojson }}", R"({"«k»": ["«x\ny»", 1]})"},
      {"{{ d }}", R"({'«k»': ['«x\ny»', 1]})"},
      {"{{ d.k[0]|indent(1) }}|{{ s|e }}", "«x»\n «y»|« a&lt;b&gt; »"},
      {"{% for c in s %}{{ c }}{% endfor %}", "« a<b> »"},
      {"{% for k in d %}{{ k }}{% endfor %}", "«k»"},
      {"{% macro m(x) %}[{{ x }}]{% endmacro %}{% set t %}{{ m(s) }}{% endset %}{{ t|lower }}", "[« a<b> »]"},
      {"{{ strftime_now(s) }}", "« a<b> »"},
  };
  for (const auto& [source, expected] : cases) EXPECT_EQ(marked(source), expected) << source;
}

TEST(Limits, StopEndlessWork) {
  for (const char* source : {
           "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}",
           "{% set r = range(9999) %}{% for a in r %}{% for b in r %}{% set c = a + b %}{% endfor %}{% endfor %}",
           "{% set s = 'a' * 50000 %}{% for a in range(9999) %}{{ 'b' in s }}{% endfor %}",
           "{% macro m(n) %}{% if n %}{{ m(n - 1) }}{{ m(n - 1) }}{% endif %}{% endmacro %}{{ m(60) }}",
           "{% set n = namespace(x=1) %}{% for a in range(99) %}{% set n.x = [n.x, n.x] %}{% endfor %}{{ n.x == n.x }}",
       }) {
    EXPECT_THAT(error_of(source), HasSubstr("limit of 200000 steps")) << source;
  }
}

TEST(Limits, ChargeNothingForTheRestOfASearchThatHasEnded) {
  EXPECT_EQ(error_of("{% set r = range(999) %}{% for a in r %}{% set n = namespace(found=false) %}{% for b in r %}"
                     "{% if not n.found %}{% set n.found = b == 2 %}{% endif %}{% endfor %}{% endfor %}"),
            "no error");
}

TEST(Limits, StopHugeValuesBeforeTheyAreMade) {
  for (const char* source : {
           "{{ 'ab' * 10 ** 18 }}",
           "{{ [1] * 10 ** 18 }}",
           "{{ 'a'|center(10 ** 15) }}",
           "{{ '%04000000000d' % 1 }}",
           "{{ [1]|tojson(indent=10 ** 12) }}",
           "{{ [1]|batch(10 ** 12, 0) }}",
           "{% set n = namespace(s='ab') %}{% for a in range(99) %}{% set n.s = n.s + n.s %}{% endfor %}",
           "{% set s = 'a' * 9999 %}{% for a in range(999) %}{{ s }}{% endfor %}",
       }) {
    EXPECT_THAT(error_of(source), HasSubstr("bytes of memory")) << source;
  }
  EXPECT_THAT(error_of("{{ range(10 ** 12) }}"), HasSubstr("range has more than"));
}

TEST(Limits, CountOnlyMemoryThatIsStillHeld) {
  EXPECT_EQ(error_of("{% set s = 'a' * 9999 %}{% for a in range(300) %}{% set t = s + s ~ a %}{% endfor %}"),
            "no error");
}

TEST(Limits, StopDeepRecursion) {
  for (const std::string& source : std::vector<std::string>{
           "{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}",
           "{% for a in [1] recursive %}{{ loop([1]) }}{% endfor %}",
           "{% set n = namespace(x=1) %}{% for a in range(999) %}{% set n.x = [n.x] %}{% endfor %}",
           "{% set n = namespace(x=1) %}{% for a in range(999) %}{% set n.x = [n.x].count %}{% endfor %}",
           "{{ " + times(9999, "(") + " }}",
           "{{ " + times(9999, "not ") + "1 }}",
           "{{ " + times(9999, "-") + "1 }}",
           "{{ 1" + times(9999, "+1") + " }}",
           "{{ a" + times(9999, ".b") + " }}",
           "{% set " + times(9999, "(") + " %}",
           times(9999, "{% if 1 %}"),
       }) {
    EXPECT_THAT(error_of(source), testing::ContainsRegex("recurses beyond|more than [0-9]+ deep"))
        << source.substr(0, 80);
  }
  EXPECT_FALSE(parse_json(times(99999, "[") + times(99999, "]"), Origin::Input));
}

TEST(Errors, NameTheLineAndTheCause) {
  const std::pair<const char*, const char*> cases[] = {
      {"a\n{% if 1 %}\nb", "line 3: expected 'endif' before the end"},
      {"\n\n{% endfor %}", "line 3: unexpected tag 'endfor'"},
      {"{# \n #}{{ 1 + }}", "line 2: expected an expression, not '}}'"},
      {"\n{{ 'a }}\n\n", "line 2: the string is not closed"},
      {"{% break %}", "line 1: 'break' is outside a loop"},
      {"\r\n{{ nothing.here }}", "line 2: 'nothing' is undefined"},
      {"{{ 1|shiny }}", "line 1: there is no filter named 'shiny'"},
      {"{% macro m() %}\n{{ raise_exception('No\nway') }}{% endmacro %}\n{{ m() }}", "line 2: No way"},
      {"{{ 2 ** 64 }}", "line 1: an integer needs more than 64 bits"},
  };
  for (const auto& [source, expected] : cases) EXPECT_EQ(error_of(source), expected);
}

TEST(Errors, AreAllThatADamagedTemplateCauses) {
  const std::string source =
      "{%- macro m(a, b=[1, 2.5e1]) -%}{{ a[1:-1:2] ~ '%5s\\x41' % b|tojson }}{% endmacro %}{# c #}"
      "{% raw %}{{{% endraw %}{% set n = namespace(x={'k': (1,)}) %}{% for k, v in n.x.items() if v is not none %}"
      "{{ m('héllo') if loop.first else '{0:>3}'.format(-7 // 2) }}{% else %}{% set t|upper %}x{% endset %}{% endfor "
      "%}";
  ASSERT_EQ(error_of(source), "no error");
  std::mt19937 random(1);
  for (int round = 0; round < 5000; ++round) {
    std::string damaged = source;
    damaged.replace(random() % source.size(), random() % 4, source, random() % source.size(), random() % 6);
    if (round % 8 == 0) damaged.resize(random() % damaged.size());
    EXPECT_THAT(error_of(damaged), testing::AnyOf("no error", testing::StartsWith("line 1: "))) << damaged;
  }
}

}  // namespace
}  // namespace sluice::jinja
