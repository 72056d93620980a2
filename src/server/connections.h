#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <list>
#include <optional>
#include <thread>

#include "server/http.h"

namespace sluice::server {

// Accepts connections and gives each a thread. So a long template or tokenization holds up no other client, and the
// engine's thread pays one wake-up a stream and step.
class Connections {
 public:
  // Reads one request and answers it.
  using Handler = std::function<void(Exchange&)>;

  // Waits for a client. Nothing once the flag is raised.
  using Source = std::function<std::optional<Socket>(const Flag& closing)>;

  Connections(Source source, const HttpLimits& limits, Handler handler);
  // Cuts those that are open.
  ~Connections();

  int open() const { return open_; }

 private:
  struct Worker {
    std::atomic<bool> done = false;
    std::jthread thread;
  };

  void accept_all(const Source& source);
  void serve(Socket socket) noexcept;
  void turn_away(Socket socket);

  HttpLimits limits_;
  const Handler handler_;
  const Flag closing_;
  std::atomic<int> open_ = 0;
  std::list<Worker> workers_;
  std::deque<Socket> turned_away_;  // kept open a while, so that their clients can read why
  std::jthread acceptor_;
};

}  // namespace sluice::server
