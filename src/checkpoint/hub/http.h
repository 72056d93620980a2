#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "base/error.h"
#include "checkpoint/hub/environment.h"

namespace sluice::hub {

// A failure that may pass: no connection, a broken or stalled one, or a busy server.
class NetworkError : public Error {
 public:
  explicit NetworkError(const std::string& message, int wait_seconds = 0)
      : Error(message), wait_seconds(wait_seconds) {}

  int wait_seconds;  // that the server asks for before another try
};

class Cancelled : public Error {
 public:
  Cancelled() : Error("the download was cancelled; the same command resumes it") {}
};

struct Request {
  std::string url;
  uint64_t offset = 0;     // asks for the bytes from here on
  long limit_seconds = 0;  // for the whole transfer; 0: none
  // Gets a successful response's body. `at` is where the bytes belong: a server may ignore `offset` and start at 0.
  std::function<void(uint64_t at, std::string_view bytes)> on_bytes;
};

struct Response {
  long status = 0;
  std::string next_page;  // from the Link header

  bool ok() const { return status == 200 || status == 206; }
};

// GET requests through libcurl. The token goes only to the endpoint's own scheme, host and port.
class HttpClient {
 public:
  HttpClient(const Environment& environment, std::function<bool()> cancelled);

  // Follows redirects. A status of 408, 429 or 5xx is a NetworkError.
  Response get(const Request& request);

 private:
  void prepare(const std::string& url, const Request& request);

  const Environment& environment_;
  std::function<bool()> cancelled_;
  std::shared_ptr<void> handle_;  // keeps connections open between requests
  std::shared_ptr<void> headers_;
};

// Percent-encodes all but slashes and unreserved characters.
std::string escape_path(std::string_view path);

}  // namespace sluice::hub
