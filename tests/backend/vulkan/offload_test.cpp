// Weights in the host's memory.

#include <numeric>

#include "backend/cpu/backend.h"
#include "backend/mixtures.h"
#include "backend/vulkan/fixture.h"

namespace sluice::vulkan {
namespace {

using namespace test;
using enum Format;
using Worker = Offload::Worker;

constexpr int kRows = 40;

int experts_index(const Plan& plan) {
  const auto is_experts = [](const Op& op) { return std::holds_alternative<Experts>(op); };
  return static_cast<int>(std::ranges::find_if(plan.ops, is_experts) - plan.ops.begin());
}

Room room_with(const Offload& offload) { return {.prompt_rows = kRows, .generated_rows = kRows, .offload = offload}; }

void expect_same_bits(Driver&& one, Driver&& other) {
  for (const auto& [role, rows] : {std::pair{Role::Prompt, kRows}, {Role::Generated, 1}, {Role::Generated, kRows}}) {
    one.seek(0, 0);
    other.seek(0, 0);
    EXPECT_TRUE(same_bits(other.run(role, {{0, rows}}), one.run(role, {{0, rows}}))) << rows << " rows";
  }
}

TEST_F(Vulkan, ReadsDenseWeightsOverTheBusWithTheSameBits) {
  PlanBuilder builder;
  const Value x = builder.embed(random.matrix(Q8_0, kRows, 64));
  const Plan plan = show(builder, builder.linear({x}, {{random.matrix(Q8_0, 24, 64)}, {random.matrix(F16, 9, 64)}}));
  const Offload offload{.ops = {0, 1}};
  const Limits limits{.positions = kPageTokens, .prompt_rows = kRows, .offload = offload};
  const MemoryUse use = assess_program(tuning, plan, limits).memory;
  EXPECT_EQ(use.weights, 0);
  EXPECT_GE(use.offloaded, (kRows + 24) * 68 + 9 * 128);
  expect_same_bits(drive(plan, distinct_texts({kRows}), room_with({})),
                   drive(plan, distinct_texts({kRows}), room_with(offload)));
}

const Mixture kMixture{.gate = Q8_0, .width = 64, .hidden = 32, .count = 16, .routing = {.used = 4}, .biases = true};

TEST_F(Vulkan, ReadsExpertsOverTheBusWithTheSameBits) {
  const Plan plan = experts_plan(random, kMixture, kRows);
  std::vector<int> all(kMixture.count);
  std::iota(all.begin(), all.end(), 0);
  for (const std::vector<int>& missing : {all, {0, 3, 4, 5, 15}}) {
    const Offload offload{.experts = {{experts_index(plan), missing}}, .worker = Worker::Gpu};
    expect_same_bits(drive(plan, distinct_texts({kRows}), room_with({})),
                     drive(plan, distinct_texts({kRows}), room_with(offload)));
  }
}

TEST_F(Vulkan, LeavesMissingExpertsToTheCpuWithTheSameBitsInAnyBatch) {
  gpu->make_host_products = cpu::products_maker({});
  const Plan plan = experts_plan(random, kMixture, kRows);
  const Offload offload{.experts = {{experts_index(plan), {0, 1, 3, 4, 5, 9, 15}}}, .worker = Worker::Cpu};
  TunedBackend backend(*gpu, tuning);
  Driver driver(backend, {.int8_activations = true, .half_products = true}, plan, distinct_texts({kRows}),
                room_with(offload));
  std::vector<Logits> alone(kRows);
  std::ranges::generate(alone, [&] { return driver.run(Role::Generated, {{0, 1}}).at(0); });
  EXPECT_TRUE(driver.right(alone));
  for (const int rows : {3, kRows}) {
    driver.seek(0, 0);
    EXPECT_TRUE(same_bits(driver.run(Role::Generated, {{0, rows}}), alone)) << rows << " rows";
  }
  driver.seek(0, 0);
  EXPECT_TRUE(driver.right(driver.run(Role::Prompt, {{0, kRows}})));
}

TEST_F(Vulkan, MovesExpertsInDemandToTheDeviceAndCountsThem) {
  std::vector<float> logits = spaced_logits(random, kRows, kMixture.count);
  for (auto row = logits.begin(); row != logits.end(); row += kMixture.count) row[12] = 3;
  const Plan plan = experts_plan(random, kMixture, logits);
  ExpertUsage usage;
  static int copies = 0;
  {
    Driver resident = drive(plan, distinct_texts({kRows}), room_with({}));
    Driver adapting = drive(plan, distinct_texts({kRows}),
                            room_with({.experts = {{experts_index(plan), {2, 3, 4, 5, 6, 7, 9, 11, 12, 13}}},
                                       .worker = Worker::Gpu,
                                       .adapts = true,
                                       .on_usage = [&](const ExpertUsage& counts) { usage = counts; }}));
    vk().CmdCopyBuffer = [](auto... arguments) { ++copies, driver_api.CmdCopyBuffer(arguments...); };
    for (int step = 0; step < kRows; ++step)
      EXPECT_TRUE(same_bits(adapting.run(Role::Generated, {{0, 1}}), resident.run(Role::Generated, {{0, 1}})));
    EXPECT_GE(copies, 2) << "an expert has two matrices on the device";
    expect_same_bits(std::move(resident), std::move(adapting));
  }
  ASSERT_EQ(usage.size(), 1);
  EXPECT_EQ(usage[0].at(12), 2 * kRows + 1);
  EXPECT_EQ(std::accumulate(usage[0].begin(), usage[0].end(), int64_t{0}), 4 * usage[0][12]);
}

}  // namespace
}  // namespace sluice::vulkan
