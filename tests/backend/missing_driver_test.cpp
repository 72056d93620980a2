#include "backend/missing_driver.h"

#include <gtest/gtest.h>

#include <fstream>

namespace sluice {
namespace {

TEST(MissingDriver, IsNamedForAGpuThatCanCompute) {
  const std::filesystem::path folder = testing::TempDir() + "sluice-drm-" + std::to_string(getpid());
  const auto add = [&](const char* node, const char* vendor) {
    std::filesystem::create_directories(folder / node / "device");
    std::ofstream(folder / node / "device/vendor") << vendor << "\n";
  };
  EXPECT_EQ(gpu_for_mesa(folder), "");
  add("card0", "0x8086");
  add("renderD128", "0x1af4");
  EXPECT_EQ(gpu_for_mesa(folder), "") << "a display without a render node, and a virtual machine's adapter";
  add("renderD129", "0x1002");
  EXPECT_EQ(gpu_for_mesa(folder), "the AMD GPU at /dev/dri/renderD129");
  std::filesystem::remove_all(folder);
}

}  // namespace
}  // namespace sluice
