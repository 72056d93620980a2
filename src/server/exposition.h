#pragma once

#include <string>
#include <string_view>

#include "server/routes.h"

namespace sluice::server {

// A page of metrics, in Prometheus's text format.
class Exposition {
 public:
  explicit Exposition(const std::string& model);

  // Counters are those whose names end in _total.
  void declare(std::string_view name, std::string_view help);
  // Of the metric declared last.
  void sample(std::string_view label, double value);
  void add(std::string_view name, std::string_view help, double value);

  // Adds the server's own counts first.
  void respond(Exchange& exchange, const HttpCounts& counts, int connections);

 private:
  std::string model_label_;
  std::string_view name_;
  std::string text_;
};

}  // namespace sluice::server
