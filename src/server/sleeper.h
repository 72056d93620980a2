#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>

#include "engine/engine.h"

namespace sluice {

class Model;

namespace server {

// A model's engine, which gives the device's memory back while nobody needs it. Any thread may call any method.
class Sleeper {
 public:
  // Loads the weights. With `idle`, it falls asleep that long after its last use.
  explicit Sleeper(const Model& model, std::optional<Clock::duration> idle = {});
  ~Sleeper();

  // Loads the weights again if need be, or throws Unavailable. It stays awake while the result is held.
  std::shared_ptr<Engine> wake();
  // Unless it is in use, or has failed.
  void sleep() { sleep_if_unused_since(Clock::time_point::max()); }

  // These neither wake it nor wait for it.
  bool is_asleep() const;
  std::optional<std::string> failure() const;
  EngineMetrics metrics() const;
  const Limits& limits() const { return limits_; }
  int vocabulary() const { return vocabulary_; }

 private:
  void sleep_if_unused_since(Clock::time_point time);
  void watch(Clock::duration idle);

  const Model& model_;
  std::mutex changing_;     // held while the engine starts or stops
  KeptConversations kept_;  // while it is asleep; under `changing_`

  mutable std::mutex mutex_;  // guards the six below
  std::condition_variable changed_;
  std::unique_ptr<Engine> engine_;
  EngineMetrics metrics_asleep_;
  int users_ = 0;
  Clock::time_point last_use_ = Clock::now();
  bool closing_ = false;

  const Limits limits_;
  const int vocabulary_;
  std::jthread watcher_;
};

}  // namespace server
}  // namespace sluice
