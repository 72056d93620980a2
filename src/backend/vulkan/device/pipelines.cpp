#include "backend/vulkan/device/pipelines.h"

#include <algorithm>

#include "backend/vulkan/device/cache_file.h"
#include "backend/vulkan/device/shaders.h"
#include "base/error.h"
#include "base/thread_pool.h"

namespace sluice::vulkan {

Pipelines::Pipelines(const Device& device)
    : device_(device),
      path_(cache_file_path(device.adapter().properties)),
      texture_layout_(device),
      layout_(device.handle()),
      cache_(device.handle()) {
  const VkPushConstantRange arguments{.stageFlags = VK_SHADER_STAGE_COMPUTE_BIT, .size = kMaxArgumentBytes};
  const VkPipelineLayoutCreateInfo layout{.sType = VK_STRUCTURE_TYPE_PIPELINE_LAYOUT_CREATE_INFO,
                                          .setLayoutCount = 1,
                                          .pSetLayouts = texture_layout_.place(),
                                          .pushConstantRangeCount = 1,
                                          .pPushConstantRanges = &arguments};
  check(vk().CreatePipelineLayout(device.handle(), &layout, nullptr, layout_.place()), "making a pipeline layout");
  const std::string saved = read_cache_file(path_);
  saved_bytes_ = saved.size();
  const VkPipelineCacheCreateInfo cache{.sType = VK_STRUCTURE_TYPE_PIPELINE_CACHE_CREATE_INFO,
                                        .initialDataSize = saved.size(),
                                        .pInitialData = saved.data()};
  check(vk().CreatePipelineCache(device.handle(), &cache, nullptr, cache_.place()), "reading the pipeline cache");
}

const Pipeline* Pipelines::request(const Kernel& kernel) {
  const std::lock_guard lock(mutex_);
  if (!modules_.contains(kernel.shader)) {
    const std::span<const uint32_t> code = shader_code(kernel.shader);
    const VkShaderModuleCreateInfo info{
        .sType = VK_STRUCTURE_TYPE_SHADER_MODULE_CREATE_INFO, .codeSize = code.size_bytes(), .pCode = code.data()};
    VkShaderModule module = VK_NULL_HANDLE;
    check(vk().CreateShaderModule(device_.handle(), &info, nullptr, &module), "loading a shader");
    auto& owner = modules_.try_emplace(kernel.shader, device_.handle()).first->second;
    *owner.place() = module;
  }
  return &pipelines_.try_emplace(kernel, device_.handle()).first->second;
}

void Pipelines::build(int threads) {
  const std::lock_guard lock(mutex_);
  std::vector<decltype(pipelines_)::pointer> missing;
  for (auto& entry : pipelines_) {
    if (entry.second.get() == VK_NULL_HANDLE) missing.push_back(&entry);
  }
  if (missing.empty()) return;
  std::vector<VkResult> results(missing.size());
  ThreadPool(std::min(threads, static_cast<int>(missing.size()))).for_each(std::ssize(missing), [&](int64_t i, int) {
    results[i] = create(missing[i]->first, missing[i]->second);
  });
  save();
  const auto failed = std::ranges::find_if(results, [](VkResult result) { return result != VK_SUCCESS; });
  if (failed == results.end()) return;
  const std::string doing = fmt::format("compiling the shader {}", missing[failed - results.begin()]->first.shader);
  // A program that does without them must not fail for their sake.
  std::erase_if(pipelines_, [](const auto& entry) { return entry.second.get() == VK_NULL_HANDLE; });
  check(*failed, doing);
}

VkResult Pipelines::create(const Kernel& kernel, Pipeline& pipeline) const {
  std::vector<VkSpecializationMapEntry> entries;
  for (uint32_t id = 0; id < kernel.constants.size(); ++id) entries.push_back({id, 4 * id, 4});
  const VkSpecializationInfo constants{static_cast<uint32_t>(entries.size()), entries.data(), 4 * entries.size(),
                                       kernel.constants.data()};
  VkPipelineShaderStageRequiredSubgroupSizeCreateInfo subgroups{
      .sType = VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_REQUIRED_SUBGROUP_SIZE_CREATE_INFO,
      .requiredSubgroupSize = static_cast<uint32_t>(kernel.subgroup_size)};
  VkComputePipelineCreateInfo info{.sType = VK_STRUCTURE_TYPE_COMPUTE_PIPELINE_CREATE_INFO,
                                   .flags = VK_PIPELINE_CREATE_DISPATCH_BASE_BIT,
                                   .stage = {.sType = VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_CREATE_INFO,
                                             .stage = VK_SHADER_STAGE_COMPUTE_BIT,
                                             .module = modules_.find(kernel.shader)->second.get(),
                                             .pName = "main",
                                             .pSpecializationInfo = &constants},
                                   .layout = layout_.get()};
  if (kernel.subgroup_size != 0) {
    info.stage.pNext = &subgroups;
    info.stage.flags = VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT;
  }
  return vk().CreateComputePipelines(device_.handle(), cache_.get(), 1, &info, nullptr, pipeline.place());
}

void Pipelines::save() {
  size_t bytes = 0;
  if (vk().GetPipelineCacheData(device_.handle(), cache_.get(), &bytes, nullptr) != VK_SUCCESS) return;
  if (std::exchange(saved_bytes_, bytes) == bytes) return;
  std::string data(bytes, 0);
  if (vk().GetPipelineCacheData(device_.handle(), cache_.get(), &bytes, data.data()) != VK_SUCCESS) return;
  data.resize(bytes);
  write_cache_file(path_, data);
}

}  // namespace sluice::vulkan
