#include "base/machine.h"

#include <gtest/gtest.h>
#include <sched.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <thread>

namespace sluice {
namespace {

// A made-up /proc and /sys.
class Machine : public testing::Test {
 protected:
  void TearDown() override { std::filesystem::remove_all(root); }

  void write(const std::string& path, const std::string& text) const {
    std::filesystem::create_directories(std::filesystem::path(root + path).parent_path());
    std::ofstream(root + path) << text;
  }

  std::string root = testing::TempDir() + "sluice-machine-" + std::to_string(getpid());
};

TEST_F(Machine, ObeysTheTightestQuotaAmongAncestors) {
  const int unlimited = usable_processors(root);
  write("/proc/self/cgroup", "0::/outer/inner\n");
  write("/sys/fs/cgroup/outer/inner/cpu.max", "max 100000\n");
  EXPECT_EQ(usable_processors(root), unlimited);
  write("/sys/fs/cgroup/cpu.max", "150000 100000\n");
  EXPECT_EQ(usable_processors(root), std::min(unlimited, 2));
  write("/sys/fs/cgroup/outer/cpu.max", "20000 100000\n");
  EXPECT_EQ(usable_processors(root), 1);
}

TEST_F(Machine, ObeysVersionOneGroups) {
  const int unlimited = usable_processors(root);
  write("/proc/self/cgroup", "5:cpuset:/other\n4:cpu,cpuacct:/job\n3:memory:/job\n");
  write("/sys/fs/cgroup/cpu/job/cpu.cfs_period_us", "100000\n");
  write("/sys/fs/cgroup/cpu/job/cpu.cfs_quota_us", "-1\n");
  EXPECT_EQ(usable_processors(root), unlimited);
  write("/sys/fs/cgroup/cpu/job/cpu.cfs_quota_us", "100000\n");
  EXPECT_EQ(usable_processors(root), 1);

  write("/sys/fs/cgroup/memory/job/memory.limit_in_bytes", "5000\n");
  write("/sys/fs/cgroup/memory/job/memory.stat", "total_cache 3000\ntotal_rss 1000\n");
  EXPECT_EQ(usable_memory(root).free_bytes, 4000);
}

TEST_F(Machine, ObeysAffinity) {
  std::thread([] {
    cpu_set_t one{};
    CPU_SET(sched_getcpu(), &one);
    ASSERT_EQ(sched_setaffinity(0, sizeof one, &one), 0);
    EXPECT_EQ(usable_processors(), 1);
  }).join();
}

TEST_F(Machine, CountsProcessorsThatShareACoreOnce) {
  const int processors = usable_processors(root);
  const auto share_cores = [&](const auto& siblings_of) {
    for (int processor = 0; processor < get_nprocs_conf(); ++processor) {
      write("/sys/devices/system/cpu/cpu" + std::to_string(processor) + "/topology/thread_siblings_list",
            siblings_of(processor) + "\n");
    }
    return usable_cores(root);
  };
  EXPECT_EQ(usable_cores(root), processors) << "where the system tells nothing of cores";
  EXPECT_EQ(share_cores([](int) { return "0-" + std::to_string(get_nprocs_conf() - 1); }), 1);
  EXPECT_EQ(share_cores([](int processor) { return std::to_string(processor); }), processors);
  write("/proc/self/cgroup", "0::/\n");
  write("/sys/fs/cgroup/cpu.max", "100000 100000\n");
  EXPECT_EQ(usable_cores(root), 1);
}

TEST_F(Machine, CountsMemoryWithinTheGroupsLimit) {
  write("/proc/meminfo", "MemTotal:       1000 kB\nMemFree:  100 kB\nMemAvailable:    600 kB\n");
  write("/proc/self/cgroup", "0::/\n");
  write("/sys/fs/cgroup/memory.max", "max\n");
  EXPECT_EQ(usable_memory(root).total_bytes, 1000 * 1024);
  EXPECT_EQ(usable_memory(root).free_bytes, 600 * 1024);
  write("/sys/fs/cgroup/memory.max", "500000\n");
  write("/sys/fs/cgroup/memory.stat", "anon 120000\nfile 300000\nanon_thp 0\n");
  EXPECT_EQ(usable_memory(root).total_bytes, 500000);
  EXPECT_EQ(usable_memory(root).free_bytes, 380000);
}

}  // namespace
}  // namespace sluice
