// What is asked of the driver, and what happens when it misbehaves.

#include <gmock/gmock.h>

#include <fstream>

#include "backend/vulkan/device/cache_file.h"
#include "backend/vulkan/device/shaders.h"
#include "backend/vulkan/fixture.h"
#include "backend/vulkan/self_check.h"
#include "base/log.h"

namespace sluice::vulkan {
namespace {

using namespace test;
using testing::HasSubstr;

int submissions = 0;
int recordings = 0;

TEST_F(Vulkan, ReplaysOneCommandBufferAndBoundsAPromptsWork) {
  const Plan plan = layer();
  const std::vector<Logits> usual = drive(plan, distinct_texts({140})).prompt(0, 140, Keep::All);
  tuning.most_work = 1 << 21;
  Driver driver = drive(plan, distinct_texts({300}));
  vk().QueueSubmit = [](auto... arguments) { return ++submissions, driver_api.QueueSubmit(arguments...); };
  vk().BeginCommandBuffer = [](auto... arguments) { return ++recordings, driver_api.BeginCommandBuffer(arguments...); };
  submissions = 0;
  EXPECT_TRUE(same_bits(driver.prompt(0, 140, Keep::All), usual));
  const int shallow = std::exchange(submissions, 0);
  EXPECT_GT(shallow, 2);
  driver.prompt(0, 280, Keep::Last);
  EXPECT_GT(submissions, shallow) << "deeper attention is more work";

  submissions = recordings = 0;
  for (int step = 0; step < 3; ++step) EXPECT_TRUE(driver.right(driver.run(Role::Generated, {{0, 1}})));
  EXPECT_EQ(submissions, 3);
  EXPECT_EQ(recordings, 0);
}

TEST_F(Vulkan, ReportsALostDevice) {
  const Plan plan = layer();
  Driver driver = drive(plan, distinct_texts({4}));
  const auto step = [&] { driver.run(Role::Generated, {{0, 1}}); };
  vk().WaitSemaphores = [](auto... arguments) { return driver_api.WaitSemaphores(arguments...), VK_ERROR_DEVICE_LOST; };
  EXPECT_THAT(step, testing::ThrowsMessage<Error>(HasSubstr("lost the device")));
  vk().QueueSubmit = [](auto...) { return VK_ERROR_DEVICE_LOST; };
  EXPECT_THAT(step, testing::ThrowsMessage<Error>(HasSubstr("lost the device")));
}

// Products with an F16 operand take their F32 weights for BF16.
VkResult miscompile(VkDevice device, VkPipelineCache cache, uint32_t count, const VkComputePipelineCreateInfo* infos,
                    const VkAllocationCallbacks* allocator, VkPipeline* pipelines) {
  VkComputePipelineCreateInfo info = *infos;
  VkSpecializationInfo specialization = *info.stage.pSpecializationInfo;
  const auto* first = static_cast<const int*>(specialization.pData);
  std::vector<int> constants(first, first + specialization.mapEntryCount);
  if (constants.size() > 12 && constants[12] == 1) constants[1] = 2;
  specialization.pData = constants.data();
  info.stage.pSpecializationInfo = &specialization;
  return driver_api.CreateComputePipelines(device, cache, count, &info, allocator, pipelines);
}

TEST_F(Vulkan, TurnsOffWhatComputesWrongNumbers) {
  std::string said;
  log::set_sink([&](log::Level /*level*/, std::string_view line) { said += line; });
  const Tuning sound = checked_tuning(*gpu, {});
  EXPECT_EQ(said, "");
  const Adapter adapter = gpu->device.adapter();
  gpu.emplace(adapter);
  vk().CreateComputePipelines = miscompile;
  const Tuning checked = checked_tuning(*gpu, {});
  log::set_sink({});
  EXPECT_TRUE(sound.half_operands);
  EXPECT_EQ(sound.coopmat.has_value(), tuning.coopmat.has_value());
  EXPECT_FALSE(checked.half_operands || checked.coopmat);
  EXPECT_THAT(said, HasSubstr("turning off fp16"));
  EXPECT_EQ(said.find("turning off coopmat") != std::string::npos, tuning.coopmat.has_value());
}

TEST_F(Vulkan, TurnsOffIntegerDotProductsThatDoNotCompile) {
  if (!tuning.integer_dots) GTEST_SKIP() << "this device has no integer dot products";
  vk().CreateShaderModule = [](auto device, const VkShaderModuleCreateInfo* info, auto... rest) {
    const bool fails = info->pCode == shader_code("matvec_integers").data();
    return fails ? VK_ERROR_UNKNOWN : driver_api.CreateShaderModule(device, info, rest...);
  };
  std::string said;
  log::set_sink([&](log::Level /*level*/, std::string_view line) { said += line; });
  const Tuning checked = checked_tuning(*gpu, {});
  log::set_sink({});
  EXPECT_FALSE(checked.integer_dots);
  EXPECT_TRUE(checked.half_operands);
  EXPECT_THAT(said, HasSubstr("turning off int-dot"));
}

TEST_F(Vulkan, TurnsOffTexturesThatHoldWrongWeights) {
  EXPECT_TRUE(checked_tuning(*gpu, {.settings = {{"texture-weights", "on"}}}).textures);
  vk().CmdCopyBufferToImage = [](auto commands, auto from, auto to, auto layout, auto count,
                                 const VkBufferImageCopy* box) {
    VkBufferImageCopy shifted = *box;
    shifted.bufferOffset += Texture::kTexelBytes;
    driver_api.CmdCopyBufferToImage(commands, from, to, layout, count, &shifted);
  };
  std::string said;
  log::set_sink([&](log::Level /*level*/, std::string_view line) { said += line; });
  const Tuning checked = checked_tuning(*gpu, {.settings = {{"texture-weights", "on"}}});
  log::set_sink({});
  EXPECT_FALSE(checked.textures);
  EXPECT_TRUE(checked.half_operands);
  EXPECT_THAT(said, HasSubstr("turning off --texture-weights"));
}

TEST_F(Vulkan, EnablesThePortabilitySubsetWhereItIsOffered) {
  vk().EnumerateDeviceExtensionProperties = [](auto, auto, uint32_t* count, VkExtensionProperties* extensions) {
    *count = 1;
    if (extensions != nullptr) *extensions = {"VK_KHR_portability_subset", 1};
    return VK_SUCCESS;
  };
  static std::vector<std::string> enabled;
  vk().CreateDevice = [](auto, const VkDeviceCreateInfo* info, auto, auto) {
    enabled.assign(info->ppEnabledExtensionNames, info->ppEnabledExtensionNames + info->enabledExtensionCount);
    return VK_ERROR_EXTENSION_NOT_PRESENT;
  };
  EXPECT_THROW(Device(list_adapters().front()), Error);
  EXPECT_THAT(enabled, testing::ElementsAre("VK_KHR_portability_subset"));
}

TEST(VulkanHeaps, AllCountAndOnlyTheHostsShareIsLimitedByItsFreeMemory) {
  const auto heap = [](bool is_local, int64_t gib) { return Heap{.is_local = is_local, .free_bytes = gib}; };
  EXPECT_EQ(free_in_shared_heaps({heap(true, 2), heap(false, 15)}, {}, 22), 17);
  EXPECT_EQ(free_in_shared_heaps({heap(true, 96), heap(false, 15)}, {}, 10), 106) << "set aside by the firmware";
  EXPECT_EQ(free_in_shared_heaps({heap(true, 24)}, {}, 9), 9) << "one heap, which is the host's memory";
  EXPECT_EQ(free_in_shared_heaps({heap(true, 80), heap(false, 40)}, 1, 50), 51) << "the kernel knows better";
}

// The device's one heap is shown as a small local one and a large one, of which the first refuses large buffers.
TEST_F(Vulkan, TakesFromEveryHeapOfAnIntegratedGpu) {
  Adapter adapter = gpu->device.adapter();
  adapter.properties.deviceType = VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU;
  adapter.has_budget = false;
  vk().GetPhysicalDeviceMemoryProperties2 = [](VkPhysicalDevice /*device*/, VkPhysicalDeviceMemoryProperties2* found) {
    VkPhysicalDeviceMemoryProperties& memory = found->memoryProperties;
    memory = {.memoryTypeCount = 2, .memoryHeapCount = 2};
    memory.memoryTypes[1].heapIndex = 1;
    memory.memoryHeaps[0] = {8 << 20, VK_MEMORY_HEAP_DEVICE_LOCAL_BIT};
    memory.memoryHeaps[1] = {64 << 20, 0};
  };
  static std::vector<uint32_t> asked;
  vk().AllocateMemory = [](auto /*device*/, const VkMemoryAllocateInfo* info, auto /*allocator*/, auto /*memory*/) {
    asked.push_back(info->memoryTypeIndex);
    return info->memoryTypeIndex == 0 && info->allocationSize > 1 << 20 ? VK_ERROR_OUT_OF_DEVICE_MEMORY : VK_SUCCESS;
  };
  EXPECT_EQ(adapter.capacity().total_bytes, 72 << 20);
  const Device device(adapter);
  const auto types_asked_for = [&](VkDeviceSize bytes) {
    asked.clear();
    allocate(device, Storage::Device, {.size = bytes, .memoryTypeBits = 3});
    return asked;
  };
  EXPECT_THAT(types_asked_for(1 << 20), testing::ElementsAre(0));
  EXPECT_THAT(types_asked_for(4 << 20), testing::ElementsAre(0, 1));
  EXPECT_THAT(types_asked_for(32 << 20), testing::ElementsAre(1));
}

TEST(VulkanCacheFile, IsIgnoredUnlessItIsIntact) {
  const std::string path = testing::TempDir() + fmt::format("sluice-pipelines-{}", getpid());
  EXPECT_EQ(read_cache_file(path), "");
  write_cache_file(path, "machine code");
  EXPECT_EQ(read_cache_file(path), "machine code");
  std::fstream(path).seekp(20) << '!';
  EXPECT_EQ(read_cache_file(path), "");
  std::ofstream(path) << "short";
  EXPECT_EQ(read_cache_file(path), "");
  std::remove(path.c_str());
  EXPECT_NO_THROW(write_cache_file("/dev/null/pipelines", "machine code"));
}

}  // namespace
}  // namespace sluice::vulkan
