#include "server/exposition.h"

#include <fmt/core.h>

namespace sluice::server {

Exposition::Exposition(const std::string& model) : model_label_("model_name=\"") {
  for (const char letter : model) {
    if (letter == '\\' || letter == '"' || letter == '\n') model_label_ += '\\';
    model_label_ += letter == '\n' ? 'n' : letter;
  }
  model_label_ += '"';
}

void Exposition::declare(std::string_view name, std::string_view help) {
  name_ = name;
  text_ += fmt::format("# HELP {0} {1}\n# TYPE {0} {2}\n", name, help, name.ends_with("_total") ? "counter" : "gauge");
}

void Exposition::sample(std::string_view label, double value) {
  text_ += fmt::format("{}{{{}{}{}}} {}\n", name_, model_label_, label.empty() ? "" : ",", label, value);
}

void Exposition::add(std::string_view name, std::string_view help, double value) {
  declare(name, help);
  sample("", value);
}

void Exposition::respond(Exchange& exchange, const HttpCounts& counts, int connections) {
  add("sluice_http_connections", "Open connections", connections);
  add("sluice_http_disconnects_total", "Requests whose client left", counts.disconnects.load());
  declare("sluice_http_responses_total", "Responses, by class of status");
  for (const int digit : {2, 4, 5}) {
    sample(fmt::format(R"(status="{}xx")", digit), counts.responses[digit].load());
  }
  exchange.respond(200, "text/plain; version=0.0.4; charset=utf-8", text_);
}

}  // namespace sluice::server
