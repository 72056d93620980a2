#include "server/api_error.h"

#include <algorithm>
#include <utility>

#include "engine/request.h"
#include "server/json.h"
#include "setup/embedder.h"

namespace sluice::server {
namespace {

// A message may quote the request, which may be megabytes long.
constexpr size_t kMaxMessage = 1024;

// Agents match these sentences to know that they must compact their history.
ApiError too_long(const PromptTooLong& error, Dialect dialect) {
  if (dialect == Dialect::Anthropic) {
    return {400, fmt::format("prompt is too long: {} tokens > {} maximum", error.prompt_tokens,
                             std::min<int64_t>(error.context_tokens, error.prompt_tokens - 1))};
  }
  ApiError refusal(
      400,
      fmt::format("This model's maximum context length is {} tokens. However, your messages resulted in {} tokens, "
                  "and the reply needs room too. Shorten them, or start the server with a larger -c.",
                  error.context_tokens, error.prompt_tokens),
      "context_length_exceeded");
  refusal.counts = {{"n_prompt_tokens", error.prompt_tokens}, {"n_ctx", error.context_tokens}};
  return refusal;
}

const char* type_of(int status, Dialect dialect) {
  const bool anthropic = dialect == Dialect::Anthropic;
  switch (status) {
    case 401: return "authentication_error";
    case 403: return "permission_error";
    case 404: return "not_found_error";
    case 413: return anthropic ? "request_too_large" : "invalid_request_error";
    case 429: return "rate_limit_error";
    case 500: return anthropic ? "api_error" : "server_error";
    case 503: return anthropic ? "overloaded_error" : "unavailable_error";
    default: return "invalid_request_error";
  }
}

Json unless_empty(const std::string& text) { return text.empty() ? Json() : Json(text); }

}  // namespace

ApiError::ApiError(int status, std::string message, std::string code, std::string parameter)
    : Error(message.erase(std::min(message.size(), kMaxMessage))),
      status(status),
      code(std::move(code)),
      parameter(std::move(parameter)) {}

ApiError ApiError::from(const std::exception& error, Dialect dialect) {
  if (const auto* known = dynamic_cast<const ApiError*>(&error)) return *known;
  if (const auto* prompt = dynamic_cast<const PromptTooLong*>(&error)) return too_long(*prompt, dialect);
  if (dynamic_cast<const TextTooLong*>(&error) != nullptr) return {400, error.what(), "context_length_exceeded"};
  if (dynamic_cast<const EmbeddingFailed*>(&error) != nullptr) return {500, error.what()};
  if (dynamic_cast<const QueueFull*>(&error) != nullptr) return {429, error.what(), "rate_limit_exceeded"};
  if (dynamic_cast<const Unavailable*>(&error) != nullptr) return {503, error.what()};
  return {dynamic_cast<const Error*>(&error) != nullptr ? 400 : 500, error.what()};
}

Json ApiError::body(Dialect dialect) const {
  Json error = Json{{"type", type_of(status, dialect)}, {"message", what() + remark}};
  if (dialect == Dialect::Anthropic) {
    if (!code.empty()) error["details"] = Json{{"error_code", code}};
    return {{"type", "error"}, {"error", error}};
  }
  error["param"] = unless_empty(parameter);
  error["code"] = unless_empty(code);
  for (const auto& [name, count] : counts) error[name] = count;
  return {{"error", error}};
}

}  // namespace sluice::server
