#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "server/http.h"

namespace sluice::server {

// Who may use the server. In the last two lists, "*" allows all.
struct Access {
  std::vector<std::string> keys;     // none: no key is asked for
  std::vector<std::string> hosts;    // names in Host, besides this machine's own, when bound to loopback
  std::vector<std::string> origins;  // web pages, besides the server's own

  // A page can point its own name at 127.0.0.1, and is then of the same origin. Only Host gives that away.
  void check_host(const Exchange& exchange) const;
  // A page can send a POST without asking first, so another origin is refused, not just kept from the answer.
  void check_origin(Exchange& exchange) const;
  // Returns the key that was sent, or nothing if none is asked for.
  std::string_view check_key(Exchange& exchange) const;
};

}  // namespace sluice::server
