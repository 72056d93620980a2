#include "server/sleeper.h"

#include <utility>

#include "base/log.h"
#include "base/os/memory.h"
#include "engine/model.h"

namespace sluice::server {

Sleeper::Sleeper(const Model& model, std::optional<Clock::duration> idle)
    : model_(model), engine_(model.start()), limits_(engine_->limits()), vocabulary_(engine_->vocabulary()) {
  if (idle) watcher_ = std::jthread([this, idle] { watch(*idle); });
}

Sleeper::~Sleeper() {
  const std::lock_guard lock(mutex_);
  closing_ = true;
  changed_.notify_all();
}

std::shared_ptr<Engine> Sleeper::wake() {
  const std::lock_guard changing(changing_);
  std::unique_ptr<Engine> started;
  try {
    if (is_asleep()) started = model_.start(std::move(kept_));
  } catch (const std::exception& error) {
    throw Unavailable(fmt::format("the model cannot wake: {}", error.what()));
  }

  const std::lock_guard lock(mutex_);
  if (started) engine_ = std::move(started);
  ++users_;
  const auto release = [this](Engine* /*engine*/) {
    const std::lock_guard releasing(mutex_);
    last_use_ = Clock::now();
    if (--users_ == 0) changed_.notify_all();
  };
  return {engine_.get(), release};
}

void Sleeper::sleep_if_unused_since(Clock::time_point time) {
  const std::lock_guard changing(changing_);
  std::unique_lock lock(mutex_);
  if (!engine_ || users_ > 0 || last_use_ > time || engine_->failure()) return;
  metrics_asleep_ = engine_->metrics();
  metrics_asleep_.running = metrics_asleep_.waiting = metrics_asleep_.used_pages = metrics_asleep_.cached_pages = 0;
  std::unique_ptr<Engine> engine = std::move(engine_);
  lock.unlock();

  try {
    kept_ = engine->stop();
  } catch (const std::exception& error) {
    log::warn("the conversations could not be kept: {}", error.what());
  }
  engine.reset();
  os::trim_heap();
  log::info("asleep until the next request");
}

void Sleeper::watch(Clock::duration idle) {
  std::unique_lock lock(mutex_);
  while (!closing_) {
    if (!engine_ || users_ > 0 || engine_->failure()) {
      changed_.wait(lock);
    } else if (const Clock::time_point last_use = last_use_; Clock::now() < last_use + idle) {
      changed_.wait_until(lock, last_use + idle);
    } else {
      lock.unlock();
      sleep_if_unused_since(last_use);
      lock.lock();
    }
  }
}

bool Sleeper::is_asleep() const {
  const std::lock_guard lock(mutex_);
  return !engine_;
}

std::optional<std::string> Sleeper::failure() const {
  const std::lock_guard lock(mutex_);
  if (engine_) return engine_->failure();
  try {
    model_.check_files();  // or it can never wake
  } catch (const Error& error) {
    return error.what();
  }
  return std::nullopt;
}

EngineMetrics Sleeper::metrics() const {
  const std::lock_guard lock(mutex_);
  return engine_ ? engine_->metrics() : metrics_asleep_;
}

}  // namespace sluice::server
