// The routes that tell of the model and its tokenizer.

#include "server/model_routes.h"

#include <string>
#include <unordered_map>

#include "base/utf8.h"
#include "engine/model.h"
#include "server/json.h"
#include "server/routes.h"
#include "server/sampling_fields.h"
#include "text/chat/codec.h"

namespace sluice::server {
namespace {

Json piece_json(Token token, std::string_view bytes) {
  if (valid_utf8_prefix(bytes) == bytes.size()) return {{"id", token}, {"piece", bytes}};
  return {{"id", token}, {"piece", array_of(bytes, [](unsigned char byte) { return int{byte}; })}};
}

// The answer can be thirty times as large as the text, so a long one is sent as it is written.
void respond_with_tokens(Exchange& exchange, const std::vector<Token>& tokens, const Tokenizer* for_pieces) {
  constexpr size_t kChunkBytes = 1 << 20;
  constexpr std::string_view kType = "application/json";
  std::unordered_map<Token, std::string> spelled;
  std::string text = R"({"tokens":[)";
  for (const Token& token : tokens) {
    std::string& item = spelled[token];
    if (item.empty()) item = to_text(for_pieces != nullptr ? piece_json(token, for_pieces->bytes(token)) : Json(token));
    text.append(&token == tokens.data() ? "" : ",").append(item);
    if (text.size() < kChunkBytes) continue;
    exchange.stream(text, false, kType);
    text.clear();
  }
  text += "]}";
  if (exchange.status() != 0) return exchange.stream(text, true);
  exchange.respond(200, kType, text);
}

}  // namespace

Json unloaded_model_json(const std::string& name) {
  return {{"id", name},
          {"object", "model"},
          {"created", 0},
          {"owned_by", "sluice"},
          {"type", "model"},
          {"display_name", name},
          {"created_at", "1970-01-01T00:00:00Z"},
          {"lifecycle", "active"}};
}

Json model_json(const Service& service) {
  const ModelInfo& info = service.model.info();
  const int context = service.engine.limits().positions;
  const Json meta{{"n_vocab", service.engine.vocabulary()},
                  {"n_ctx", context},
                  {"n_ctx_train", info.trained_context},
                  {"n_embd", info.width},
                  {"n_params", info.parameters}};
  Json inputs = Json::array({"text"});
  if (service.images.can_see()) inputs.push_back("image");
  const char* output = !info.embedding ? "text" : info.embedding->reranks() ? "rerank" : "embeddings";
  return merged(unloaded_model_json(service.name),
                {{"aliases", service.aliases},
                 {"status", {{"value", service.engine.is_asleep() ? "sleeping" : "loaded"}}},
                 {"max_input_tokens", context},
                 {"max_model_len", context},
                 {"architecture", {{"input_modalities", inputs}, {"output_modalities", Json::array({output})}}},
                 {"meta", meta}});
}

Json model_list(Json models) {
  const Json first = models.empty() ? Json() : models.front()["id"];
  const Json last = models.empty() ? Json() : models.back()["id"];
  return {{"object", "list"}, {"data", std::move(models)}, {"has_more", false}, {"first_id", first}, {"last_id", last}};
}

std::string build_info() { return "sluice " SLUICE_VERSION; }

void tokenize(const Call& call) {
  const Field& body = call.body;
  const Tokenizer& tokenizer = call.service.model.tokenizer();
  if (body["messages"]) body["messages"].refuse("is not supported: tokenize what /apply-template gives");
  const std::vector<Token> tokens = tokenizer.encode(
      body["content"].otherwise(body["prompt"]).string_or(""),
      {.add_special = body["add_special"].otherwise(body["add_special_tokens"]).boolean().value_or(false),
       .parse_special = body["parse_special"].boolean().value_or(true)});
  respond_with_tokens(call.exchange, tokens, body["with_pieces"].boolean() == true ? &tokenizer : nullptr);
}

void detokenize(const Call& call) {
  std::vector<Token> tokens;
  const int last = call.service.engine.vocabulary() - 1;
  for (const Field& token : call.body["tokens"].items()) tokens.push_back(token.integer_in(0, last));
  call.exchange.respond(Json{{"content", call.service.model.tokenizer().decode(tokens)}});
}

void list_models(const Call& call) { call.exchange.respond(model_list(Json::array({model_json(call.service)}))); }

void refuse_model_change(const Call& /*call*/) {
  fail("this server has one model; start it without -m or -hf for several");
}

void show_model(const Call& call) { call.exchange.respond(model_json(call.service)); }

void props(const Call& call) {
  const Service& service = call.service;
  const Model& model = service.model;
  const Json parameters = sampling_json(service.new_request());
  call.exchange.respond(
      Json{{"default_generation_settings", Json{{"n_ctx", service.engine.limits().positions}, {"params", parameters}}},
           {"total_slots", service.engine.limits().sequences},
           {"model_alias", service.name},
           {"model_path", model.options().path.string()},
           {"device", model.backend().device().name},
           {"device_description", model.backend().device().description},
           {"modalities", Json{{"vision", service.images.can_see()}, {"audio", false}}},
           {"chat_template", service.codec.template_source()},
           {"bos_token", model.tokenizer().bos_text()},
           {"eos_token", model.tokenizer().eos_text()},
           {"is_sleeping", service.engine.is_asleep()},
           {"build_info", build_info()}});
}

void health(const Call& call) {
  if (const auto failure = call.service.engine.failure()) throw Unavailable("the engine has stopped: " + *failure);
  call.exchange.respond(Json{{"status", "ok"}});
}

}  // namespace sluice::server
