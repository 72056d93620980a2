#pragma once

#include <optional>

#include "backend/vulkan/lowering.h"
#include "backend/vulkan/ngram_tables.h"

namespace sluice::vulkan {

// All of a program's memory.
struct Arenas {
  Arena weights;
  Arena textures;
  Arena cache;
  Arena workspace;
  Arena host;
  Arena offloaded;  // weights in the host's memory

  // These only count.
  explicit Arenas(const Tuning& tuning);
  Arenas(Device& device, const Arenas& counted);

  int64_t weight_bytes() const { return weights.used() + textures.used(); }
};

// A plan laid out in memory, with a stage for each op.
struct Layout {
  WeightStore weights;
  PagedCache cache;
  Mailbox mailbox;
  NgramTables ngrams;
  ExpertTraffic traffic;
  std::optional<CpuExperts> cpu_experts;
  PerScratch<Address> scratch{};
  const Pipeline* begin_step = nullptr;
  std::vector<Stage> stages;
  std::vector<BufferSizes> buffer_sizes;  // one an op
  Assessment assessment;                  // without the memory

  // Without pipelines and an uploader, it only counts.
  Layout(const Tuning& tuning, const Plan& plan, const Limits& limits, Arenas& arenas, Pipelines* pipelines = nullptr,
         Uploader* uploader = nullptr);

 private:
  void place_buffers(Lowering& lowering);
};

// Lays the plan out in arenas that only count.
Assessment assess_layout(Arenas& arenas, const Tuning& tuning, const Plan& plan, const Limits& limits);

}  // namespace sluice::vulkan
