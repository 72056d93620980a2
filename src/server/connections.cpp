#include "server/connections.h"

#include "base/log.h"
#include "server/api_error.h"

namespace sluice::server {
namespace {

constexpr int kMaxConnections = 16384;
constexpr size_t kMaxTurnedAway = 64;
constexpr int kOtherDescriptors = 192;  // those turned away, the model's files, the driver's
constexpr int kDescriptorsEach = 3;     // its socket, its flag, and a socket to a worker

}  // namespace

Connections::Connections(Source source, const HttpLimits& limits, Handler handler)
    : limits_(limits), handler_(std::move(handler)) {
  require(limits.connections >= 1 && limits.connections <= kMaxConnections,
          "--max-connections must be from 1 to {}, not {}", kMaxConnections, limits.connections);
  const int descriptors = os::reserve_descriptors(kOtherDescriptors + kDescriptorsEach * limits.connections);
  limits_.connections = std::max(1, (descriptors - kOtherDescriptors) / kDescriptorsEach);
  if (limits_.connections < limits.connections) {
    log::warn("`ulimit -n` leaves room for only {} connections", limits_.connections);
  }
  acceptor_ = std::jthread([this, source = std::move(source)] { accept_all(source); });
}

Connections::~Connections() { closing_.raise(); }

void Connections::accept_all(const Source& source) {
  while (std::optional<Socket> socket = source(closing_)) {
    workers_.remove_if([](const Worker& worker) { return worker.done.load(); });
    if (open_ >= limits_.connections) {
      turn_away(std::move(*socket));
      continue;
    }
    Worker& worker = workers_.emplace_back();
    ++open_;
    try {
      worker.thread = std::jthread([this, &worker, client = std::move(*socket)]() mutable {
        serve(std::move(client));
        --open_;
        worker.done = true;
      });
    } catch (const std::exception& error) {
      log::warn("dropped a connection, for want of a thread: {}", error.what());
      --open_;
      worker.done = true;
    }
  }
}

void Connections::serve(Socket socket) noexcept {
  try {
    for (Exchange exchange(std::move(socket), limits_.timeout); exchange.next();) handler_(exchange);
  } catch (const Disconnected&) {  // how most connections end
  } catch (const std::exception& error) {
    log::warn("dropped a connection: {}", error.what());
  }
}

void Connections::turn_away(Socket socket) {
  const ApiError error(503, fmt::format("the server is at its limit of {} connections", limits_.connections));
  socket.end_with(closing_response(error.status, error.body(Dialect::OpenAi)));
  turned_away_.push_back(std::move(socket));
  if (turned_away_.size() > kMaxTurnedAway) turned_away_.pop_front();
}

}  // namespace sluice::server
