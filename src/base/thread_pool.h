#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <span>
#include <thread>
#include <vector>

#include "base/arithmetic.h"

namespace sluice {

// Stretches of memory that a later ThreadPool::for_shares will go through from end to end.
using Upcoming = std::array<std::span<const std::byte>, 2>;

// Runs the tasks of a loop on the calling thread and on workers that sleep when there has been no work for a moment.
// A loop waits for its tasks and never for a worker, so one that the system has set aside holds nothing up.
class ThreadPool {
 public:
  // `threads` counts the caller.
  explicit ThreadPool(int threads);
  ~ThreadPool();
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;

  int size() const { return static_cast<int>(workers_.size()) + 1; }

  // Calls body(task, thread) for every task below `tasks`, starting them in order. Calls that overlap have different
  // threads, each below size(). The body must not throw or use the pool. Allocates nothing; callers take turns.
  template <class Body>
  void for_each(int64_t tasks, const Body& body) {
    run(loop_of(tasks, body));
  }

  // Calls body(begin, end, thread) on ranges that cover [0, count) and start at multiples of `grain`. The first ranges
  // are long, so that a thread streams through memory, and the last short, so that the threads finish together.
  template <class Body>
  void for_ranges(int64_t count, int64_t grain, const Body& body) {
    const int64_t units = ceil_div(count, grain);
    for_each(range_count(units), [&](int64_t range, int thread) {
      const int64_t begin = range_start(units, range) * grain;
      const int64_t end = std::min(range_start(units, range + 1) * grain, count);
      if (begin < end) body(begin, end, thread);
    });
  }

  // Calls body(begin, end) on such ranges, for work that waits on memory. Each thread begins on an equal share of its
  // own, a half of what is left at a time, in multiples of `least`; then it takes what others have not begun.
  // When it has to wait after that, it fetches its share of `upcoming` into its cache.
  template <class Body>
  void for_shares(int64_t count, int grain, int least, const Upcoming& upcoming, const Body& body) {
    const int64_t units = ceil_div(count, grain);
    if (workers_.empty() || units < size())
      return for_ranges(count, grain, [&](int64_t begin, int64_t end, int /*thread*/) { body(begin, end); });
    const int pieces = piece_count(ceil_div(units, size()) * grain, least);
    const auto run_piece = [&](int64_t task, int /*thread*/) {
      const int64_t share = task / pieces;
      const int64_t first = units * share / size() * grain;
      const int64_t length = std::min(units * (share + 1) / size() * grain, count) - first;
      const int64_t begin = piece_start(length, least, task % pieces);
      const int64_t end = task % pieces + 1 == pieces ? length : piece_start(length, least, task % pieces + 1);
      if (begin < end) body(first + begin, first + end);
    };
    Loop loop = loop_of(int64_t{pieces} * size(), run_piece);
    loop.pieces = pieces;
    loop.upcoming = &upcoming;
    run(loop);
  }

 private:
  static constexpr int kCacheLine = 64;

  struct Loop {
    int64_t tasks = 0;
    const void* body = nullptr;
    void (*call)(const void* body, int64_t task, int thread) = nullptr;
    const Upcoming* upcoming = nullptr;
    int64_t earlier_pieces = 0;  // of each share, in all the loops before this one
    int pieces = 0;              // of each share; 0 if the tasks are nobody's own
  };

  // What belongs to one thread.
  struct Seat {
    alignas(kCacheLine) std::atomic<int64_t> pieces_begun = 0;  // of its shares in all loops, by any thread
    alignas(kCacheLine) Upcoming unfetched;
  };

  // A condition that threads poll for a while, and then sleep on.
  class Signal {
   public:
    template <class Condition>
    void wait(const Condition& holds, Upcoming& unfetched);
    void notify();

   private:
    std::atomic<int> sleepers_ = 0;
    std::mutex mutex_;
    std::condition_variable changed_;
  };

  template <class Body>
  static Loop loop_of(int64_t tasks, const Body& body) {
    return {tasks, &body,
            [](const void* erased, int64_t task, int thread) { (*static_cast<const Body*>(erased))(task, thread); }};
  }
  static int piece_count(int64_t length, int least);
  static int64_t piece_start(int64_t length, int least, int64_t piece);

  int64_t range_count(int64_t units) const;
  int64_t range_start(int64_t units, int64_t range) const;
  void run(const Loop& loop);
  void take_tasks(int thread);
  int64_t claim_piece(const Loop& loop, int thread);
  void stop();

  // Whoever takes this from above zero owns a task, and `loop_` cannot change until that task is finished.
  alignas(kCacheLine) std::atomic<int64_t> unclaimed_ = 0;
  Loop loop_;
  std::atomic<bool> stopping_ = false;
  alignas(kCacheLine) std::atomic<int64_t> unfinished_ = 0;
  alignas(kCacheLine) Signal started_;
  Signal finished_;
  std::mutex caller_;
  int64_t earlier_pieces_ = 0;
  alignas(kCacheLine) std::vector<Seat> seats_;
  std::vector<std::thread> workers_;
};

}  // namespace sluice
