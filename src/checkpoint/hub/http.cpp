#include "checkpoint/hub/http.h"

#include <curl/curl.h>

#include <cctype>
#include <charconv>
#include <exception>
#include <utility>
#include "base/log.h"
#include "base/strings.h"

namespace sluice::hub {
namespace {

constexpr int kMaxRedirects = 10;
constexpr long kBufferBytes = 512 << 10;

// Scheme, host and port, as spelled. Another spelling of the same place only loses the token.
std::string_view origin(std::string_view url) { return url.substr(0, url.find_first_of("/?#", url.find("://") + 3)); }

bool is_header(std::string_view line, std::string_view name) {
  return to_lower_ascii(line.substr(0, name.size())) == name;
}

// 0 if no number follows `mark`.
int number_after(std::string_view mark, std::string_view line) {
  const size_t at = line.find(mark);
  const size_t digits = at == std::string_view::npos ? at : line.find_first_not_of(' ', at + mark.size());
  int number = 0;
  if (digits != std::string_view::npos) std::from_chars(line.data() + digits, line.data() + line.size(), number);
  return number;
}

// One request and its response. Exceptions must not pass through libcurl, so the first is kept for later.
struct Transfer {
  CURL* handle;
  const Request& request;
  const std::function<bool()>& cancelled;
  Response response;
  uint64_t received = 0;
  int wait_seconds = 0;
  std::exception_ptr failure;

  template <class Action>
  bool guarded(const Action& action) {
    try {
      action();
    } catch (...) {
      failure = std::current_exception();
    }
    return !failure;
  }

  void take_header(std::string_view line) {
    if (is_header(line, "retry-after:")) wait_seconds = number_after(":", line);
    if (is_header(line, "ratelimit:")) wait_seconds = number_after("t=", line);  // "api";r=0;t=55
    if (!is_header(line, "link:")) return;
    const size_t relation = line.find(R"(rel="next")");
    const size_t close = line.rfind('>', relation);
    const size_t open = line.rfind('<', close);
    if (relation == std::string_view::npos || close == std::string_view::npos || open >= close) return;
    response.next_page = line.substr(open + 1, close - open - 1);
  }

  void take_body(std::string_view bytes) {
    curl_easy_getinfo(handle, CURLINFO_RESPONSE_CODE, &response.status);
    if (!response.ok()) return;
    request.on_bytes((response.status == 206 ? request.first.value_or(0) : 0) + received, bytes);
    received += bytes.size();
  }

  template <void (Transfer::*Take)(std::string_view)>
  static size_t on_data(const char* data, size_t /*one*/, size_t size, void* context) {
    auto& self = *static_cast<Transfer*>(context);
    return self.guarded([&] { (self.*Take)({data, size}); }) ? size : 0;
  }

  static int on_tick(void* context, curl_off_t /*down_total*/, curl_off_t /*down*/, curl_off_t /*up_total*/,
                     curl_off_t /*up*/) {
    auto& self = *static_cast<Transfer*>(context);
    const auto check = [&] {
      if (self.cancelled && self.cancelled()) throw Cancelled();
    };
    return self.guarded(check) ? 0 : 1;
  }

  void run(std::string_view url) {
    curl_easy_setopt(handle, CURLOPT_HEADERFUNCTION, &on_data<&Transfer::take_header>);
    curl_easy_setopt(handle, CURLOPT_WRITEFUNCTION, &on_data<&Transfer::take_body>);
    curl_easy_setopt(handle, CURLOPT_XFERINFOFUNCTION, &on_tick);
    for (const CURLoption option : {CURLOPT_HEADERDATA, CURLOPT_WRITEDATA, CURLOPT_XFERINFODATA}) {
      curl_easy_setopt(handle, option, this);
    }
    curl_easy_setopt(handle, CURLOPT_NOPROGRESS, 0L);
    const CURLcode code = curl_easy_perform(handle);
    curl_easy_setopt(handle, CURLOPT_NOPROGRESS, 1L);
    if (failure) std::rethrow_exception(failure);
    if (code == CURLE_PEER_FAILED_VERIFICATION || code == CURLE_SSL_CACERT_BADFILE) {
      fail("cannot verify the certificate of {}: set CURL_CA_BUNDLE to a file of the authorities you trust",
           origin(url));
    }
    if (code != CURLE_OK)
      throw NetworkError(fmt::format("no answer from {}: {}", origin(url), curl_easy_strerror(code)));
    curl_easy_getinfo(handle, CURLINFO_RESPONSE_CODE, &response.status);
    if (response.status == 429) {
      throw NetworkError(
          fmt::format("{} limits the rate of requests (HTTP 429); set HF_TOKEN, or try again later", origin(url)), true,
          wait_seconds);
    }
    if (response.status == 408 || response.status >= 500) {
      throw NetworkError(fmt::format("{} answered with HTTP {}; try again later", origin(url), response.status), true,
                         wait_seconds);
    }
  }
};

}  // namespace

HttpClient::HttpClient(const Environment& environment, std::function<bool()> cancelled)
    : environment_(environment), cancelled_(std::move(cancelled)) {}

void HttpClient::prepare(const std::string& url, const Request& request) {
  const bool allowed =
      url.starts_with("https://") || (url.starts_with("http://") && !environment_.endpoint.starts_with("https"));
  require(allowed, "the hub pointed to an address that is not HTTPS");
  if (!handle_) handle_.reset(curl_easy_init(), curl_easy_cleanup);
  CURL* handle = handle_.get();
  require(handle != nullptr, "libcurl could not start");

  curl_easy_reset(handle);
  curl_easy_setopt(handle, CURLOPT_URL, url.c_str());
  curl_easy_setopt(handle, CURLOPT_USERAGENT, "sluice");
  curl_easy_setopt(handle, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(handle, CURLOPT_BUFFERSIZE, kBufferBytes);
  curl_easy_setopt(handle, CURLOPT_TIMEOUT, request.limit_seconds);
  curl_easy_setopt(handle, CURLOPT_CONNECTTIMEOUT, environment_.stall_seconds);
  curl_easy_setopt(handle, CURLOPT_LOW_SPEED_TIME, environment_.stall_seconds);
  curl_easy_setopt(handle, CURLOPT_LOW_SPEED_LIMIT, 1L);
  if (request.first) {
    const std::string range = fmt::format("{}-{}", *request.first, request.last ? std::to_string(*request.last) : "");
    curl_easy_setopt(handle, CURLOPT_RANGE, range.c_str());
  }
  if (!environment_.ca_file.empty()) curl_easy_setopt(handle, CURLOPT_CAINFO, environment_.ca_file.c_str());
  if (!environment_.ca_folder.empty()) curl_easy_setopt(handle, CURLOPT_CAPATH, environment_.ca_folder.c_str());
  if (sends_token(url)) {
    curl_slist* headers = curl_slist_append(nullptr, ("Authorization: Bearer " + environment_.token).c_str());
    headers_ = std::shared_ptr<curl_slist>(headers, curl_slist_free_all);
    curl_easy_setopt(handle, CURLOPT_HTTPHEADER, headers);
  }
}

bool HttpClient::sends_token(std::string_view url) const {
  return !environment_.token.empty() && !token_refused_ && origin(url) == origin(environment_.endpoint);
}

Response HttpClient::get(const Request& request) {
  Response response = follow(request);
  if (response.status == 401 && sends_token(request.url)) {
    token_refused_ = true;
    response = follow(request);
    if (response.ok()) log::warn("the hub does not accept your token, which may have expired; going on without it");
  }
  response.token_refused = token_refused_;
  return response;
}

Response HttpClient::follow(const Request& request) {
  std::string url = request.url;
  for (int redirects = 0; redirects <= kMaxRedirects; ++redirects) {
    prepare(url, request);
    Transfer transfer{handle_.get(), request, cancelled_};
    transfer.run(url);
    const char* target = nullptr;
    curl_easy_getinfo(handle_.get(), CURLINFO_REDIRECT_URL, &target);
    if (target == nullptr) return transfer.response;
    url = target;
  }
  fail("{} redirected more than {} times", origin(request.url), kMaxRedirects);
}

std::string escape_path(std::string_view path) {
  std::string escaped;
  for (const char c : path) {
    const auto byte = static_cast<unsigned char>(c);
    const bool plain =
        (byte < 0x80 && std::isalnum(byte) != 0) || std::string_view("/-._~").find(c) != std::string_view::npos;
    escaped += plain ? std::string(1, c) : fmt::format("%{:02X}", byte);
  }
  return escaped;
}

std::string unescape_path(const std::string& path) {
  int size = 0;
  const std::unique_ptr<char, void (*)(void*)> text(curl_easy_unescape(nullptr, path.c_str(), 0, &size), curl_free);
  return text ? std::string(text.get(), size) : path;
}

}  // namespace sluice::hub
