#include "server/server.h"

#include <algorithm>

#include "base/log.h"
#include "base/os/signals.h"
#include "checkpoint/printable.h"
#include "server/api_error.h"
#include "server/web_files.h"

namespace sluice::server {
namespace {

// The page can load nothing from elsewhere, and run no script that a model writes.
constexpr std::string_view kPagePolicy =
    "default-src 'none'; script-src 'self'; style-src 'self'; font-src 'self'; img-src 'self' data:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

void answer_preflight(Exchange& exchange) {
  exchange.add_header("Access-Control-Allow-Methods", "GET, POST");
  exchange.add_header("Access-Control-Allow-Headers", exchange.header("Access-Control-Request-Headers"));
  exchange.add_header("Access-Control-Max-Age", "600");
  exchange.respond(200, "text/plain", "");
}

void answer_with_file(Exchange& exchange, const WebFile& file) {
  check_method(exchange, "GET");
  exchange.add_header("Content-Security-Policy", kPagePolicy);
  exchange.add_header("X-Content-Type-Options", "nosniff");
  exchange.add_header("Cache-Control", "no-cache");
  exchange.respond(200, file.content_type, file.content);
}

}  // namespace

// Keeps `run` from returning while a request uses the responder.
class Server::Lease {
 public:
  explicit Lease(Server& server) : server_(server) {
    const std::lock_guard lock(server.mutex_);
    if (server.draining_) throw Unavailable("the server is shutting down");
    if (server.responder_ == nullptr) throw Unavailable("the model is loading");
    ++server.leases_;
  }
  Lease(const Lease&) = delete;
  ~Lease() {
    const std::lock_guard lock(server_.mutex_);
    if (--server_.leases_ == 0) server_.lease_ended_.notify_all();
  }

  const Responder& responder() const { return *server_.responder_; }

 private:
  Server& server_;
};

Server::Server(ServerOptions options)
    : options_(std::move(options)),
      listener_(std::in_place, options_.host, options_.port),
      connections_([this](const Flag& closing) { return listener_->accept(closing); }, options_.limits,
                   [this](Exchange& exchange) { answer(exchange); }) {
  os::ignore_broken_pipes();  // whoever reads the log may go away
  if (!options_.access.keys.empty()) return;
  if (!listener_->on_loopback()) {
    log::warn("{} is open without a key: anyone who can reach it can use the model; set --api-key", listener_->url());
  } else if (std::ranges::count(options_.access.origins, "*") + std::ranges::count(options_.access.hosts, "*") > 0) {
    log::warn("{} is open without a key to every web page that you visit; set --api-key", listener_->url());
  }
}

Server::Server(const os::ProcessChannel& connections, const HttpLimits& limits)
    : connections_([&connections](const Flag& closing) { return connections.accept(closing); }, limits,
                   [this](Exchange& exchange) { answer(exchange); }) {
  os::ignore_broken_pipes();
}

void Server::announce(std::string_view served) const {
  log::announce(fmt::format("serving {} on {}", served, listener_->url()));
}

void Server::run(const Service& service) {
  run([&](const Visit& visit) { answer_with(service, visit); }, [&] { announce(service.name); });
}

void Server::run(const Responder& responder, const std::function<void()>& on_ready) {
  const Flag& stop = os::stop_signal();
  std::unique_lock lock(mutex_);
  responder_ = &responder;
  lock.unlock();
  on_ready();
  stop.wait();

  lock.lock();
  draining_ = true;
  if (leases_ > 0) log::info("finishing the requests under way ({}); a second signal stops at once", leases_);
  lease_ended_.wait(lock, [&] { return leases_ == 0; });
}

void Server::answer(Exchange& exchange) {
  try {
    exchange.read_head();
    dispatch(exchange);
  } catch (const Disconnected&) {
    ++counts_.disconnects;
    throw;
  } catch (const std::exception& thrown) {
    if (exchange.status() != 0) throw;  // too late for another answer
    const Dialect dialect = dialect_of(exchange);
    const ApiError error = ApiError::from(thrown, dialect);
    if (route_path(exchange.path()) != "/health") {
      log::info("{} {}: {}", printable(exchange.path()), error.status, printable(error.what(), 300));
    }
    if (error.status == 429 || error.status == 503) exchange.add_header("Retry-After", "1");
    exchange.respond(error.body(dialect), error.status);
  }
  ++counts_.responses[exchange.status() / 100];
}

void Server::dispatch(Exchange& exchange) {
  if (!listener_) return admit(exchange, find_route(exchange), exchange.header("X-Api-Key"));
  if (listener_->on_loopback()) options_.access.check_host(exchange);
  options_.access.check_origin(exchange);
  if (exchange.method() == "OPTIONS") return answer_preflight(exchange);
  const auto file = std::ranges::find(web_files(), exchange.path(), &WebFile::path);
  if (options_.has_page && file != web_files().end()) return answer_with_file(exchange, *file);

  const Route& route = find_route(exchange);
  admit(exchange, route, route.answer == health ? "" : options_.access.check_key(exchange));
}

void Server::admit(Exchange& exchange, const Route& route, std::string_view key) {
  const Lease lease(*this);
  lease.responder()({exchange, route, key, counts_, connections_.open()});
}

}  // namespace sluice::server
