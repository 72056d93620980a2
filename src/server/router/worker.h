#pragma once

// Each loaded model has a process of its own, so that its crash, or its device's failure, leaves the others running.
// The router asks, and the worker answers, in JSON. Any answer may be {"error": MESSAGE}, after which the worker ends.
//
//   Asked                 Answered
//   A WorkOrder           A Footprint, once it has read the headers and planned its memory
//   "load"                The model as /v1/models has it, once it serves
//   "sleep" or "wake"     null, once it has

#include <chrono>
#include <cstdint>
#include <functional>
#include <future>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "base/os/child.h"

#include "setup/option_table.h"

namespace sluice {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(KeyValue, key, value, section)

namespace server {

constexpr int kControlChannel = 0;
constexpr int kConnectionChannel = 1;

struct WorkOrder {
  std::string path;        // unless the settings name a model
  bool is_cached = false;  // by the hub, under the worker's name
  std::vector<KeyValue> settings;
  std::map<std::string, int64_t> taken;  // by the other models, on each device
  std::string auto_device;               // what --device auto has meant so far, lest a full card send it to the CPU
  bool leaves_room = false;              // for other models
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(WorkOrder, path, is_cached, settings, taken, auto_device, leaves_room)

struct Footprint {
  std::string device;
  bool is_auto_device = false;
  int64_t bytes = 0;
  int64_t capacity = 0;     // that all models together can have there
  bool fits = false;        // beside the others; if it never could, the answer is an error
  bool is_cramped = false;  // it would run better with more room
  int idle_seconds = -1;    // after which it is to sleep
};
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Footprint, device, is_auto_device, bytes, capacity, fits, is_cramped, idle_seconds)

// The router's end.
class Worker {
 public:
  // `on_exit` is called on a thread of the worker's own.
  Worker(const std::vector<std::string>& words, std::function<void()> on_exit);
  // Kills it, if it still runs.
  ~Worker();

  // Fails with the worker's error, or with how it ended. For one thread at a time.
  nlohmann::json ask(const nlohmann::json& question);
  std::optional<os::Socket> connect(const os::Flag& closing) const { return connections_.connect(closing); }

  // Lets it finish its writes, and waits for its end.
  void stop(std::chrono::seconds patience);
  // Makes `ask` fail, for now and for good.
  void abandon() const { abandoned_.raise(); }
  std::optional<int> exit_status() const;

 private:
  using ChannelPair = std::pair<os::ProcessChannel, os::ProcessChannel>;
  Worker(const std::vector<std::string>& words, ChannelPair control, ChannelPair connections);

  const os::ProcessChannel control_;
  const os::ProcessChannel connections_;
  const os::Flag abandoned_;
  const os::Child child_;
  std::shared_future<int> exit_status_;
  std::jthread watcher_;
};

}  // namespace server
}  // namespace sluice
