#pragma once

//   Request request = model.new_request(tokens);
//   Generation generation = engine.submit(std::move(request));
//   for (Update update; !update.finish;) {
//     update = generation.take(1s);
//     for (const GeneratedToken& generated : update.tokens) show(generated.token);
//   }

#include <condition_variable>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "engine/generation.h"
#include "engine/metrics.h"
#include "engine/options.h"
#include "engine/request.h"

namespace sluice {

class Scheduler;
struct Sequence;

// Runs requests on one thread of its own, which owns the program and the cache. Any thread may call any method.
class Engine {
 public:
  // Loads the weights. The back end must outlive the engine. `draft_model` is for DraftOptions::Source::Model.
  // `kept` is taken only once the weights are loaded, so it is still the caller's if that fails.
  Engine(Backend& backend, const Workload& model, const EngineOptions& options = {}, const Workload& draft_model = {},
         KeptConversations&& kept = {});
  // Cancels what is unfinished, and finishes writing to the cache's folder.
  ~Engine();

  Generation submit(Request request);
  // All or none. Requests with the same prompt compute it once.
  std::vector<Generation> submit(std::vector<Request> requests);

  // Cancels what is unfinished, and moves what the device has cached to RAM, as far as there is room. Null if the
  // engine has failed. It refuses requests from then on, and should be destroyed before another takes these.
  KeptConversations stop();

  // Why the device or a model's file failed, if one has. Its requests have then failed, and new ones are refused.
  std::optional<std::string> failure() const;
  EngineMetrics metrics() const;

  // `positions` is the most tokens that a prompt and its reply may have together.
  const Limits& limits() const { return limits_; }
  int vocabulary() const { return vocabulary_; }

 private:
  void end_thread();
  void run();
  bool take_requests();
  void fail_all(std::string cause);
  void deliver(const std::optional<std::string>& spoilt_by = std::nullopt);

  const Limits limits_;
  const int vocabulary_;
  const bool generates_;
  const bool needs_whole_runs_;
  const ImageShape image_;
  const EngineOptions options_;
  const std::unique_ptr<Scheduler> scheduler_;

  mutable std::mutex mutex_;  // guards all below
  std::condition_variable work_arrived_;
  std::vector<std::shared_ptr<Sequence>> inbox_;
  int unfinished_ = 0;
  bool stopping_ = false;
  std::optional<std::string> failure_;
  EngineMetrics metrics_;

  std::thread thread_;
};

}  // namespace sluice
