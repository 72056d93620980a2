#include "base/thread_pool.h"

#include <array>
#include <chrono>
#include <system_error>

#include "base/error.h"

namespace sluice {
namespace {

// Longer than the gaps within a step and between steps, and shorter than a scheduler's time slice.
constexpr std::chrono::milliseconds kPollTime{1};
constexpr int kPollsPerYield = 256;
// Ranges come in rounds of one for each thread. This is how much of a loop lies before each round, and after the last.
constexpr std::array<int64_t, 5> kRoundStarts = {0, 20, 28, 31, 32};
constexpr int64_t kRounds = std::ssize(kRoundStarts) - 1;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

template <class Condition>
void ThreadPool::Signal::wait(const Condition& holds) {
  if (holds()) return;
  const auto deadline = std::chrono::steady_clock::now() + kPollTime;
  do {
    for (int poll = 0; poll < kPollsPerYield; ++poll) {
      if (holds()) return;
      relax();
    }
    std::this_thread::yield();  // with more threads than cores, the one being waited for may need this core
  } while (std::chrono::steady_clock::now() < deadline);

  std::unique_lock lock(mutex_);
  ++sleepers_;
  changed_.wait(lock, holds);
  --sleepers_;
}

void ThreadPool::Signal::notify() {
  if (sleepers_ == 0) return;
  { const std::lock_guard lock(mutex_); }  // a thread that has tested the condition is now asleep
  changed_.notify_all();
}

ThreadPool::ThreadPool(int threads) {
  try {
    for (int thread = 1; thread < threads; ++thread) {
      workers_.emplace_back([this, thread] {
        while (!stopping_) {
          started_.wait([this] { return unclaimed_ > 0 || stopping_; });
          take_tasks(thread);
        }
      });
    }
  } catch (const std::system_error& error) {
    stop();
    fail("cannot start {} threads: {}; ask for fewer with -t", threads, error.what());
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  stopping_ = true;
  started_.notify();
  for (std::thread& worker : workers_) worker.join();
}

int64_t ThreadPool::range_count(int64_t units) const {
  return std::min(units, workers_.empty() ? 1 : kRounds * size());
}

int64_t ThreadPool::range_start(int64_t units, int64_t range) const {
  const int64_t ranges = range_count(units);
  if (range == ranges) return units;
  if (ranges == units) return range;
  const int64_t round = range / size();
  const int64_t share = kRoundStarts[round + 1] - kRoundStarts[round];
  return units * (kRoundStarts[round] * size() + share * (range % size())) / (kRoundStarts.back() * size());
}

void ThreadPool::run(const Loop& loop) {
  const std::lock_guard turn(caller_);
  if (loop.tasks <= 1 || workers_.empty()) {
    for (int64_t task = 0; task < loop.tasks; ++task) loop.call(loop.body, task, 0);
    return;
  }
  loop_ = loop;
  unfinished_ = loop.tasks;
  unclaimed_ = loop.tasks;
  started_.notify();
  take_tasks(0);
  finished_.wait([this] { return unfinished_ == 0; });
}

// Each write to `unclaimed_` takes its cache line from every other thread, one after the other. So a thread looks
// before it claims, and reads the loop, which lies on that line, only once.
void ThreadPool::take_tasks(int thread) {
  const auto claim = [this] { return unclaimed_ > 0 ? unclaimed_-- : 0; };
  int64_t left = claim();
  if (left <= 0) return;
  const Loop loop = loop_;
  int64_t done = 0;
  for (; left > 0; left = claim(), ++done) loop.call(loop.body, loop.tasks - left, thread);
  if ((unfinished_ -= done) == 0) finished_.notify();
}

}  // namespace sluice
