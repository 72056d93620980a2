#include "server/router/router.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "base/log.h"
#include "server/exposition.h"
#include "server/model_routes.h"

namespace sluice::server {
namespace {

ApiError listing(const std::vector<ModelStatus>& models, ApiError error) {
  if (models.empty()) error.remark = "; there are none: `sluice pull` downloads one, and --models-dir names a folder";
  for (const ModelStatus& model : models)
    error.remark += (error.remark.empty() ? "; there are: " : ", ") + model.entry.name;
  return error;
}

// By its name, or an alias, or else by what can mean no other.
std::optional<ModelStatus> find_model(const std::vector<ModelStatus>& models, const std::string& name) {
  auto found = std::ranges::find_if(models, [&](const ModelStatus& each) { return each.entry.name == name; });
  if (found != models.end()) return *found;
  found = std::ranges::find_if(
      models, [&](const ModelStatus& each) { return std::ranges::count(each.entry.aliases, name) > 0; });
  if (found != models.end()) return *found;
  const auto is_near = [&](const ModelStatus& each) { return each.entry.is_meant_by(name); };
  if (std::ranges::count_if(models, is_near) != 1) return std::nullopt;
  return *std::ranges::find_if(models, is_near);
}

const char* state_name(ModelState state) {
  switch (state) {
    case ModelState::Loading: return "loading";
    case ModelState::Loaded: return "loaded";
    case ModelState::Sleeping: return "sleeping";
    default: return "unloaded";
  }
}

Json status_json(const ModelStatus& model) {
  Json status{{"value", state_name(model.state)}};
  if (!model.failure.empty())
    status.update({{"failed", true}, {"exit_code", model.exit_status}, {"error", model.failure}});
  Json json = model.description.is_object() ? Json(model.description) : unloaded_model_json(model.entry.name);
  return merged(std::move(json), {{"aliases", model.entry.aliases}, {"status", status}});
}

// A stream that has begun can only end with its API's event.
std::string error_event(const Exchange& exchange, const ApiError& error) {
  const std::string_view path = route_path(exchange.path());
  Json body = error.body(dialect_of(exchange));
  if (path == "/responses") body.update({{"type", "error"}, {"code", "server_error"}, {"message", error.what()}});
  return fmt::format("{}data: {}\n\n", body.contains("type") ? "event: error\n" : "", to_text(body));
}

}  // namespace

Router::Router(Options options) : options_(std::move(options)), pool_(options_.pool) {
  const std::vector<CatalogEntry> catalog = read_catalog();
  const auto eager = std::ranges::count_if(catalog, &CatalogEntry::loads_on_startup);
  const int most = options_.pool.most_loaded;
  require(most == 0 || eager <= most, "{} models have load-on-startup, but --models-max is {}", eager, most);
  pool_.set_catalog(catalog);
  for (const CatalogEntry& entry : catalog) {
    if (entry.loads_on_startup) pool_.load_in_background(entry.name);
  }
}

void Router::answer(const Visit& visit) {
  Exchange& exchange = visit.exchange;
  const std::string_view route = visit.route.path;
  if (route == "/health") return exchange.respond({{"status", "ok"}});
  if (route == "/models") return list(exchange);
  if (route == "/models/load") return load(exchange);
  if (route == "/models/unload") return unload(exchange);
  if (route == "/models/") {
    return exchange.respond(status_json(resolve(decode_url(route_path(exchange.path()).substr(route.size())))));
  }
  if (visit.route.method == "GET" && exchange.query("model").empty()) return report(visit);
  forward(visit);
}

// Since the last request, a model may have been downloaded or deleted, or its preset changed.
ModelStatus Router::resolve(const std::string& name) {
  if (name.empty()) throw listing(pool_.statuses(), {400, "`model` is required", "", "model"});
  try {
    refresh();
  } catch (const Error& error) {
    log::warn("the list of models stays as it was: {}", error.what());
  }
  const std::vector<ModelStatus> models = pool_.statuses();
  if (std::optional<ModelStatus> model = find_model(models, name)) return *std::move(model);
  throw listing(models, {404, fmt::format("there is no model '{:.200}'", name), "model_not_found", "model"});
}

std::vector<CatalogEntry> Router::read_catalog() const {
  std::vector<CatalogEntry> catalog = options_.read_catalog();
  for (CatalogEntry& entry : catalog) {
    if (!options_.autoloads) entry.version = {};  // a model stays with its old file, since nothing would load the new
  }
  return catalog;
}

void Router::refresh() { pool_.set_catalog(read_catalog()); }

void Router::forward(const Visit& visit) {
  Exchange& exchange = visit.exchange;
  const bool posts = visit.route.method == "POST";
  const std::string body = posts ? exchange.read_body() : "";
  const std::string asked =
      posts ? Field::parse(body)["model"].string_or(exchange.query("model")) : exchange.query("model");
  const std::string name = resolve(asked).entry.name;
  const std::string autoload = exchange.query("autoload");
  const bool may_load = autoload.empty() ? options_.autoloads : autoload == "true" || autoload == "1";

  const auto worker =
      pool_.acquire(name, posts ? ModelPool::Need::Engine : ModelPool::Need::Process, may_load, exchange);
  std::optional<Socket> connection = worker->connect(never_);
  if (connection && exchange.relay(*connection, visit.key, body)) return;

  const ApiError error(500,
                       fmt::format("the process of the model '{}' has ended; the next request loads it again", name));
  if (exchange.status() == 0) throw ApiError(error);
  exchange.stream(error_event(exchange, error), true);
}

void Router::list(Exchange& exchange) {
  if (!exchange.query("reload").empty()) refresh();
  exchange.respond(model_list(array_of(pool_.statuses(), status_json)));
}

// The load goes on even if the client does not wait for it.
void Router::load(Exchange& exchange) {
  const std::string name = resolve(Field::parse(exchange.read_body())["model"].string_or("")).entry.name;
  pool_.load_in_background(name);
  pool_.acquire(name, ModelPool::Need::Engine, true, exchange);
  exchange.respond({{"success", true}});
}

void Router::unload(Exchange& exchange) {
  pool_.unload(resolve(Field::parse(exchange.read_body())["model"].string_or("")).entry.name);
  exchange.respond({{"success", true}});
}

// /props and /metrics, of the router itself.
void Router::report(const Visit& visit) const {
  if (visit.route.path == "/props") {
    return visit.exchange.respond({{"role", "router"},
                                   {"max_instances", options_.pool.most_loaded},
                                   {"models_autoload", options_.autoloads},
                                   {"build_info", build_info()}});
  }
  Exposition page("");
  page.declare("sluice_models", "Models in each state");
  const std::vector<ModelStatus> models = pool_.statuses();
  for (const ModelState state : {ModelState::Unloaded, ModelState::Loading, ModelState::Loaded, ModelState::Sleeping}) {
    page.sample(fmt::format(R"(state="{}")", state_name(state)),
                static_cast<double>(std::ranges::count(models, state, &ModelStatus::state)));
  }
  page.respond(visit.exchange, visit.counts, visit.connections);
}

}  // namespace sluice::server
