#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace sluice {

// Starts tasks in order. One thread is made at once, and others if they are needed and can be. A task must not throw.
class Workers {
 public:
  explicit Workers(size_t most_threads);
  // Finishes every task.
  ~Workers();

  void add(std::function<void()> task);
  size_t unfinished() const;
  void finish();

 private:
  bool add_thread();
  void work();

  const size_t most_threads_;
  mutable std::mutex mutex_;
  std::condition_variable task_added_;
  std::condition_variable task_finished_;
  std::deque<std::function<void()>> tasks_;
  size_t unfinished_ = 0;
  bool stopping_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace sluice
