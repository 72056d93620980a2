#include "server/routes.h"

#include <algorithm>

namespace sluice::server {
namespace {

constexpr auto kRoutes = std::to_array<Route>({
    {"POST", "/chat/completions", chat_completions},
    {"POST", "/chat/completions/input_tokens", count_chat_tokens},
    {"POST", "/completions", completions},
    {"POST", "/completion", native_completion},
    {"POST", "/infill", infill},
    {"POST", "/responses", responses},
    {"POST", "/responses/input_tokens", count_response_tokens},
    {"POST", "/messages", messages},
    {"POST", "/messages/count_tokens", count_message_tokens},
    {"POST", "/embeddings", embeddings},
    {"POST", "/rerank", rerank},
    {"POST", "/reranking", rerank},
    {"POST", "/tokenize", tokenize},
    {"POST", "/detokenize", detokenize},
    {"POST", "/apply-template", apply_template},
    {"GET", "/models", list_models},
    {"POST", "/models/load", refuse_model_change},
    {"POST", "/models/unload", refuse_model_change},
    {"GET", "/models/", show_model},
    {"GET", "/props", props},
    {"GET", "/health", health},
    {"GET", "/metrics", metrics},
});

}  // namespace

// No key has a line break, so no two pairs of key and salt are spelled alike.
std::string Call::owner() const {
  constexpr size_t kMaxSaltBytes = 1024;
  const std::string salt = body["cache_salt"].string_or("");
  if (salt.size() > kMaxSaltBytes) body["cache_salt"].refuse(fmt::format("may have {} bytes", kMaxSaltBytes));
  return salt.empty() ? std::string(key) : fmt::format("{}\n{}", key, salt);
}

void answer_with(const Service& service, const Visit& visit) {
  const Field body = Field::parse(visit.route.method == "POST" ? visit.exchange.read_body() : "{}");
  visit.route.answer({visit.exchange, service, body, visit.counts, visit.connections, visit.key});
}

std::string_view route_path(std::string_view path) {
  if (path.starts_with("/v1/")) path.remove_prefix(3);
  if (path.ends_with('/')) path.remove_suffix(1);
  return path;
}

Dialect dialect_of(const Exchange& exchange) {
  const bool anthropic = route_path(exchange.path()).starts_with("/messages");
  return anthropic || !exchange.header("Anthropic-Version").empty() ? Dialect::Anthropic : Dialect::OpenAi;
}

void check_method(Exchange& exchange, std::string_view method) {
  if (exchange.method() == method || (exchange.method() == "HEAD" && method == "GET")) return;
  exchange.add_header("Allow", method);
  throw ApiError(405, fmt::format("{} takes {}, not {}", exchange.path(), method, exchange.method()));
}

const Route& find_route(Exchange& exchange) {
  const std::string_view path = route_path(exchange.path());
  const auto* route = std::ranges::find_if(kRoutes, [&](const Route& each) {
    return each.path.ends_with('/') ? path.starts_with(each.path) : path == each.path;
  });
  if (route == kRoutes.end()) throw ApiError(404, fmt::format("there is no route {}", exchange.path()));
  check_method(exchange, route->method);
  return *route;
}

}  // namespace sluice::server
