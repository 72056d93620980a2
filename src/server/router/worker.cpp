#include "server/router/worker.h"

#include <array>

#include "base/error.h"

namespace sluice::server {

Worker::Worker(const std::vector<std::string>& words, ChannelPair control, ChannelPair connections)
    : control_(std::move(control.first)),
      connections_(std::move(connections.first)),
      child_(words, std::array<const os::ProcessChannel*, 2>{&control.second, &connections.second}) {}

Worker::Worker(const std::vector<std::string>& words, std::function<void()> on_exit)
    : Worker(words, os::ProcessChannel::make_pair(), os::ProcessChannel::make_pair()) {
  std::promise<int> ended;
  exit_status_ = ended.get_future();
  watcher_ = std::jthread([this, ended = std::move(ended), on_exit = std::move(on_exit)]() mutable {
    ended.set_value(child_.wait());
    on_exit();
  });
}

Worker::~Worker() { child_.kill(); }

nlohmann::json Worker::ask(const nlohmann::json& question) {
  const bool sent = control_.send(question.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace));
  const std::optional<std::string> text = sent ? control_.receive(abandoned_) : std::nullopt;
  if (!text) {
    stop(std::chrono::seconds(1));
    fail("its process ended with status {}", exit_status_.get());
  }
  auto answer = nlohmann::json::parse(*text);
  if (answer.contains("error")) fail("{}", answer["error"].get<std::string>());
  return answer;
}

void Worker::stop(std::chrono::seconds patience) {
  child_.terminate();
  if (exit_status_.wait_for(patience) != std::future_status::ready) child_.kill();
  exit_status_.wait();
}

std::optional<int> Worker::exit_status() const {
  if (exit_status_.wait_for(std::chrono::seconds(0)) != std::future_status::ready) return std::nullopt;
  return exit_status_.get();
}

}  // namespace sluice::server
