// Compiles the pipelines of real models' shapes for the first Vulkan device, and lists those that spill registers.
// It allocates and submits nothing, so it runs on RADV's null device. scripts/vulkan_spills starts it.

#include <fmt/format.h>

#include <algorithm>
#include <string>
#include <string_view>
#include <vector>

#include "backend/common/assessing.h"
#include "backend/vulkan/layout.h"
#include "backend/vulkan/program.h"
#include "base/error.h"
#include "base/os/process.h"
#include "plan/builder.h"

namespace sluice::vulkan {
namespace {

constexpr int kWidth = 4096;

Api driver;

// No weight is read.
Weight matrix(Format format, int rows, int columns) { return {"matrix", format, rows, columns, nullptr}; }
Norm norm(int size) { return {std::vector<float>(size, 1), 1e-6F}; }

Value with_products(PlanBuilder& plan, Value x, Format format) {
  const Value hidden =
      plan.gated_linear(plan.norm(x, norm(kWidth)), matrix(format, 8192, kWidth), matrix(format, 8192, kWidth));
  x = plan.linear({hidden}, {{matrix(format, kWidth, 8192)}}, {.residual = x});
  const auto experts = [&](int rows, int columns) {
    return ExpertWeights{std::vector(64, matrix(format, rows, columns))};
  };
  const Input in = plan.norm(x, norm(kWidth));
  const Value routes = plan.route(plan.linear(in, {{matrix(Format::F32, 64, kWidth)}}), {.used = 8});
  return plan.experts(in, routes, experts(512, kWidth), experts(512, kWidth), experts(kWidth, 512), {.residual = x});
}

Value with_attention(PlanBuilder& plan, Value x, const Heads& heads) {
  const Value qkv = plan.linear({x}, {{matrix(Format::Q8_0, (heads.queries + 2 * heads.kv) * heads.size, kWidth)}});
  const Value mixed = plan.attention(plan.rope_and_store(qkv, heads, {std::vector(32, 1.0F)}, plan.kv_cache(heads)));
  return plan.linear({mixed}, {{matrix(Format::Q8_0, kWidth, heads.queries * heads.size)}}, {.residual = x});
}

Value with_recurrences(PlanBuilder& plan, Value x) {
  const auto project = [&](int rows) { return plan.linear({x}, {{matrix(Format::Q8_0, rows, kWidth)}}); };
  const Value qkv = project(8192);
  const Value gates = project(64);
  const Value gate = project(kWidth);
  const Value convolved = plan.short_convolution(qkv, std::vector(4, std::vector<float>(8192)));
  const Value mixed = plan.gated_delta(convolved, gates, {16, 32, 128, 128}, std::vector<float>(32));
  x = plan.combine(mixed, {.norm = norm(128), .gate = gate});
  const Value in = project(kWidth + 2048);
  return plan.selective_scan(in, project(64), {64, 64, 8, 128}, std::vector<float>(64), std::vector<float>(64));
}

Plan plan_for(Format cache, const std::vector<Format>& formats) {
  PlanBuilder plan(cache, cache);
  Value x = plan.embed(matrix(Format::Q4_K, 1024, kWidth));
  for (const Format format : formats) x = with_products(plan, x, format);
  for (const int size : {64, 128, 256, 512}) x = with_attention(plan, x, {16, 2, size});
  const Value logits = plan.select_rows(with_recurrences(plan, x));
  return std::move(plan).finish(logits);
}

void keep_statistics() {
  driver = vk();
  vk().CreateDevice = [](VkPhysicalDevice adapter, const VkDeviceCreateInfo* given, auto allocator, VkDevice* device) {
    VkDeviceCreateInfo info = *given;
    std::vector extensions(info.ppEnabledExtensionNames, info.ppEnabledExtensionNames + info.enabledExtensionCount);
    extensions.push_back(VK_KHR_PIPELINE_EXECUTABLE_PROPERTIES_EXTENSION_NAME);
    const VkPhysicalDevicePipelineExecutablePropertiesFeaturesKHR statistics{
        VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PIPELINE_EXECUTABLE_PROPERTIES_FEATURES_KHR, const_cast<void*>(info.pNext),
        VK_TRUE};
    info.pNext = &statistics;
    info.enabledExtensionCount = extensions.size();
    info.ppEnabledExtensionNames = extensions.data();
    return driver.CreateDevice(adapter, &info, allocator, device);
  };
  vk().CreateComputePipelines = [](auto device, auto cache, auto count, const VkComputePipelineCreateInfo* given,
                                   auto... rest) {
    VkComputePipelineCreateInfo info = *given;
    info.flags |= VK_PIPELINE_CREATE_CAPTURE_STATISTICS_BIT_KHR;
    return driver.CreateComputePipelines(device, cache, count, &info, rest...);
  };
}

uint64_t statistic(const Device& device, const Pipeline& pipeline, std::string_view name) {
  static const auto kFind = reinterpret_cast<PFN_vkGetInstanceProcAddr>(
      os::find_symbol(os::load_library("libvulkan.so.1"), "vkGetInstanceProcAddr"));
  static const auto kList = reinterpret_cast<PFN_vkGetPipelineExecutableStatisticsKHR>(
      kFind(vk().instance, "vkGetPipelineExecutableStatisticsKHR"));
  const VkPipelineExecutableInfoKHR which{VK_STRUCTURE_TYPE_PIPELINE_EXECUTABLE_INFO_KHR, nullptr, pipeline.get(), 0};
  uint32_t count = 0;
  check(kList(device.handle(), &which, &count, nullptr), "counting statistics");
  std::vector<VkPipelineExecutableStatisticKHR> all(count, {VK_STRUCTURE_TYPE_PIPELINE_EXECUTABLE_STATISTIC_KHR});
  check(kList(device.handle(), &which, &count, all.data()), "reading statistics");
  for (const VkPipelineExecutableStatisticKHR& each : all) {
    if (each.name == name) return each.value.u64;
  }
  fail("the driver does not report {}; this needs RADV", name);
}

void request_pipelines(Gpu& gpu, const std::vector<Format>& formats) {
  Tuning tuning = tuning_for(gpu.device.adapter(), {});
  tuning.largest_buffer = int64_t{1} << 31;
  for (const Format cache : {Format::F16, Format::BF16, Format::Q8_0, Format::Q4_0}) {
    const Plan plan = plan_for(cache, formats);
    const Limits limits{.sequences = 8,
                        .positions = 64,
                        .prompt_rows = 512,
                        .generated_rows = 8,
                        .outputs = 8,
                        .pages = std::vector(plan.pools.size(), 16)};
    Arenas counted(tuning);
    require_no_refusal(Layout(tuning, plan, limits, counted, &gpu.pipelines).assessment);
  }
  gpu.pipelines.build(tuning.host_threads);
}

int report(const std::vector<std::string_view>& names) {
  std::vector<Format> formats;
  for (const FormatTraits& format : all_formats()) {
    if (names.empty() || std::ranges::count(names, format.name) != 0) formats.push_back(format.format);
  }
  require(names.empty() || formats.size() == names.size(), "name weight formats, such as Q4_K, or none for all");
  const std::vector<Adapter> adapters = list_adapters();
  require(!adapters.empty(), "there is no Vulkan device");
  keep_statistics();
  Gpu gpu(adapters.front());
  request_pipelines(gpu, formats);
  int spilling = 0;
  for (const auto& [kernel, pipeline] : gpu.pipelines.all()) {
    const uint64_t spilled = statistic(gpu.device, pipeline, "Spilled VGPRs");
    const uint64_t scratch = statistic(gpu.device, pipeline, "Scratch size");
    if (spilled + scratch == 0) continue;
    ++spilling;
    fmt::print("  {} ({}): {} registers spilled, {} bytes of scratch\n", kernel.shader,
               fmt::join(kernel.constants, " "), spilled, scratch);
  }
  fmt::print("{}: {} of {} pipelines spill\n", adapters.front().description, spilling, gpu.pipelines.all().size());
  return spilling == 0 ? 0 : 1;
}

}  // namespace
}  // namespace sluice::vulkan

int main(int argc, char** argv) {
  try {
    return sluice::vulkan::report({argv + 1, argv + argc});
  } catch (const sluice::Error& error) {
    fmt::print(stderr, "{}\n", error.what());
    return 2;
  }
}
