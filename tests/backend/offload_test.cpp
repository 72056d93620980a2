// Weights in the host's memory, and the stages of the portable expert kernel.

#include <gmock/gmock.h>

#include <algorithm>
#include <numeric>

#include "backend/cuda/settings.h"
#include "backend/devices.h"
#include "backend/mixtures.h"
#include "base/arithmetic.h"

namespace sluice::test {
namespace {

using enum Format;
using Worker = Offload::Worker;

constexpr int kRows = 130;
const Room kAsIfSplit{.offload = {.as_if_split = true}};
const std::vector<Mixture> kMixtures = {
    {.gate = IQ3_XXS, .down = IQ4_NL, .count = 16, .routing = {.used = 4}},
    {.gate = Q5_K, .up = Q6_K, .down = BF16, .hidden = 32, .count = 16, .biases = true}};

int experts_index(const Plan& plan) {
  return static_cast<int>(
      std::ranges::find_if(plan.ops, [](const Op& op) { return std::holds_alternative<Experts>(op); }) -
      plan.ops.begin());
}

// Prompts that are too short to stream and long enough, and generated steps with and without padding.
std::vector<std::vector<Logits>> run_steps(Driver& driver) {
  std::vector<std::vector<Logits>> steps;
  for (const auto& [role, rows] : {std::pair{Role::Prompt, kRows},
                                   {Role::Prompt, 2},
                                   {Role::Generated, 1},
                                   {Role::Generated, 3},
                                   {Role::Generated, 9},
                                   {Role::Prompt, 70}}) {
    driver.seek(0, 0);
    if (role == Role::Prompt) driver.run(role, {{0, rows}}, Keep::None);
    driver.seek(0, 0);
    steps.push_back(driver.run(role, {{0, rows}}));
  }
  return steps;
}

void expect_same_bits(Driver&& one, Driver&& other) {
  const auto expected = run_steps(one);
  const auto got = run_steps(other);
  for (size_t step = 0; step < got.size(); ++step) EXPECT_TRUE(same_bits(got[step], expected[step])) << "step " << step;
}

#define NEEDS_OFFLOADING() \
  if (!GetParam().device.starts_with("cuda")) GTEST_SKIP() << "only CUDA shares its arithmetic with the CPU"

std::unique_ptr<Backend> without_pinning(const Variant& variant) {
  BackendOptions options = variant.options;
  options.disable(cuda::Feature::Pinning);
  return open_backend(variant.device, options);
}

reference::Rounding int8_experts(const Variant& variant) {
  reference::Rounding rounding = variant.rounding;
  rounding.int8_experts = true;
  return rounding;
}

Offload dense_from(const Plan& plan, int first, Worker worker) {
  Offload offload{.worker = worker};
  for (int index = first; index < std::ssize(plan.ops); ++index) {
    const Op& op = plan.ops[index];
    if (std::holds_alternative<Embed>(op) || std::holds_alternative<Linear>(op) ||
        std::holds_alternative<GatedLinear>(op))
      offload.ops.push_back(index);
  }
  return offload;
}

TEST_P(Ops, DenseWeightsThatTheGpuReadsOverTheBusChangeNoBit) {
  NEEDS_OFFLOADING();
  for (const Format format : {Q4_K, BF16}) {
    const Plan plan = tiny_model(random, {.weights = format});
    const Texts texts{random.tokens(kRows, TinyModel::kVocabulary)};
    for (const int first : {0, 6})
      expect_same_bits(drive(plan, texts), drive(plan, texts, {.offload = dense_from(plan, first, Worker::Gpu)}));
  }
}

TEST_P(Ops, DenseWeightsInHostMemoryHaveTheSameBitsHoweverTheyAreShared) {
  NEEDS_OFFLOADING();
  const std::unique_ptr<Backend> unpinned = without_pinning(GetParam());
  reference::Rounding rounding = GetParam().rounding;
  rounding.int8_activations = true;
  for (const Format format : {Q4_K, BF16}) {
    const Plan plan = tiny_model(random, {.weights = format});
    const Texts texts{random.tokens(kRows, TinyModel::kVocabulary)};
    const auto on = [&](Backend& device, Worker worker) {
      return Driver(device, rounding, plan, texts, {.offload = dense_from(plan, 0, worker)});
    };
    expect_same_bits(on(backend(), Worker::Faster), on(backend(), Worker::Cpu));
    expect_same_bits(on(backend(), Worker::Faster), on(*unpinned, Worker::Faster));
    Driver shared = on(backend(), Worker::Faster);
    EXPECT_TRUE(shared.right(shared.run(Role::Generated, {{0, 3}})));
  }
}

TEST_P(Ops, ExpertsHaveTheSameBitsWhereverTheyLieAndWhoeverComputes) {
  NEEDS_OFFLOADING();
  const std::unique_ptr<Backend> unpinned = without_pinning(GetParam());
  for (const Mixture& mixture : kMixtures) {
    SCOPED_TRACE(mixture.name());
    const Plan plan = layer_plan(random, mixture, kRows);
    const Texts texts = distinct_texts({kRows});
    std::vector<int> all(mixture.count);
    std::iota(all.begin(), all.end(), 0);
    for (const std::vector<int>& missing : {all, {0, 3, 4, 5, 9, 10, 15}}) {
      Offload offload{.experts = {{experts_index(plan), missing}}, .adapts = true};
      expect_same_bits(drive(plan, texts, kAsIfSplit), Driver(*unpinned, {}, plan, texts, {.offload = offload}));
      for (const Worker worker : {Worker::Faster, Worker::Cpu, Worker::Gpu}) {
        offload.worker = worker;
        expect_same_bits(drive(plan, texts, kAsIfSplit), drive(plan, texts, {.offload = offload}));
      }
    }
  }
}

TEST_P(Ops, TheSharedArithmeticIsRightInOddShapes) {
  NEEDS_OFFLOADING();
  for (const Mixture& mixture :
       {kMixtures.back(), Mixture{.gate = Q4_0, .width = 96, .hidden = 160, .count = 20, .routing = {.used = 17}},
        Mixture{.gate = F32, .width = 72, .hidden = 20, .norm = false, .residual = false},
        Mixture{.gate = Q2_0, .width = 2816, .hidden = 64, .count = 2, .routing = {.used = 1}}}) {
    SCOPED_TRACE(mixture.name());
    const Plan plan = experts_plan(random, mixture, 12);
    Driver driver(backend(), int8_experts(GetParam()), plan, distinct_texts({12}), kAsIfSplit);
    for (const int rows : {1, 2, 9}) EXPECT_TRUE(driver.right(driver.run(Role::Generated, {{0, rows}})));
  }
}

TEST_P(Ops, TheCpuMatchesTheGpuInEveryFormat) {
  NEEDS_OFFLOADING();
  for (const FormatTraits& format : all_formats()) {
    const Mixture mixture{.gate = format.format,
                          .width = round_up(1300, format.block_weights),
                          .hidden = round_up(280, format.block_weights),
                          .count = 3};
    SCOPED_TRACE(mixture.name());
    const Plan plan = experts_plan(random, mixture, 9);
    Driver resident(backend(), int8_experts(GetParam()), plan, distinct_texts({9}), kAsIfSplit);
    const std::vector<Logits> expected = resident.run(Role::Generated, {{0, 9}});
    EXPECT_TRUE(resident.right({expected.back()}));
    for (const Worker worker : {Worker::Cpu, Worker::Gpu}) {
      Driver split =
          drive(plan, distinct_texts({9}), {.offload = {.experts = {{experts_index(plan), {0, 2}}}, .worker = worker}});
      for (const int rows : {1, 2, 6}) EXPECT_TRUE(same_bits(split.run(Role::Generated, {{0, rows}}), expected));
    }
  }
}

TEST_P(Ops, ExpertsInDemandMoveToTheDeviceAndAreCounted) {
  NEEDS_OFFLOADING();
  const Mixture mixture{.count = 16};
  std::vector<float> logits = spaced_logits(random, kRows, mixture.count);
  for (auto row = logits.begin(); row != logits.end(); row += mixture.count) row[12] = 3;
  const Plan plan = experts_plan(random, mixture, logits);
  ExpertUsage usage;
  {
    Driver resident = drive(plan, distinct_texts({kRows}), kAsIfSplit);
    Driver adapting = drive(plan, distinct_texts({kRows}),
                            {.offload = {.experts = {{experts_index(plan), {2, 3, 4, 5, 6, 7, 9, 11, 12, 13}}},
                                         .adapts = true,
                                         .on_usage = [&](const ExpertUsage& counts) { usage = counts; }}});
    for (int step = 0; step < 40; ++step) {
      EXPECT_TRUE(same_bits(adapting.run(Role::Generated, {{0, 3}}), resident.run(Role::Generated, {{0, 3}})));
    }
    expect_same_bits(std::move(resident), std::move(adapting));
  }
  ASSERT_EQ(usage.size(), 1);
  EXPECT_EQ(usage[0].at(12), 40 * 3 + 1 + 3 + 9);
  EXPECT_EQ(std::accumulate(usage[0].begin(), usage[0].end(), int64_t{0}), 2 * usage[0][12]);
}

TEST_P(Ops, ExpertStagesChangeNoBit) {
  if (!GetParam().rounding.narrow_prompts) GTEST_SKIP() << "only the portable CUDA kernel has stages";
  BackendOptions options = GetParam().options;
  options.set(cuda::kExpertStages, "2");
  const std::unique_ptr<Backend> two = open_backend(GetParam().device, options);
  const Plan plan = layer_plan(random, kMixtures.front(), kRows);
  expect_same_bits(drive(plan, distinct_texts({kRows})), Driver(*two, {}, plan, distinct_texts({kRows})));
}

TEST(ExpertStages, TheSm86PolicyIsForTwoPairsOnThatCardAlone) {
  for (const Format gate : {IQ3_S, IQ3_XXS, IQ2_S, Q4_K}) {
    for (const Format down : {IQ4_NL, Q6_K}) {
      EXPECT_EQ(cuda::expert_stages("4", 86, gate, down), 4);
      EXPECT_EQ(cuda::expert_stages("2", 89, gate, down), 2);
      EXPECT_EQ(cuda::expert_stages("sm86", 89, gate, down), 4);
    }
    EXPECT_EQ(cuda::expert_stages("sm86", 86, gate, Q6_K), 4);
  }
  EXPECT_EQ(cuda::expert_stages("sm86", 86, IQ3_S, IQ4_NL), 2);
  EXPECT_EQ(cuda::expert_stages("sm86", 86, IQ3_XXS, IQ4_NL), 2);
  EXPECT_EQ(cuda::expert_stages("sm86", 86, IQ2_S, IQ4_NL), 4);
}

}  // namespace
}  // namespace sluice::test
