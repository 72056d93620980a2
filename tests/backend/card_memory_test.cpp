#include "backend/common/card_memory.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>

namespace sluice {
namespace {

constexpr int64_t kMiB = 1 << 20;
constexpr int64_t kGiB = 1 << 30;

// A made-up /proc, /sys and /dev.
class CardMemory : public testing::Test {
 protected:
  void TearDown() override { std::filesystem::remove_all(root); }

  void write(const std::string& path, const std::string& text) const {
    std::filesystem::create_directories(std::filesystem::path(root + path).parent_path());
    std::ofstream(root + path) << text;
  }
  DeviceInfo described() const {
    DeviceInfo device;
    describe_memory(facts, device, root);
    return device;
  }

  std::string root = testing::TempDir() + "sluice-card-" + std::to_string(getpid());
  CardFacts facts{.total_bytes = 24 * kGiB, .free_bytes = 23 * kGiB, .pci_address = "0000:0A:00.0"};
};

TEST_F(CardMemory, LeavesRoomForADesktopOnlyWhereThereIsOne) {
  write("/sys/bus/pci/devices/0000:0a:00.0/drm/card1/card1-DP-1/status", "disconnected\n");
  write("/sys/bus/pci/devices/0000:00:02.0/drm/card0/card0-eDP-1/status", "connected\n");
  EXPECT_EQ(described().desktop_bytes, 0);
  facts.has_watchdog = true;
  EXPECT_EQ(described().desktop_bytes, 768 * kMiB);
  facts.has_watchdog = false;
  write("/sys/bus/pci/devices/0000:0a:00.0/drm/card1/card1-HDMI-A-1/status", "connected\n");
  EXPECT_EQ(described().desktop_bytes, 768 * kMiB);
}

TEST_F(CardMemory, CountsSharedMemoryOnceAndTheFileCacheAsFree) {
  write("/proc/meminfo", "MemTotal: 134217728 kB\nMemFree: 4194304 kB\nMemAvailable: 115343360 kB\n");
  facts = {.total_bytes = 128 * kGiB, .free_bytes = 4 * kGiB, .is_integrated = true};
  EXPECT_EQ(described().free_bytes, 110 * kGiB - 256 * kMiB);
  EXPECT_EQ(described().desktop_bytes, 8 * kGiB);
  EXPECT_FALSE(described().offloads);
  EXPECT_FALSE(described().reads_tables_in_host);
}

TEST_F(CardMemory, SpendsNoPinnedMemoryOnTablesUnderWsl) {
  EXPECT_TRUE(described().reads_tables_in_host);
  write("/dev/dxg", "");
  EXPECT_FALSE(described().reads_tables_in_host);
  EXPECT_TRUE(described().offloads);
}

}  // namespace
}  // namespace sluice
