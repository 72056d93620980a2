#pragma once

#include "backend/harness.h"
#include "backend/vulkan/program.h"
#include "base/error.h"

namespace sluice::vulkan {

using test::Driver;
using test::Room;
using test::Texts;

// Compiles with a tuning that a test has changed.
class TunedBackend final : public Backend {
 public:
  TunedBackend(Gpu& gpu, const Tuning& tuning) : gpu_(gpu), tuning_(tuning) {}

  const DeviceInfo& device() const override { return info_; }
  Assessment assess(const Plan& plan, const Limits& limits) const override {
    return assess_program(tuning_, plan, limits);
  }
  std::unique_ptr<Program> compile(const Plan& plan, const Limits& limits) override {
    return compile_program(gpu_, tuning_, plan, limits);
  }
  double measure_bandwidth() override { return 0; }

 private:
  Gpu& gpu_;
  Tuning tuning_;
  DeviceInfo info_;
};

inline Api driver_api;  // as it was before a test replaced any of it

class Vulkan : public testing::Test {
 protected:
  void SetUp() override {
    try {
      const std::vector<Adapter> adapters = list_adapters();
      require(!adapters.empty() && adapters.front().problem.empty(), "there is no usable Vulkan device");
      gpu.emplace(adapters.front());
    } catch (const Error& error) {
      GTEST_SKIP() << error.what();
    }
    driver_api = vk();
    tuning = tuning_for(gpu->device.adapter(), {});
  }
  void TearDown() override {
    if (gpu) vk() = driver_api;
  }

  void tune_as_for_a_gpu() {
    const Tuning usual;
    tuning.frugal = usual.frugal;
    tuning.most_slices = usual.most_slices;
    tuning.fixes_shapes = usual.fixes_shapes;
  }
  Driver drive(const Plan& plan, const Texts& texts, Room room = {.prompt_rows = 140, .generated_rows = 8}) {
    TunedBackend backend(*gpu, tuning);
    const bool rounds_prompts = tuning.integer_dots && tuning.half_operands && !tuning.coopmat;
    return {backend, {.half_products = true, .float_angles = true, .byte_prompts = rounds_prompts}, plan, texts, room};
  }
  static Plan show(PlanBuilder& plan, Value value) {
    const Value rows = plan.select_rows(value);
    return std::move(plan).finish(rows);
  }

  // One product and attention.
  Plan layer(Heads heads = {2, 1, 32}, Format cache = Format::F16, Retention retention = {}) {
    PlanBuilder plan(cache, cache);
    const Value qkv =
        plan.linear({plan.embed(random.table(300, 64))},
                    {{random.matrix(Format::F16, (heads.queries + 2 * heads.kv) * heads.size, 64, 1.5F)}});
    const Queries queries = plan.rope_and_store(qkv, heads, test::make_rope(16), plan.kv_cache(heads, retention));
    return show(plan, plan.attention(queries));
  }

  std::optional<Gpu> gpu;
  Tuning tuning;
  reference::RandomWeights random;
};

}  // namespace sluice::vulkan
