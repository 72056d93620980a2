// Weights in the host's memory, and the stages of the portable expert kernel.

#include <gmock/gmock.h>

#include <algorithm>
#include <numeric>

#include "backend/common/expert_demand.h"
#include "backend/cpu/backend.h"
#include "backend/cuda/settings.h"
#include "backend/devices.h"
#include "backend/mixtures.h"

namespace sluice::test {
namespace {

using enum Format;
using testing::ElementsAre;
using testing::IsEmpty;

constexpr int kRows = 130;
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
  if (!backend().device().offloads) GTEST_SKIP() << "this device keeps all weights in one memory"

TEST_P(Ops, DenseWeightsInHostMemoryChangeNoBit) {
  NEEDS_OFFLOADING();
  for (const Format format : {Q4_K, BF16}) {
    const Plan plan = tiny_model(random, {.weights = format});
    const Texts texts{random.tokens(kRows, TinyModel::kVocabulary)};
    for (const int first : {0, 6}) {
      Offload offload;
      for (int index = first; index < std::ssize(plan.ops); ++index) {
        const Op& op = plan.ops[index];
        if (std::holds_alternative<Embed>(op) || std::holds_alternative<Linear>(op) ||
            std::holds_alternative<GatedLinear>(op))
          offload.ops.push_back(index);
      }
      expect_same_bits(drive(plan, texts), drive(plan, texts, {.offload = offload}));
    }
  }
}

TEST_P(Ops, ExpertsReadOverTheBusChangeNoBit) {
  NEEDS_OFFLOADING();
  for (const Mixture& mixture : kMixtures) {
    SCOPED_TRACE(mixture.name());
    const Plan plan = layer_plan(random, mixture, kRows);
    std::vector<int> all(mixture.count);
    std::iota(all.begin(), all.end(), 0);
    for (const std::vector<int>& missing : {all, {0, 3, 4, 5, 15}}) {
      const Offload offload{.experts = {{experts_index(plan), missing}}, .worker = Offload::Worker::Gpu};
      expect_same_bits(drive(plan, distinct_texts({kRows})),
                       drive(plan, distinct_texts({kRows}), {.offload = offload}));
    }
  }
}

TEST_P(Ops, TheCpuComputesMissingExpertsWithTheSameBitsInAnyBatch) {
  NEEDS_OFFLOADING();
  reference::Rounding rounding = GetParam().rounding;
  rounding.int8_experts = true;
  for (const Mixture& mixture : kMixtures) {
    SCOPED_TRACE(mixture.name());
    const Plan plan = layer_plan(random, mixture, kRows);
    const Offload offload{.experts = {{experts_index(plan), {0, 1, 3, 4, 5, 9, 15}}}, .worker = Offload::Worker::Cpu};
    Driver driver(backend(), rounding, plan, distinct_texts({kRows}), {.offload = offload});
    std::vector<Logits> alone(70);
    std::ranges::generate(alone, [&] { return driver.run(Role::Generated, {{0, 1}}).at(0); });
    EXPECT_TRUE(driver.right(alone));
    for (const int rows : {3, 70}) {
      driver.seek(0, 0);
      EXPECT_TRUE(same_bits(driver.run(Role::Generated, {{0, rows}}), alone)) << rows << " rows";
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
    Driver resident = drive(plan, distinct_texts({kRows}));
    Driver adapting = drive(plan, distinct_texts({kRows}),
                            {.offload = {.experts = {{experts_index(plan), {2, 3, 4, 5, 6, 7, 9, 11, 12, 13}}},
                                         .worker = Offload::Worker::Gpu,
                                         .adapts = true,
                                         .on_usage = [&](const ExpertUsage& counts) { usage = counts; }}});
    for (int step = 0; step < 40; ++step) {
      EXPECT_TRUE(same_bits(adapting.run(Role::Generated, {{0, 3}}), resident.run(Role::Generated, {{0, 3}})));
    }
    expect_same_bits(std::move(resident), std::move(adapting));
  }
  ASSERT_EQ(usage.size(), 1);
  EXPECT_EQ(usage[0].at(12), 40 * 3 + 1 + 9);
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

TEST(ExpertDemand, MovesOnlyForAClearGain) {
  using Counts = std::vector<uint32_t>;
  ExpertDemand demand(5);
  EXPECT_THAT(demand.update(Counts{10, 9, 11, 12, 10}, {1, 0}).leaving, IsEmpty());
  const ExpertDemand::Exchange exchange = demand.update(Counts{50, 0, 0, 30, 40}, {1, 0});
  EXPECT_THAT(exchange.leaving, ElementsAre(1));
  EXPECT_THAT(exchange.arriving, ElementsAre(4));
  EXPECT_THAT(demand.update(Counts{9, 9, 9, 9, 9}, {}).arriving, IsEmpty());
}

// With one route of weight 1 and no residual, the op's result is a visit's.
TEST(HostExperts, GiveWhatTheCpuBackEndGives) {
  reference::RandomWeights random;
  const Mixture mixture{.down = Q8_0, .routing = {.used = 1, .renormalize = true}, .biases = true, .residual = false};
  const std::vector<int> chosen{6, 1, 6, 4};
  std::vector<float> logits(chosen.size() * mixture.count);
  for (size_t row = 0; row < chosen.size(); ++row) logits[row * mixture.count + chosen[row]] = 1;
  const Plan plan = experts_plan(random, mixture, logits);
  const std::unique_ptr<Backend> backend = cpu::open({});
  const std::vector<Logits> expected = Driver(*backend, {}, plan, distinct_texts({4})).run(Role::Generated, {{0, 4}});

  std::vector<Logits> got = expected;
  std::vector<HostExperts::Visit> visits;
  for (int row = 0; row < std::ssize(chosen); ++row) {
    std::ranges::fill(got[row].values, 0);
    const std::byte* in = std::get<Embed>(plan.ops.front()).table.row(row);
    visits.push_back({chosen[row], reinterpret_cast<const float*>(in), got[row].values.data()});
  }
  cpu::experts_loader({})(plan, {{experts_index(plan), {1, 4, 6, 7}}}, 8)->run(experts_index(plan), visits);
  EXPECT_TRUE(same_bits(got, expected));
}

}  // namespace
}  // namespace sluice::test
