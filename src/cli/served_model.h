#pragma once

// What `serve` does alike for its one model, and in the worker of one among many.

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "cli/arguments.h"
#include "server/server.h"
#include "server/sleeper.h"

namespace sluice::cli {

// These fail if an argument is out of range.
ModelOptions served_model_options(const ServeArguments& arguments);
server::HttpLimits http_limits(const ServeArguments& arguments);

// Loads the weights of a model, which must outlive it, as must the arguments.
class ServedModel {
 public:
  ServedModel(const Model& model, const ServeArguments& arguments, std::string name,
              std::optional<Clock::duration> idle);

  const server::Service& service() const { return service_; }

 private:
  const std::unique_ptr<ChatCodec> codec_;
  const std::function<Request()> new_request_;
  server::Sleeper engine_;
  const server::Service service_;
};

constexpr const char* kNoModelInPreset = "no model has that name, and its preset has neither `model` nor `hf-repo`";

// Whoever wrote a key into a preset believes the server to be locked.
void require_no_key(std::span<const KeyValue> preset, std::string_view model);

// `serve` without a model.
void serve_many(const ServeArguments& arguments, server::Server& server);
// `serve --worker NAME`, which that starts.
void serve_as_worker(const ServeArguments& arguments);

}  // namespace sluice::cli
