#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <string>
#include <string_view>

#include "server/api_error.h"
#include "server/field.h"
#include "server/http.h"
#include "server/service.h"

namespace sluice::server {

struct HttpCounts {
  std::array<std::atomic<int64_t>, 6> responses{};  // by the first digit of the status
  std::atomic<int64_t> disconnects = 0;             // in the middle of a request
};

// What a route is given. It answers through the exchange, or throws.
struct Call {
  Exchange& exchange;
  const Service& service;
  const Field& body;  // empty for a GET
  const HttpCounts& counts;
  int connections = 0;
  std::string_view key;  // the API key

  // Whose cache the request may use.
  std::string owner() const;
};

struct Route {
  std::string_view method;
  std::string_view path;  // a last / stands for any name
  void (*answer)(const Call&);
};

// A request that has a route and may use it. Its body is not yet read.
struct Visit {
  Exchange& exchange;
  const Route& route;
  std::string_view key;
  const HttpCounts& counts;
  int connections = 0;
};

void answer_with(const Service& service, const Visit& visit);

// Without any /v1 before it, or / after it.
std::string_view route_path(std::string_view path);
// Throws the 404 or 405.
const Route& find_route(Exchange& exchange);
void check_method(Exchange& exchange, std::string_view method);
Dialect dialect_of(const Exchange& exchange);

void chat_completions(const Call& call);
void count_chat_tokens(const Call& call);
void apply_template(const Call& call);

void completions(const Call& call);
void native_completion(const Call& call);
void infill(const Call& call);

void responses(const Call& call);
void count_response_tokens(const Call& call);

void messages(const Call& call);
void count_message_tokens(const Call& call);

void embeddings(const Call& call);
void rerank(const Call& call);

void tokenize(const Call& call);
void detokenize(const Call& call);
void list_models(const Call& call);
void show_model(const Call& call);
void refuse_model_change(const Call& call);
void props(const Call& call);
void health(const Call& call);

void metrics(const Call& call);

}  // namespace sluice::server
