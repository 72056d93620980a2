#include "engine/tiers/workers.h"

#include <system_error>
#include <utility>

#include "base/error.h"

namespace sluice {

Workers::Workers(size_t most_threads) : most_threads_(most_threads) {
  require(add_thread(), "cannot start a thread for the cache; raise the limit on processes, or lower -t");
}

Workers::~Workers() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  task_added_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void Workers::add(std::function<void()> task) {
  const std::lock_guard lock(mutex_);
  if (threads_.size() <= unfinished_ && threads_.size() < most_threads_) add_thread();
  tasks_.push_back(std::move(task));
  ++unfinished_;
  task_added_.notify_one();
}

size_t Workers::unfinished() const {
  const std::lock_guard lock(mutex_);
  return unfinished_;
}

void Workers::finish() {
  std::unique_lock lock(mutex_);
  task_finished_.wait(lock, [&] { return unfinished_ == 0; });
}

bool Workers::add_thread() try {
  threads_.emplace_back([this] { work(); });
  return true;
} catch (const std::system_error&) {
  return false;
}

void Workers::work() {
  std::unique_lock lock(mutex_);
  while (true) {
    task_added_.wait(lock, [&] { return stopping_ || !tasks_.empty(); });
    if (tasks_.empty()) return;
    std::function<void()> task = std::move(tasks_.front());
    tasks_.pop_front();
    lock.unlock();
    std::exchange(task, nullptr)();
    lock.lock();
    --unfinished_;
    task_finished_.notify_all();
  }
}

}  // namespace sluice
