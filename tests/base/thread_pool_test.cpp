#include "base/thread_pool.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <chrono>
#include <filesystem>
#include <fstream>
#include <string>

namespace sluice {
namespace {

using namespace std::chrono_literals;

// Whether every thread of this process but the caller's is waiting in the kernel.
bool others_asleep() {
  int awake = 0;
  for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
    std::string id;
    std::string name;
    char state = 0;
    std::ifstream(task.path() / "stat") >> id >> name >> state;
    awake += state == 'S' ? 0 : 1;
  }
  return awake == 1;
}

TEST(ThreadPool, RunsEachTaskOnceAndEachThreadOnOneAtATime) {
  for (const int threads : {1, 2, 7}) {
    ThreadPool pool(threads);
    std::vector<std::atomic<int>> busy(threads);
    for (int loop = 0; loop < 2000; ++loop) {
      std::vector<int> runs(loop % 37);
      pool.for_each(std::ssize(runs), [&](int64_t task, int thread) {
        const int others = busy.at(thread)++;
        runs[task] += 1 + others;
        --busy[thread];
      });
      ASSERT_EQ(runs, std::vector(runs.size(), 1)) << threads << " threads";
    }
  }
}

TEST(ThreadPool, CoversEveryCountWithAlignedRanges) {
  for (const int threads : {1, 2, 5}) {
    ThreadPool pool(threads);
    for (const int grain : {1, 4, 100}) {
      for (int count = 0; count < 300; ++count) {
        std::vector<int> visits(count);
        pool.for_ranges(count, grain, [&](int64_t begin, int64_t end, int /*thread*/) {
          EXPECT_TRUE(begin < end && begin % grain == 0);
          for (int64_t index = begin; index < end; ++index) ++visits.at(index);
        });
        ASSERT_EQ(visits, std::vector(count, 1)) << threads << " threads, grain " << grain;
      }
    }
  }
}

TEST(ThreadPool, CoversEveryCountWithSharesAndFetchesFromMemoryThatIsGone) {
  for (const int threads : {1, 2, 5}) {
    ThreadPool pool(threads);
    for (const auto& [grain, least] : {std::pair{1, 1}, {1, 4}, {2, 4}, {100, 100}}) {
      for (int count = 0; count < 1200; count += 1 + count / 50) {
        std::vector<int> visits(count);
        const std::vector<std::byte> upcoming(size_t{999} * count);
        pool.for_shares(count, grain, least, {upcoming}, [&, unit = grain](int64_t begin, int64_t end) {
          EXPECT_TRUE(begin < end && begin % unit == 0);
          for (int64_t index = begin; index < end; ++index) ++visits.at(index);
        });
        ASSERT_EQ(visits, std::vector(count, 1)) << threads << " threads, grain " << grain;
      }
    }
  }
}

TEST(ThreadPool, BeginsEachThreadOnItsOwnShareAndFinishesAStalledOne) {
  constexpr int kThreads = 3;
  constexpr int kShare = 8;
  ThreadPool pool(kThreads);
  const std::thread::id caller = std::this_thread::get_id();
  std::atomic<int> begun = 0;
  std::atomic<int64_t> done = 0;
  std::vector<std::pair<int64_t, int64_t>> callers;
  pool.for_shares(int64_t{kThreads} * kShare, 1, 1, {}, [&](int64_t begin, int64_t end) {
    for (++begun; begun < kThreads;) std::this_thread::sleep_for(1ms);
    done += end - begin;
    if (std::this_thread::get_id() != caller) return;
    callers.emplace_back(begin, end);
    while (done < int64_t{kThreads} * kShare) std::this_thread::sleep_for(1ms);
  });
  EXPECT_EQ(callers, (std::vector<std::pair<int64_t, int64_t>>{{0, kShare / 2}}));
}

TEST(ThreadPool, SleepsWhenIdleAndWakesForWork) {
  constexpr int kThreads = 4;
  ThreadPool pool(kThreads);
  for (int round = 0; round < 3; ++round) {
    for (int wait = 0; !others_asleep(); ++wait) {
      ASSERT_LT(wait, 10000);
      std::this_thread::sleep_for(1ms);
    }
    // No task ends until all have begun, which takes every thread.
    std::atomic<int> begun = 0;
    pool.for_each(kThreads, [&](int64_t /*task*/, int /*thread*/) {
      for (++begun; begun < kThreads;) std::this_thread::sleep_for(1ms);
    });
  }
}

TEST(ThreadPool, TakesLoopsFromSeveralCallers) {
  ThreadPool pool(3);
  std::atomic<int> total = 0;
  const auto call = [&] {
    for (int loop = 0; loop < 500; ++loop)
      pool.for_each(10, [&](int64_t task, int /*thread*/) { total += static_cast<int>(task); });
  };
  std::thread other(call);
  call();
  other.join();
  EXPECT_EQ(total, 2 * 500 * 45);
}

}  // namespace
}  // namespace sluice
