#include <optional>
#include <string>
#include <utility>

#include "base/log.h"
#include "cli/commands.h"
#include "cli/input.h"
#include "cli/loading.h"
#include "cli/served_model.h"
#include "server/keys.h"

namespace sluice::cli {
namespace {

constexpr int kDefaultParallel = 4;
constexpr double kMaxSeconds = 1e6;

Clock::duration to_duration(const char* flag, double seconds, double least) {
  require(seconds >= least && seconds <= kMaxSeconds, "{} must be from {} to {} seconds, not {}", flag, least,
          kMaxSeconds, seconds);
  return std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(seconds));
}

Clock::duration ping_interval(const ServeArguments& arguments) {
  return to_duration("--sse-ping-interval", arguments.ping_interval, -1);
}

std::vector<std::string> read_keys(const ServeArguments& arguments) {
  const std::optional<std::string>& file = arguments.api_key_file;
  return server::read_keys(arguments.api_keys, file ? std::optional(read_file(*file)) : std::nullopt);
}

std::function<Request()> request_maker(const Model& model, const ServeArguments& arguments) {
  const auto make = [&model, &arguments] {
    Request request = new_request(model, arguments.sampling);
    if (arguments.max_tokens >= 0) request.max_tokens = arguments.max_tokens;
    return request;
  };
  // A bad flag fails here, and not in every request.
  Request trial = make();
  if (!model.info().embedding) {
    trial.prompt = {0};
    prepare(trial, model.plan().vocabulary(), kUnlimited);
  } else if (!arguments.sampling.settings.empty() || arguments.max_tokens >= 0) {
    log::info("-n and the sampling flags have no effect: the model generates no text");
  }
  return make;
}

}  // namespace

ModelOptions served_model_options(const ServeArguments& arguments) {
  require(arguments.max_queue >= 0, "--max-queue must be 0 or more, not {}", arguments.max_queue);
  require(arguments.max_tokens >= -1, "-n must be -1 (no limit) or more, not {}", arguments.max_tokens);
  ping_interval(arguments);
  ModelOptions options = model_options(arguments.model);
  options.sizing.parallel = arguments.model.parallel.value_or(kDefaultParallel);
  options.engine.max_queue = arguments.max_queue;
  return options;
}

server::HttpLimits http_limits(const ServeArguments& arguments) {
  return {arguments.max_connections, to_duration("--timeout", arguments.timeout, 0.1)};
}

ServedModel::ServedModel(const Model& model, const ServeArguments& arguments, std::string name,
                         std::optional<Clock::duration> idle)
    : codec_(open_codec(model, arguments.chat)),
      new_request_(request_maker(model, arguments)),
      engine_(model, idle),
      service_{model, *codec_, engine_, std::move(name), new_request_, ping_interval(arguments), arguments.aliases} {}

void execute(const ServeArguments& arguments) {
  if (arguments.worker) return serve_as_worker(arguments);
  const ModelSource& source = arguments.model.source;
  if (!source.empty() && !(arguments.models_dir.empty() && arguments.models_preset.empty())) {
    throw UsageError("--models-dir and --models-preset are for a server without -m or -hf");
  }
  const ModelOptions options = served_model_options(arguments);
  server::Server server({.host = arguments.host,
                         .port = arguments.port,
                         .access = {read_keys(arguments), arguments.allowed_hosts, arguments.allowed_origins},
                         .limits = http_limits(arguments),
                         .has_page = arguments.webui});
  if (source.empty()) return serve_many(arguments, server);

  const auto model = open_model(source, options);
  std::string name = source.repository.empty() ? model->info().name : source.repository;
  if (!arguments.aliases.empty()) name = arguments.aliases.front();
  std::optional<Clock::duration> idle;
  if (arguments.sleep_idle_seconds >= 0) idle = std::chrono::seconds(arguments.sleep_idle_seconds);
  server.run(ServedModel(*model, arguments, name, idle).service());
}

}  // namespace sluice::cli
