// For each line {"template", "variables"} of standard input, prints a line {"text"} or {"error"}.

#include <cstdio>
#include <string>

#include "base/error.h"
#include "text/jinja/json.h"
#include "text/jinja/template.h"

namespace sluice::jinja {
namespace {

Dict answer(const std::string& line) {
  try {
    const Value request = parse_json(line, Origin::Input).value_or(Value());
    const Template source(request.dict().get("template").string());
    return {{"text", source.render(request.dict().get("variables").dict())}};
  } catch (const Error& error) {
    return {{"error", error.what()}};
  }
}

}  // namespace
}  // namespace sluice::jinja

int main() {
  std::string line;
  for (int c = 0; (c = std::getchar()) != EOF;) {
    line += static_cast<char>(c);
    if (c != '\n') continue;
    fmt::print("{}\n", to_json(sluice::jinja::answer(line), {.ensure_ascii = true}).view());
    std::fflush(stdout);
    line.clear();
  }
}
