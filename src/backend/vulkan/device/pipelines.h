#pragma once

#include <map>
#include <string>

#include "backend/vulkan/device/texture.h"

namespace sluice::vulkan {

constexpr uint32_t kMaxArgumentBytes = 128;

// A shader with its specialization constants, in the order of their ids. The first is the workgroup's size.
struct Kernel {
  std::string shader;
  std::vector<int> constants;
  int subgroup_size = 0;  // unless 0, subgroups must be full and of this size

  auto operator<=>(const Kernel&) const = default;
};

using Pipeline = Owned<VkPipeline, &Api::DestroyPipeline>;

// A device's pipelines, and the file that keeps their machine code from one run to the next.
class Pipelines {
 public:
  explicit Pipelines(const Device& device);

  VkPipelineLayout layout() const { return layout_.get(); }

  // It can be used once `build` has returned, and for as long as this lives.
  const Pipeline* request(const Kernel& kernel);
  void build(int threads);
  const std::map<Kernel, Pipeline>& all() const { return pipelines_; }

 private:
  VkResult create(const Kernel& kernel, Pipeline& pipeline) const;
  void save();

  const Device& device_;
  std::mutex mutex_;
  std::string path_;
  size_t saved_bytes_ = 0;
  TextureLayout texture_layout_;
  Owned<VkPipelineLayout, &Api::DestroyPipelineLayout> layout_;
  Owned<VkPipelineCache, &Api::DestroyPipelineCache> cache_;
  std::map<std::string, Owned<VkShaderModule, &Api::DestroyShaderModule>> modules_;
  std::map<Kernel, Pipeline> pipelines_;
};

}  // namespace sluice::vulkan
