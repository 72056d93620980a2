// OpenAI's POST /v1/embeddings, and Jina's POST /v1/rerank.

#include <algorithm>
#include <array>
#include <climits>
#include <numeric>

#include "base/base64.h"
#include "base/log.h"
#include "server/foreign_fields.h"
#include "server/json.h"
#include "server/prompt_size.h"
#include "server/routes.h"
#include "setup/embedder.h"

namespace sluice::server {
namespace {

constexpr size_t kMaxTexts = 2048;  // OpenAI's limit

std::vector<Field> list_texts(const Field& list) {
  std::vector<Field> items = list.items();
  if (items.empty() || items.size() > kMaxTexts) list.refuse(fmt::format("must have from 1 to {} items", kMaxTexts));
  return items;
}

std::string read_text(const Field& field, std::string_view name, const Embedder& embedder, const Service& service) {
  std::string text = field.string();
  try {
    refuse_if_far_too_long(std::array{std::string_view(text)}, service);
  } catch (const PromptTooLong& error) {
    embedder.refuse_length(name, error.prompt_tokens);
  }
  return text;
}

void add_input(const Field& input, std::string_view name, Embedder& embedder, const Service& service) {
  if (!input.is_array()) return embedder.add_text(name, read_text(input, name, embedder, service));
  std::vector<Token> tokens;
  for (const Field& token : input.items()) tokens.push_back(token.integer_in(0, INT_MAX));
  embedder.add_tokens(name, std::move(tokens));
}

// A text or a list of ids, or a list of either.
void add_inputs(const Field& input, Embedder& embedder, const Service& service) {
  const auto is_list_of_ids = [&] {
    const std::vector<Field> items = input.items();
    return !items.empty() && items.front().is_number();
  };
  if (!input.is_array() || is_list_of_ids()) return add_input(input, "input", embedder, service);
  int index = 0;
  for (const Field& item : list_texts(input)) add_input(item, fmt::format("input[{}]", index++), embedder, service);
}

Embedder::Options read_options(const Field& body) {
  Embedder::Options options{.dimensions = body["dimensions"].otherwise(body["output_dimension"]).integer()};
  options.normalize = body["use_activation"].otherwise(body["normalize"]).boolean();
  const Field norm = body["embd_normalize"];
  if (const std::optional<int> kind = norm.integer()) {
    if (*kind != -1 && *kind != 2) norm.refuse("must be -1 (none) or 2 (Euclidean)");
    options.normalize = kind == 2;
  }
  return options;
}

Waiter waiter_for(Exchange& exchange) {
  return {exchange.waker(), [&exchange](Clock::duration patience) { exchange.wait(after(patience)); }};
}

void respond(const Call& call, const Embedder& embedder, const char* key, Json items) {
  const int64_t tokens = embedder.token_count();
  log::info("{} 200: read {} tokens", call.exchange.path(), tokens);
  Json reply{{"object", "list"},
             {"model", call.service.name},
             {"usage", Json{{"prompt_tokens", tokens}, {"total_tokens", tokens}}}};
  reply[key] = std::move(items);
  call.exchange.respond(reply);
}

}  // namespace

void embeddings(const Call& call) {
  const Field& body = call.body;
  const auto engine = call.service.engine.wake();
  Embedder embedder(call.service.model, *engine, Embedder::Task::Embed);
  check_foreign_pooling_fields(body);
  const std::string format = body["encoding_format"].string_or("float");
  if (format != "float" && format != "base64") body["encoding_format"].refuse("must be float or base64");
  const Embedder::Options options = read_options(body);
  add_inputs(body["input"], embedder, call.service);

  Json data = Json::array();
  for (const std::vector<float>& vector : embedder.embed(options, waiter_for(call.exchange))) {
    Json item{{"object", "embedding"}, {"index", data.size()}};
    item["embedding"] =
        format == "float" ? array_of(vector, number) : Json(encode_base64(std::as_bytes(std::span(vector))));
    data.push_back(std::move(item));
  }
  respond(call, embedder, "data", std::move(data));
}

void rerank(const Call& call) {
  const Field& body = call.body;
  const auto engine = call.service.engine.wake();
  Embedder embedder(call.service.model, *engine, Embedder::Task::Rerank);
  check_foreign_pooling_fields(body);
  refuse_unless_neutral(body["use_activation"], "null", "a score is as the model's kind has it");
  const Field top = body["top_n"].otherwise(body["top_k"]);
  const size_t wanted = top ? top.integer_in(0, INT_MAX) : kMaxTexts;
  const bool returns_documents = body["return_documents"].boolean().value_or(false);
  embedder.set_query(read_text(body["query"], "the query", embedder, call.service));
  std::vector<std::string> documents;
  const bool is_tei = body["texts"] && !body["documents"];  // Hugging Face's Text Embeddings Inference
  for (const Field& item : list_texts(body[is_tei ? "texts" : "documents"])) {
    const std::string& name = item.path();
    documents.push_back(read_text(item.is_object() ? item["text"] : item, name, embedder, call.service));
    embedder.add_document(name, documents.back());
  }

  const std::vector<float> scores = embedder.scores(waiter_for(call.exchange));
  std::vector<size_t> order(scores.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](size_t a, size_t b) { return scores[a] > scores[b]; });
  order.resize(std::min(order.size(), wanted));
  if (is_tei) {
    const bool returns_text = body["return_text"].boolean().value_or(false);
    return call.exchange.respond(array_of(order, [&](size_t index) {
      Json result{{"index", index}, {"score", number(scores[index])}};
      if (returns_text) result["text"] = documents[index];
      return result;
    }));
  }
  respond(call, embedder, "results", array_of(order, [&](size_t index) {
            Json result{{"index", index}, {"relevance_score", number(scores[index])}};
            if (returns_documents) result["document"] = Json{{"text", documents[index]}};
            return result;
          }));
}

}  // namespace sluice::server
