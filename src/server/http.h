#pragma once

#include <functional>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

#include "base/os/socket.h"

namespace sluice::server {

using os::after;
using os::Deadline;
using os::Disconnected;
using os::Duration;
using os::Flag;
using os::Listener;
using os::Socket;

struct HttpLimits {
  static constexpr size_t kMaxHeadBytes = 32 << 10;
  static constexpr size_t kMaxBodyBytes = 32 << 20;
  static constexpr size_t kMaxBytesOfAllBodies = 256 << 20;  // a body takes many times its size to tokenize
  static constexpr size_t kLeastBodyBytesPerSecond = 16 << 10;
  static constexpr Duration kIdleTimeout = std::chrono::seconds(120);  // between requests

  int connections = 1024;
  // For a request's head, for any pause in its body, and for a client that has stopped reading.
  Duration timeout = std::chrono::seconds(15);
};

// HTTP/1.1 on one connection, a request at a time. Bad HTTP throws an ApiError, and a lost client Disconnected.
class Exchange {
 public:
  Exchange(Socket socket, Duration timeout);
  ~Exchange();

  // Waits for another request to begin. Returns false when the connection is done with.
  bool next();
  void read_head();
  // Apart from the head, so that a request can be refused before its body is sent.
  std::string read_body();

  std::string_view method() const;
  std::string_view path() const;                         // without the query
  std::string query(std::string_view name) const;        // empty if absent
  std::string_view header(std::string_view name) const;  // empty if absent

  void add_header(std::string_view name, std::string_view value);
  void respond(int status, std::string_view content_type, std::string_view body);
  void respond(const nlohmann::ordered_json& body, int status = 200);

  // A response of unknown length. The first call sends its head.
  void stream(std::string_view bytes, bool last = false,
              std::string_view content_type = "text/event-stream; charset=utf-8");
  // Sends the request on to a worker, and its response back as it comes. Returns false if the worker breaks off.
  bool relay(Socket& worker, std::string_view key, std::string_view body);
  // Of the response that has begun, or 0.
  int status() const;

  // Sleeps until the deadline or a call of the waker, which any thread may make at any time.
  void wait(Deadline deadline);
  std::function<void()> waker() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

// Replaces each %XX.
std::string decode_url(std::string_view text);

// A whole response, for a connection that will not be read.
std::string closing_response(int status, const nlohmann::ordered_json& body);

}  // namespace sluice::server
