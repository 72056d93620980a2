// The only file that includes Boost.Beast, which is slow to compile. Beast parses; the socket is our own.

#include "server/http.h"

#include <algorithm>
#include <atomic>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/string_body.hpp>
#include <charconv>
#include <limits>
#include <optional>

#include "base/strings.h"
#include "server/api_error.h"
#include "server/json.h"

namespace sluice::server {
namespace {

namespace http = boost::beast::http;

constexpr Duration kLinger = std::chrono::seconds(2);

std::string status_line(int status) {
  return fmt::format("HTTP/1.1 {} {}\r\n", status,
                     std::string_view(http::obsolete_reason(http::int_to_status(status))));
}

ApiError refusal(const boost::beast::error_code& error) {
  if (error == http::error::body_limit) {
    return {413, fmt::format("the body is larger than {} MiB", HttpLimits::kMaxBodyBytes >> 20)};
  }
  if (error == http::error::header_limit) {
    return {431, fmt::format("the headers are larger than {} KiB", HttpLimits::kMaxHeadBytes >> 10)};
  }
  return {400, "the request is not valid HTTP/1.1: " + error.message()};
}

size_t whole_events_size(std::string_view stream) {
  const size_t last_break = stream.rfind("\n\n");
  return last_break == std::string_view::npos ? 0 : last_break + 2;
}

// One request's part of what the process allows for bodies.
class BodyShare {
 public:
  BodyShare() = default;
  BodyShare(const BodyShare&) = delete;
  ~BodyShare() { resize(0); }

  // Returns whether all shares together are within the limit.
  bool resize(size_t bytes) {
    static std::atomic<size_t> total = 0;
    return (total += bytes - std::exchange(bytes_, bytes)) <= HttpLimits::kMaxBytesOfAllBodies;
  }

 private:
  size_t bytes_ = 0;
};

}  // namespace

struct Exchange::State {
  Socket socket;
  const Duration timeout;
  const std::shared_ptr<const Flag> woken = std::make_shared<Flag>();
  std::string unparsed;

  // Of the current request.
  std::optional<http::request_parser<http::string_body>> parser;
  BodyShare share;
  std::string response_headers;
  int status = 0;
  bool reusable = true;

  // Returns false if it needs more bytes.
  bool parse() {
    if (unparsed.empty()) return false;
    boost::beast::error_code error;
    const size_t used = parser->put(boost::asio::const_buffer(unparsed.data(), unparsed.size()), error);
    unparsed.erase(0, used);
    // Beast puts no bound on a chunk's own header, nor on trailers.
    if (error == http::error::need_more && unparsed.size() > HttpLimits::kMaxHeadBytes)
      error = http::error::header_limit;
    if (error && error != http::error::need_more) throw refusal(error);
    return !error;
  }

  bool chunked() const { return parser->get().version() >= 11; }

  std::string head(int new_status) {
    status = new_status;
    reusable = reusable && parser->is_done() && parser->keep_alive() && chunked();
    return status_line(status) + response_headers + (reusable ? "\r\n" : "Connection: close\r\n\r\n");
  }
};

Exchange::Exchange(Socket socket, Duration timeout) : state_(new State{std::move(socket), timeout}) {}
Exchange::~Exchange() = default;

bool Exchange::next() {
  State& state = *state_;
  state.share.resize(0);
  if (!state.reusable) {
    // Most clients read no answer until they have sent the whole body.
    const bool is_sending = !state.parser->is_done() && state.status != 408;
    state.parser.reset();
    state.socket.linger(after(is_sending ? std::max(state.timeout, kLinger) : kLinger));
    return false;
  }
  const Duration patience = state.parser ? HttpLimits::kIdleTimeout : state.timeout;
  state.parser.emplace();
  state.parser->header_limit(HttpLimits::kMaxHeadBytes);
  state.parser->body_limit(HttpLimits::kMaxBodyBytes);
  state.response_headers.clear();
  state.status = 0;
  return !state.unparsed.empty() || state.socket.receive(state.unparsed, after(patience));
}

void Exchange::read_head() {
  State& state = *state_;
  for (const Deadline deadline = after(state.timeout); !state.parser->is_header_done();) {
    if (!state.parse() && !state.socket.receive(state.unparsed, deadline)) {
      throw ApiError(408, "the headers came too slowly");
    }
  }
}

std::string Exchange::read_body() {
  State& state = *state_;
  if (boost::beast::iequals(header("Expect"), "100-continue"))
    state.socket.send(status_line(100) + "\r\n", state.timeout);
  state.parser->eager(true);
  std::string& body = state.parser->get().body();
  for (const Deadline grace = after(state.timeout); !state.parser->is_done();) {
    const std::chrono::seconds earned(body.size() / HttpLimits::kLeastBodyBytesPerSecond);
    if (!state.parse() && !state.socket.receive(state.unparsed, std::min(grace + earned, after(state.timeout)))) {
      throw ApiError(408, "the body came too slowly");
    }
    if (!state.share.resize(body.size())) throw ApiError(429, "too many large requests are under way; try again later");
  }
  require(header("Content-Encoding").empty() || header("Content-Encoding") == "identity",
          "a body with Content-Encoding {} is not supported; send it uncompressed", header("Content-Encoding"));
  return std::move(body);
}

std::string_view Exchange::method() const { return state_->parser->get().method_string(); }

std::string_view Exchange::path() const {
  const std::string_view target = state_->parser->get().target();
  return target.substr(0, target.find('?'));
}

std::string Exchange::query(std::string_view name) const {
  const std::string_view target = state_->parser->get().target();
  for (std::string& pair : split_list(target.substr(std::min(path().size() + 1, target.size())), '&')) {
    if (!pair.starts_with(fmt::format("{}=", name))) continue;
    std::ranges::replace(pair, '+', ' ');
    return decode_url(std::string_view(pair).substr(name.size() + 1));
  }
  return {};
}

std::string_view Exchange::header(std::string_view name) const { return state_->parser->get()[name]; }

void Exchange::add_header(std::string_view name, std::string_view value) {
  state_->response_headers += fmt::format("{}: {}\r\n", name, value);
}

void Exchange::respond(int status, std::string_view content_type, std::string_view body) {
  add_header("Content-Type", content_type);
  add_header("Content-Length", std::to_string(body.size()));
  state_->socket.send(state_->head(status).append(method() == "HEAD" ? "" : body), state_->timeout);
}

void Exchange::respond(const Json& body, int status) { respond(status, "application/json", to_text(body)); }

void Exchange::stream(std::string_view bytes, bool last, std::string_view content_type) {
  State& state = *state_;
  std::string wire;
  if (state.status == 0) {
    add_header("Content-Type", content_type);
    add_header("Cache-Control", "no-cache");
    add_header("X-Accel-Buffering", "no");  // for nginx
    if (state.chunked()) add_header("Transfer-Encoding", "chunked");
    wire = state.head(200);
  }
  if (state.chunked()) {
    if (!bytes.empty()) wire += fmt::format("{:x}\r\n{}\r\n", bytes.size(), bytes);
    if (last) wire += "0\r\n\r\n";
  } else {
    wire += bytes;
  }
  state.socket.send(wire, state.timeout);
}

bool Exchange::relay(Socket& worker, std::string_view key, std::string_view body) {
  // The worker's leaving is not the client's.
  const auto reaches_worker = [](const auto& transfer) {
    try {
      transfer();
      return true;
    } catch (const Disconnected&) {
      return false;
    }
  };
  const std::string head =
      fmt::format("{} {} HTTP/1.1\r\nX-Api-Key: {}\r\nAnthropic-Version: {}\r\nContent-Length: {}\r\n\r\n",
                  method() == "HEAD" ? "GET" : method(), path(), key, header("Anthropic-Version"), body.size());
  // A worker may refuse a request before it has read it all, so its answer is read even if this fails.
  reaches_worker([&] {
    worker.send(head, state_->timeout);
    worker.send(body, state_->timeout);
  });

  http::response_parser<http::string_body> parser;
  parser.body_limit(std::numeric_limits<uint64_t>::max());
  parser.eager(true);
  auto& response = parser.get();
  const auto has_events = [&] { return response["Content-Type"].starts_with("text/event-stream"); };
  for (std::string unparsed; !parser.is_done();) {
    state_->socket.await(worker);
    if (!reaches_worker([&] { worker.receive(unparsed, after(state_->timeout)); })) {
      if (status() != 0 && !has_events()) throw Disconnected{};  // half a document has no place for an error
      return false;
    }
    boost::beast::error_code error;
    while (!error && !unparsed.empty() && !parser.is_done())
      unparsed.erase(0, parser.put(boost::asio::const_buffer(unparsed.data(), unparsed.size()), error));
    if (error && error != http::error::need_more) return false;
    if (!parser.is_header_done() || !parser.chunked()) continue;
    // Whole events only, so that an error can follow them if the worker ends.
    std::string& unsent = response.body();
    const size_t ready = has_events() ? whole_events_size(unsent) : unsent.size();
    stream(std::string_view(unsent).substr(0, ready), parser.is_done(), response["Content-Type"]);
    unsent.erase(0, ready);
  }
  if (parser.chunked()) return true;
  if (!response["Retry-After"].empty()) add_header("Retry-After", response["Retry-After"]);
  respond(static_cast<int>(response.result_int()), response["Content-Type"], response.body());
  return true;
}

int Exchange::status() const { return state_->status; }

void Exchange::wait(Deadline deadline) { state_->socket.await(*state_->woken, deadline); }

std::function<void()> Exchange::waker() const {
  return [woken = state_->woken] { woken->raise(); };
}

std::string decode_url(std::string_view text) {
  std::string decoded;
  while (!text.empty()) {
    unsigned char byte = 0;
    const bool escaped = text.size() >= 3 && text[0] == '%' &&
                         std::from_chars(&text[1], text.data() + 3, byte, 16).ptr == text.data() + 3;
    decoded += escaped ? static_cast<char>(byte) : text[0];
    text.remove_prefix(escaped ? 3 : 1);
  }
  return decoded;
}

std::string closing_response(int status, const Json& body) {
  const std::string text = to_text(body);
  return fmt::format("{}Content-Type: application/json\r\nContent-Length: {}\r\nConnection: close\r\n\r\n{}",
                     status_line(status), text.size(), text);
}

}  // namespace sluice::server
