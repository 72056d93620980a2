#include "base/thread_pool.h"

#include <chrono>
#include <system_error>
#include <utility>

#include "base/error.h"

namespace sluice {
namespace {

// Longer than the gaps within a step and between steps, and shorter than a scheduler's time slice.
constexpr std::chrono::milliseconds kPollTime{1};
constexpr int kPollsPerYield = 256;
// Ranges come in rounds of one for each thread. This is how much of a loop lies before each round, and after the last.
constexpr std::array<int64_t, 5> kRoundStarts = {0, 20, 28, 31, 32};
constexpr int64_t kRounds = std::ssize(kRoundStarts) - 1;
constexpr int kMostPieces = 6;
constexpr size_t kMostFetchedBytes = 192 << 10;  // of each stretch: both fit the smallest L2 cache of today
constexpr size_t kBytesPerFetch = 512;           // so few that the next loop is not kept waiting

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Returns whether anything was left. The memory may be gone by now, which a prefetch does not mind.
bool fetch_some(Upcoming& unfetched) {
  bool any = false;
  for (std::span<const std::byte>& stretch : unfetched) {
    const size_t bytes = std::min(stretch.size(), kBytesPerFetch);
    for (size_t line = 0; line < bytes; line += 64) __builtin_prefetch(&stretch[line], 0, 2);
    stretch = stretch.subspan(bytes);
    any = any || bytes > 0;
  }
  return any;
}

Upcoming share_of(Upcoming all, int thread, int threads) {
  for (std::span<const std::byte>& stretch : all)
    stretch = stretch.subspan(stretch.size() * thread / threads, std::min(stretch.size() / threads, kMostFetchedBytes));
  return all;
}

}  // namespace

template <class Condition>
void ThreadPool::Signal::wait(const Condition& holds, Upcoming& unfetched) {
  if (holds()) return;
  const auto deadline = std::chrono::steady_clock::now() + kPollTime;
  do {
    for (int poll = 0; poll < kPollsPerYield; ++poll) {
      if (holds()) return;
      if (!fetch_some(unfetched)) relax();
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

ThreadPool::ThreadPool(int threads) : seats_(std::max(threads, 1)) {
  try {
    for (int thread = 1; thread < threads; ++thread) {
      workers_.emplace_back([this, thread] {
        while (!stopping_) {
          started_.wait([this] { return unclaimed_ > 0 || stopping_; }, seats_[thread].unfetched);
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

int ThreadPool::piece_count(int64_t length, int least) {
  int pieces = 1;
  while (pieces < kMostPieces && piece_start(length, least, pieces) < length) ++pieces;
  return pieces;
}

int64_t ThreadPool::piece_start(int64_t length, int least, int64_t piece) {
  int64_t start = 0;
  for (; piece > 0; --piece) start = std::min(length, start + round_up(ceil_div(length - start, 2), least));
  return start;
}

void ThreadPool::run(const Loop& loop) {
  const std::lock_guard turn(caller_);
  if (loop.tasks <= 1 || workers_.empty()) {
    for (int64_t task = 0; task < loop.tasks; ++task) loop.call(loop.body, task, 0);
    return;
  }
  loop_ = loop;
  loop_.earlier_pieces = std::exchange(earlier_pieces_, earlier_pieces_ + loop.pieces);
  unfinished_ = loop.tasks;
  unclaimed_ = loop.tasks;
  started_.notify();
  take_tasks(0);
  finished_.wait([this] { return unfinished_ == 0; }, seats_[0].unfetched);
}

// Each write to `unclaimed_` takes its cache line from every other thread, one after the other. So a thread looks
// before it claims, and reads the loop, which lies on that line, only once.
void ThreadPool::take_tasks(int thread) {
  const auto claim = [this] { return unclaimed_ > 0 ? unclaimed_-- : 0; };
  int64_t left = claim();
  if (left <= 0) return;
  const Loop loop = loop_;
  int64_t done = 0;
  if (loop.upcoming != nullptr) seats_[thread].unfetched = share_of(*loop.upcoming, thread, size());
  for (; left > 0; left = claim(), ++done)
    loop.call(loop.body, loop.pieces > 0 ? claim_piece(loop, thread) : loop.tasks - left, thread);
  if ((unfinished_ -= done) == 0) finished_.notify();
}

// There are as many pieces as tasks, so whoever owns a task finds one.
int64_t ThreadPool::claim_piece(const Loop& loop, int thread) {
  for (int share = thread;; share = (share + 1) % size()) {
    std::atomic<int64_t>& begun = seats_[share].pieces_begun;
    for (int64_t seen = begun; seen < loop.earlier_pieces + loop.pieces;) {
      if (begun.compare_exchange_weak(seen, seen + 1)) return int64_t{share} * loop.pieces + seen - loop.earlier_pieces;
    }
  }
}

}  // namespace sluice
