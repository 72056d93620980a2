#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include <optional>
#include "base/error.h"
#include "checkpoint/hub/environment.h"

namespace sluice::hub {

// A failure that may pass: no connection, a broken or stalled one, or a busy server.
class NetworkError : public Error {
 public:
  explicit NetworkError(const std::string& message, bool answered = false, int wait_seconds = 0)
      : Error(message), answered(answered), wait_seconds(wait_seconds) {}

  bool answered;     // the server is there, and busy
  int wait_seconds;  // that the server asks for before another try
};

class Cancelled : public Error {
 public:
  Cancelled() : Error("the download was cancelled; the same command resumes it") {}
};

struct Request {
  std::string url;
  std::optional<uint64_t> first;  // asks for the bytes from here on
  std::optional<uint64_t> last;   // and up to this one
  long limit_seconds = 0;         // for the whole transfer; 0: none
  // Gets a successful response's body. `at` is where the bytes belong: a server may ignore the range and start at 0.
  std::function<void(uint64_t at, std::string_view bytes)> on_bytes;
};

struct Response {
  long status = 0;
  std::string next_page;       // from the Link header
  bool token_refused = false;  // so this is the answer to a request without it

  bool ok() const { return status == 200 || status == 206; }
};

// GET requests through libcurl. The token goes only to the endpoint's own scheme, host and port.
class HttpClient {
 public:
  HttpClient(const Environment& environment, std::function<bool()> cancelled);

  // Follows redirects. A status of 408, 429 or 5xx is a NetworkError. If the endpoint refuses the token, this and
  // later requests go without it, since a public model needs none.
  Response get(const Request& request);

 private:
  Response follow(const Request& request);
  bool sends_token(std::string_view url) const;
  void prepare(const std::string& url, const Request& request);

  const Environment& environment_;
  std::function<bool()> cancelled_;
  std::shared_ptr<void> handle_;  // keeps connections open between requests
  std::shared_ptr<void> headers_;
  bool token_refused_ = false;
};

// Percent-encodes all but slashes and unreserved characters.
std::string escape_path(std::string_view path);
std::string unescape_path(const std::string& path);

}  // namespace sluice::hub
