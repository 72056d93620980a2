// The real server and engine over a back end that says what it is told to, as slowly as it is told to.
// Usage: scripted_server MODEL [NAME=VALUE]... [TOKEN]...   Without tokens it babbles.
// SIGUSR1 ends all of its delays, so a test can ask for long ones and need not race against them.

#include <atomic>
#include <csignal>
#include <map>
#include <string>
#include <thread>
#include <vector>

#include "engine/model.h"
#include "scripted/scripted_backend.h"
#include "server/server.h"
#include "text/chat/codec.h"

namespace {

using std::chrono::microseconds;
using std::chrono::milliseconds;

std::atomic<bool> hurried = false;

void delay(microseconds time) {
  const auto end = std::chrono::steady_clock::now() + time;
  while (!hurried && std::chrono::steady_clock::now() < end) std::this_thread::sleep_for(microseconds(200));
}

}  // namespace

int main(int argc, char** argv) {
  using namespace sluice;

  std::signal(SIGUSR1, [](int) { hurried = true; });
  std::map<std::string, int> settings{{"port", 0},     {"context", 8192}, {"parallel", 4}, {"chunk", 256},
                                      {"queue", 256},  {"ping_ms", 5000}, {"load_ms", 0},  {"prompt_us", 0},
                                      {"token_us", 0}, {"fail_at", -1}};
  std::vector<Token> reply;
  for (const std::string& word : std::vector<std::string>(argv + 2, argv + argc)) {
    if (const size_t equals = word.find('='); equals != std::string::npos) {
      settings.at(word.substr(0, equals)) = std::stoi(word.substr(equals + 1));
    } else {
      reply.push_back(std::stoi(word));
    }
  }

  const auto script = [inner = reply.empty() ? scripted::babble() : scripted::say(reply),
                       fail_at = settings["fail_at"]](const scripted::Past& past, std::span<float> logits) {
    require(past.generated != fail_at, "the device is lost");
    inner(past, logits);
  };
  const auto take_time = [prompt = settings["prompt_us"], token = settings["token_us"]](Role role) {
    delay(microseconds(role == Role::Prompt ? prompt : token));
  };

  server::Server server({.port = settings["port"]});
  delay(milliseconds(settings["load_ms"]));
  const Model model(
      {.path = argv[1],
       .sizing = {.context = settings["context"], .parallel = settings["parallel"], .prompt_rows = settings["chunk"]},
       .engine = {.max_queue = settings["queue"]}},
      std::make_unique<scripted::ScriptedBackend>(script, scripted::Options{.on_collect = take_time}));
  const ChatCodec codec(model.tokenizer(), find_chat_templates(model.checkpoint()));
  server::Sleeper engine(model);
  server.run(
      {model, codec, engine, "scripted", [&] { return model.new_request(); }, milliseconds(settings["ping_ms"])});
}
