#include "engine/engine.h"

#include <algorithm>
#include <utility>

#include "engine/image_encoder.h"
#include "engine/scheduler.h"

namespace sluice {

Engine::Engine(Backend& backend, const Workload& model, const EngineOptions& options, const Workload& draft_model,
               KeptConversations&& kept)
    : limits_(model.limits),
      vocabulary_(model.plan->vocabulary()),
      generates_(model.plan->generates()),
      needs_whole_runs_(model.plan->needs_whole_runs()),
      image_(model.plan->image),
      options_(options),
      scheduler_(std::make_unique<Scheduler>(backend, model, options, draft_model, std::move(kept))),
      metrics_(scheduler_->metrics()),
      thread_([this] { run(); }) {}

Engine::~Engine() {
  if (thread_.joinable()) end_thread();
}

KeptConversations Engine::stop() {
  end_thread();
  return failure() ? nullptr : scheduler_->keep_conversations();
}

void Engine::end_thread() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  work_arrived_.notify_one();
  thread_.join();
}

Generation Engine::submit(Request request) {
  std::vector<Request> requests;
  requests.push_back(std::move(request));
  return std::move(submit(std::move(requests)).front());
}

std::vector<Generation> Engine::submit(std::vector<Request> requests) {
  std::vector<std::shared_ptr<Sequence>> sequences;
  std::vector<Generation> generations;
  for (Request& request : requests) {
    require(generates_ || (request.max_tokens == 0 && !request.on_logits),
            "this model gives vectors, and cannot generate or score text");
    // A token that sees the tokens after it has no prefix to share.
    if (needs_whole_runs_) request.reuse_cache = false;
    prepare(request, vocabulary_, limits_.positions);
    check_pictures(request, image_, limits_);
    sequences.push_back(std::make_shared<Sequence>(std::move(request), vocabulary_));
    generations.emplace_back(sequences.back()->channel);
  }
  {
    const std::lock_guard lock(mutex_);
    if (failure_) throw Unavailable("the engine has stopped: " + *failure_);
    if (stopping_) throw Unavailable("the engine is shutting down");
    if (unfinished_ + std::ssize(sequences) - limits_.sequences > options_.max_queue) {
      throw QueueFull(fmt::format("the queue of {} requests is full; try again later", options_.max_queue));
    }
    unfinished_ += static_cast<int>(sequences.size());
    inbox_.insert(inbox_.end(), sequences.begin(), sequences.end());
  }
  work_arrived_.notify_one();
  return generations;
}

std::optional<std::string> Engine::failure() const {
  const std::lock_guard lock(mutex_);
  return failure_;
}

EngineMetrics Engine::metrics() const {
  const std::lock_guard lock(mutex_);
  EngineMetrics metrics = metrics_;
  metrics.waiting = unfinished_ - metrics.running;  // with those that the engine's thread has yet to see
  return metrics;
}

void Engine::run() {
  const auto deliver_checked = [&] {
    options_.check_files();
    deliver();
  };
  try {
    while (take_requests()) {
      scheduler_->launch();
      deliver_checked();  // only now, when the device has its next step
      scheduler_->collect();
      if (!options_.launch_ahead || scheduler_->idle()) deliver_checked();
    }
    scheduler_->end_all(FinishReason::Cancelled);
    while (!scheduler_->idle()) scheduler_->collect();
    deliver_checked();
  } catch (const std::exception& error) {
    fail_all(error.what());
  }
}

void Engine::fail_all(std::string cause) {
  // A file that has changed is the true cause of any other failure, and makes the latest tokens worthless.
  std::optional<std::string> spoilt_by;
  try {
    options_.check_files();
  } catch (const Error& error) {
    cause = error.what();
    spoilt_by = cause;
  }
  {
    const std::lock_guard lock(mutex_);
    failure_ = cause;
    for (auto& sequence : std::exchange(inbox_, {})) scheduler_->add(std::move(sequence));
  }
  scheduler_->end_all(FinishReason::Failed, cause);
  deliver(spoilt_by);
}

// Sleeps while there is nothing to do. Returns false when the engine is being destroyed.
bool Engine::take_requests() {
  std::unique_lock lock(mutex_);
  work_arrived_.wait(lock, [&] { return stopping_ || !inbox_.empty() || !scheduler_->idle(); });
  for (auto& sequence : inbox_) scheduler_->add(std::move(sequence));
  inbox_.clear();
  return !stopping_;
}

void Engine::deliver(const std::optional<std::string>& spoilt_by) {
  const auto news = scheduler_->take_news();
  const auto ended =
      std::ranges::count_if(news, [](const auto& sequence) { return sequence->news.finish.has_value(); });
  {  // first, so that whoever sees a request end finds its place free and its counts in the metrics
    const std::lock_guard lock(mutex_);
    metrics_ = scheduler_->metrics();
    unfinished_ -= static_cast<int>(ended);
  }
  for (const auto& sequence : news) {
    if (spoilt_by)
      sequence->news = {.usage = sequence->news.usage, .finish = FinishReason::Failed, .error = *spoilt_by};
    if (sequence->channel->put(sequence->news) && sequence->request.on_update) sequence->request.on_update();
  }
}

}  // namespace sluice
