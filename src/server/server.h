#pragma once

//   Server server(options);  // answers 503 from here on
//   ... load the model ...
//   server.run(service);

#include <condition_variable>
#include <functional>
#include <mutex>
#include <optional>
#include <string>

#include "base/os/child.h"
#include "server/access.h"
#include "server/connections.h"
#include "server/routes.h"
#include "server/service.h"

namespace sluice::server {

struct ServerOptions {
  std::string host = "127.0.0.1";
  int port = 8080;
  Access access;
  HttpLimits limits;
  bool has_page = true;
};

class Server {
 public:
  // Listens at once, so that a port in use is found before a model is loaded.
  explicit Server(ServerOptions options);

  // A worker's. Its requests come from the router, which has checked them.
  Server(const os::ProcessChannel& connections, const HttpLimits& limits);

  using Responder = std::function<void(const Visit&)>;

  // Serves until SIGTERM or SIGINT, then refuses new requests and returns when it has answered those it had.
  // A second signal ends the process.
  void run(const Responder& responder, const std::function<void()>& on_ready);
  void run(const Service& service);

  // Logs the line that scripts wait for.
  void announce(std::string_view served) const;

 private:
  class Lease;

  void answer(Exchange& exchange);
  void dispatch(Exchange& exchange);
  void admit(Exchange& exchange, const Route& route, std::string_view key);

  const ServerOptions options_{};
  std::optional<Listener> listener_;  // a worker has none

  std::mutex mutex_;  // guards the four below
  std::condition_variable lease_ended_;
  const Responder* responder_ = nullptr;
  int leases_ = 0;
  bool draining_ = false;

  HttpCounts counts_;
  Connections connections_;  // last, since its threads use all the rest
};

}  // namespace sluice::server
