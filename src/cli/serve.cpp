#include <optional>
#include <string>

#include "cli/commands.h"
#include "cli/input.h"
#include "cli/loading.h"
#include "server/keys.h"
#include "server/server.h"

namespace sluice::cli {
namespace {

constexpr int kDefaultParallel = 4;
constexpr double kMaxSeconds = 1e6;

Clock::duration to_duration(const char* flag, double seconds, double least) {
  require(seconds >= least && seconds <= kMaxSeconds, "{} must be from {} to {} seconds, not {}", flag, least,
          kMaxSeconds, seconds);
  return std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(seconds));
}

std::vector<std::string> read_keys(const ServeArguments& arguments) {
  const std::optional<std::string>& file = arguments.api_key_file;
  return server::read_keys(arguments.api_keys, file ? std::optional(read_file(*file)) : std::nullopt);
}

}  // namespace

void execute(const ServeArguments& arguments) {
  if (arguments.model.source.empty()) throw UsageError("a model (-m PATH or -hf REPO) is required");
  require(arguments.max_queue >= 0, "--max-queue must be 0 or more, not {}", arguments.max_queue);
  require(arguments.max_tokens >= -1, "-n must be -1 (no limit) or more, not {}", arguments.max_tokens);
  const Clock::duration ping_interval = to_duration("--sse-ping-interval", arguments.ping_interval, -1);
  ModelOptions options = model_options(arguments.model);
  options.sizing.parallel = arguments.model.parallel.value_or(kDefaultParallel);
  options.engine.max_queue = arguments.max_queue;

  server::Server server({.host = arguments.host,
                         .port = arguments.port,
                         .access = {read_keys(arguments), arguments.allowed_hosts, arguments.allowed_origins},
                         .limits = {arguments.max_connections, to_duration("--timeout", arguments.timeout, 0.1)}});
  const auto model = open_model(arguments.model.source, options);
  const auto codec = open_codec(*model, arguments.chat);
  const auto default_request = [&] {
    Request request = new_request(*model, arguments.sampling);
    if (arguments.max_tokens >= 0) request.max_tokens = arguments.max_tokens;
    return request;
  };
  default_request();  // a bad flag fails here, and not in every request
  const auto engine = model->start();

  const std::string& repository = arguments.model.source.repository;
  const std::string name = !arguments.aliases.empty() ? arguments.aliases.front()
                           : repository.empty()       ? model->info().name
                                                      : repository;
  server.run({*model, *codec, *engine, name, default_request, ping_interval});
}

}  // namespace sluice::cli
