// A request's whole way: HTTP over a pair of sockets, its route, the engine on a scripted back end, and the reply.

#include <sys/socket.h>

#include <array>

#include "engine/model.h"
#include "fuzz/targets.h"
#include "scripted/scripted_backend.h"
#include "server/api_error.h"
#include "server/json.h"
#include "server/router/catalog.h"
#include "server/routes.h"
#include "text/chat/codec.h"
#include "text/jinja/json.h"

namespace sluice::fuzz {
namespace {

using namespace server;

constexpr std::string_view kReply =
    R"(<think>a</think>é<tool_call>{"name":"f","arguments":{"s":"1"}}</tool_call><|im_end|>)";

struct Speaker {
  static std::unique_ptr<Backend> backend() {
    const Tokenizer tokenizer(Checkpoint::open("speaker.gguf"));
    return std::make_unique<scripted::ScriptedBackend>(scripted::say(tokenizer.encode(kReply)));
  }

  Request new_request() const {
    Request request = model.new_request();
    request.sampler = {.temperature = 0};
    request.max_tokens = 48;
    return request;
  }

  const Model model{{.path = "speaker.gguf", .sizing = {.context = 768, .parallel = 2, .prompt_rows = 256}}, backend()};
  const ChatCodec codec{model.tokenizer(), find_chat_templates(model.checkpoint())};
  Sleeper engine{model};
  const Service service{model, codec, engine, "speaker", [this] { return new_request(); }};
};

// "PATH\nBODY" is short for a POST. HTTP/1.0 keeps chunks out of its answer.
std::string as_http(std::string_view input) {
  if (!input.starts_with('/')) return std::string(input);
  const size_t line = input.find('\n');
  const std::string_view body = input.substr(line + 1);
  return fmt::format("POST {} HTTP/1.0\r\nContent-Length: {}\r\n\r\n{}", input.substr(0, line), body.size(), body);
}

void answer(Exchange& exchange) {
  static Speaker speaker;
  static const HttpCounts counts;
  try {
    exchange.read_head();
    answer_with(speaker.service, {exchange, find_route(exchange), "", counts});
  } catch (const Error& thrown) {
    promise(exchange.status() == 0, "no refusal follows the start of an answer");
    const ApiError error = ApiError::from(thrown, dialect_of(exchange));
    promise(error.status < 500, error.what());
    exchange.respond(error.body(dialect_of(exchange)), error.status);
  }
}

void check_answer(std::string_view answer) {
  for (size_t end = 0; !answer.empty(); answer.remove_prefix(std::min(end + 1, answer.size()))) {
    std::string_view line = answer.substr(0, end = std::min(answer.find('\n'), answer.size()));
    if (line.starts_with("data: ")) line.remove_prefix(6);
    if (line.starts_with('{')) promise(jinja::parse_json(line, {}).has_value(), fmt::format("this is JSON: {}", line));
  }
}

}  // namespace

void read_presets(std::string_view input) {
  const std::array files{ModelFile{"a", "a.gguf"}};
  for (const CatalogEntry& entry : make_catalog(files, parse_presets(input, "the presets"))) {
    promise(!entry.name.empty() && entry.name != "*", "a model has a name");
    for (const KeyValue& setting : entry.settings) promise(!setting.key.empty(), "a setting has a key");
  }
}

void answer_request(std::string_view input) {
  static const Flag never;
  std::array<int, 2> ends{};
  promise(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends.data()) == 0, "there are sockets");
  const os::Descriptor client(ends[0]);
  // The client reads only at the end, so an answer that overfills the socket ends in this timeout.
  Exchange exchange(Socket(os::Descriptor(ends[1]), never), std::chrono::milliseconds(100));
  const std::string request = as_http(input);
  send(client.number(), request.data(), request.size(), 0);
  if (!input.starts_with('/')) shutdown(client.number(), SHUT_WR);  // it may be incomplete
  try {
    if (exchange.next()) answer(exchange);
  } catch (const Disconnected&) {
    return;
  }
  static std::array<char, 1 << 20> answered;
  const ssize_t size = recv(client.number(), answered.data(), answered.size(), 0);
  if (size > 0) check_answer({answered.data(), static_cast<size_t>(size)});
}

}  // namespace sluice::fuzz
