#include "server/access.h"

#include <algorithm>

#include "base/strings.h"
#include "server/api_error.h"

namespace sluice::server {
namespace {

// Without the port, or an IPv6 address's brackets.
std::string host_name(std::string_view host) {
  if (host.starts_with('[')) return to_lower_ascii(host.substr(1, host.find(']') - 1));
  return to_lower_ascii(host.substr(0, host.find(':')));
}

// The time depends on the length of what was offered, and on nothing else.
bool is_key(std::string_view offered, const std::string& key) {
  volatile size_t difference = offered.size() ^ key.size();
  for (size_t index = 0; index < offered.size(); ++index) {
    difference = difference | static_cast<unsigned char>(offered[index] ^ key[index % key.size()]);
  }
  return difference == 0;
}

}  // namespace

void Access::check_host(const Exchange& exchange) const {
  const std::string name = host_name(exchange.header("Host"));
  if (name.empty() || name == "localhost" || os::is_loopback_address(name)) return;  // every browser sends a name
  if (std::ranges::any_of(hosts, [&](const std::string& each) { return each == "*" || host_name(each) == name; }))
    return;
  throw ApiError(403, fmt::format("the host name '{0}' is not allowed; start the server with --allow-host {0}", name));
}

void Access::check_origin(Exchange& exchange) const {
  const std::string origin = to_lower_ascii(exchange.header("Origin"));
  const std::string host = to_lower_ascii(exchange.header("Host"));
  // A browser names no origin when a page embeds an address, and even that could make a router load a model.
  const bool is_embedded =
      exchange.header("Sec-Fetch-Site") == "cross-site" && exchange.header("Sec-Fetch-Mode") == "no-cors";
  if (origin.empty() && is_embedded)
    throw ApiError(403, "pages from other sites may not embed this server's addresses");
  if (origin.empty() || origin == "http://" + host || origin == "https://" + host) return;
  const auto allows = [&](const std::string& each) {
    return each == "*" || to_lower_ascii(each) == origin || to_lower_ascii(each) == origin + '/';
  };
  if (std::ranges::none_of(origins, allows)) {
    throw ApiError(403,
                   fmt::format("pages from {0} are not allowed; start the server with --allow-origin {0}", origin));
  }
  exchange.add_header("Access-Control-Allow-Origin", exchange.header("Origin"));
  exchange.add_header("Vary", "Origin");
}

std::string_view Access::check_key(Exchange& exchange) const {
  if (keys.empty()) return {};
  constexpr std::string_view kScheme = "bearer ";
  const std::string_view authorization = exchange.header("Authorization");
  const bool has_bearer = to_lower_ascii(authorization.substr(0, kScheme.size())) == kScheme;
  for (const std::string_view offered :
       {has_bearer ? authorization.substr(kScheme.size()) : "", exchange.header("X-Api-Key")}) {
    bool known = false;
    for (const std::string& key : keys) known |= is_key(offered, key);
    if (known) return offered;
  }
  exchange.add_header("WWW-Authenticate", "Bearer");
  throw ApiError(401, "the API key is missing or wrong; send it as `Authorization: Bearer KEY` or `x-api-key: KEY`",
                 "invalid_api_key");
}

}  // namespace sluice::server
