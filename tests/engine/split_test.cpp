// Several cards: where the cuts go, and what a card that fails does to its requests.

#include <atomic>
#include <filesystem>
#include <numeric>

#include "backend/checkup/noise.h"
#include "backend/devices.h"
#include "backend/split/backend.h"
#include "engine/rig.h"
#include "plan/cutting.h"

namespace sluice::testing_engine {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::ThrowsMessage;

constexpr int kWidth = 64;

// The layers from `first_sharing` on attend to the cache of the one before them.
Plan attention_layers(int layers, int first_sharing = 1000) {
  constexpr Heads kHeads{2, 1, 32};
  checkup::Noise noise;
  PlanBuilder plan;
  const auto product = [&](Input in, int rows, LinearOptions options = {}) {
    return plan.linear(std::move(in), {{noise.matrix(plan, Format::F16, rows, kWidth)}}, options);
  };
  Value x = plan.embed(noise.table(plan, kVocabulary, kWidth));
  KvViews cache;
  for (int layer = 0; layer < layers; ++layer) {
    plan.begin_layer();
    const Input in = plan.norm(x, noise.norm(kWidth));
    if (layer < first_sharing) cache = plan.kv_cache(kHeads);
    const Queries queries = layer < first_sharing ? plan.rope_and_store(product(in, 2 * kWidth), kHeads, {}, cache)
                                                  : plan.rope_queries(product(in, kWidth), kHeads, {}, cache, {});
    x = product({plan.attention(queries)}, kWidth, {.residual = x});
    plan.end_layer();
  }
  const Value logits = product({plan.select_rows(x)}, kVocabulary);
  return std::move(plan).finish(logits);
}

TEST(Split, NoCutPartsTheUsersOfACache) {
  EXPECT_THAT(cut_points(attention_layers(4)), ElementsAre(1, 2, 3));
  EXPECT_THAT(cut_points(attention_layers(6, 4)), ElementsAre(1, 2, 3));
  EXPECT_THAT(cut_points(attention_layers(3, 1)), IsEmpty());
}

// A layer takes 1000 bytes, and the output head 3000.
class CountingCard final : public Backend {
 public:
  CountingCard(std::string name, int64_t bytes)
      : device_{.name = std::move(name),
                .free_bytes = (256 << 20) + bytes,
                .offloads = true,
                .preferred_prompt_rows = 64} {}

  const DeviceInfo& device() const override { return device_; }
  Assessment assess(const Plan& plan, const Limits& limits) const override {
    const int64_t offloaded = 500 * std::ssize(limits.offload.ops);
    return {.kernels = std::vector<KernelChoice>(plan.ops.size()),
            .memory = {.weights = 1000 * std::ssize(plan.layers) + (plan.generates() ? 3000 : 0) - offloaded,
                       .offloaded = offloaded}};
  }
  std::unique_ptr<Program> compile(const Plan& /*plan*/, const Limits& /*limits*/) override { return nullptr; }
  double measure_bandwidth() override { return 1; }

 private:
  DeviceInfo device_;
};

MemoryPlan planned(const Plan& plan, const std::vector<int64_t>& bytes, std::vector<double> shares = {}) {
  std::vector<std::unique_ptr<Backend>> cards;
  for (const int64_t each : bytes)
    cards.push_back(std::make_unique<CountingCard>(fmt::format("gpu:{}", cards.size()), each));
  return plan_memory(*split::join(std::move(cards)), plan, 512, {.cards = {.shares = std::move(shares)}});
}

TEST(Split, FillsTheCardsAlikeBeforeAnyWeightStaysInRam) {
  const Plan plan = attention_layers(21);
  const auto split = [&](const std::vector<int64_t>& bytes) {
    const MemoryPlan memory = planned(plan, bytes);
    EXPECT_TRUE(memory.fits() && memory.model.limits.offload.empty());
    return memory.model.limits.split;
  };
  EXPECT_THAT(split({24000, 24000}), ElementsAre(12, 9));
  EXPECT_THAT(split({60000, 20000}), ElementsAre(18, 3));
  EXPECT_THAT(split({5000, 13000, 6000}), ElementsAre(5, 13, 3));
  EXPECT_THAT(split({24000, 3500}), ElementsAre(21, 0));
  EXPECT_THAT(planned(plan, {24000, 24000}).summary(), HasSubstr("gpu:1 has layers 12 to 20, in 11.7 KiB of 23.4 KiB"));

  const MemoryPlan too_small = planned(plan, {11000, 11000});
  EXPECT_TRUE(too_small.fits());
  EXPECT_EQ(too_small.assessment.memory.offloaded, 2000);
}

TEST(Split, FollowsTheSharesAsNearlyAsThePlanAllows) {
  EXPECT_THAT(planned(attention_layers(20), {50000, 50000}, {3, 1}).model.limits.split, ElementsAre(15, 5));
  EXPECT_THAT(planned(attention_layers(20, 9), {50000, 50000}, {1, 1}).model.limits.split, ElementsAre(8, 12));
}

TEST(Split, ChoosesCardsAsLlamaCppsFlagsDo) {
  const auto first = [](CardChoice choice) { return first_cards("cuda:2,cuda:0,vulkan:1", choice); };
  EXPECT_EQ(first({}), "cuda:2,cuda:0,vulkan:1");
  EXPECT_EQ(first({.may_split = false}), "cuda:2");
  EXPECT_EQ(first({.may_split = false, .main = 2}), "vulkan:1");
  EXPECT_EQ(first({.shares = {1, 0, 2, 0}}), "cuda:2,vulkan:1");
  EXPECT_THAT([&] { first({.main = 3}); }, ThrowsMessage<Error>(HasSubstr("-mg 3 names no card")));
  EXPECT_THAT([&] { first({.shares = {1, 1, 1, 1}}); }, ThrowsMessage<Error>(HasSubstr("-ts has 4 shares")));
  EXPECT_THAT([&] { first({.shares = {0, 0}}); }, ThrowsMessage<Error>(HasSubstr("no card a share")));
}

// The CPU under another name. Once it has had its steps, all that it is asked fails.
class MortalCard final : public Backend {
 public:
  MortalCard(std::string name, int steps) : steps_left_(steps) { device_.name = std::move(name); }

  const DeviceInfo& device() const override { return device_; }
  Assessment assess(const Plan& plan, const Limits& limits) const override { return cpu_->assess(plan, limits); }
  std::unique_ptr<Program> compile(const Plan& plan, const Limits& limits) override {
    return std::make_unique<Mortal>(cpu_->compile(plan, limits), steps_left_);
  }
  double measure_bandwidth() override { return 1; }

 private:
  struct Mortal final : Program {
    Mortal(std::unique_ptr<Program> program, int steps) : own(std::move(program)), steps_left(steps) {}

    Program& alive() const {
      require(steps_left >= 0, "it has fallen off the bus");
      return *own;
    }
    void submit(const Step& step) override {
      alive().submit(step);
      --steps_left;
    }
    std::span<const OutputResult> collect() override { return alive().collect(); }
    void copy_page(int pool, PageId from, PageId to) override { alive().copy_page(pool, from, to); }
    float* relayed_rows(int port) override { return own->relayed_rows(port); }
    int64_t page_bytes(int pool) const override { return own->page_bytes(pool); }
    std::unique_ptr<HostBlock> make_host_block(int64_t bytes) override { return own->make_host_block(bytes); }
    Fence fence() override { return alive().fence(); }

    std::unique_ptr<Program> own;
    int steps_left;
  };

  std::unique_ptr<Backend> cpu_ = open_backend("cpu", {.threads = 1});
  DeviceInfo device_ = cpu_->device();
  int steps_left_;
};

// Three cards, of which one lasts only so many steps.
struct ThreeCards {
  ThreeCards(const Plan& plan, int mortal, int steps, const EngineOptions& options = {}) {
    std::vector<std::unique_ptr<Backend>> cards;
    for (int card = 0; card < 3; ++card)
      cards.push_back(std::make_unique<MortalCard>(fmt::format("gpu:{}", card), card == mortal ? steps : 1 << 30));
    backend = split::join(std::move(cards));
    Limits limits = limits_for(plan, {.context = 1024, .parallel = 2, .prompt_rows = 64});
    limits.split = {1, 2, 1};
    engine.emplace(*backend, Workload{&plan, limits}, options);
  }

  std::unique_ptr<Backend> backend;
  std::optional<Engine> engine;
};

std::vector<Request> two_requests() {
  std::vector<Request> requests;
  for (const int kind : {0, 1})
    requests.push_back({.prompt = prompt_of(150, kind), .max_tokens = 30, .sampler = {.seed = 3}, .top_logprobs = 2});
  return requests;
}

TEST(Split, HasTheBitsOfOneCardWithStepsLaunchedAhead) {
  const Plan plan = attention_layers(4);
  const auto cpu = open_backend("cpu", {.threads = 1});
  Engine whole(*cpu, {&plan, limits_for(plan, {.context = 1024, .prompt_rows = 256})}, {.launch_ahead = false});
  ThreeCards cards(plan, -1, 0);
  std::vector<Generation> generations = cards.engine->submit(two_requests());
  for (size_t index = 0; index < generations.size(); ++index) {
    const Update update = generations[index].take_all();
    EXPECT_EQ(update.tokens.size(), 30);
    EXPECT_EQ(update.tokens, whole.submit(two_requests()[index]).take_all().tokens);
  }
}

TEST(Split, ACardThatFailsIsNamedAndFailsEveryRequest) {
  const Plan plan = attention_layers(4);
  const std::filesystem::path folder = testing::TempDir() + fmt::format("sluice-split-{}", random_seed());
  for (int trial = 0; trial < 18; ++trial) {
    const int mortal = trial % 3;
    SCOPED_TRACE(trial);
    ThreeCards cards(plan, mortal, trial / 2, {.cache_ram = 1 << 22, .cache_dir = folder / std::to_string(trial)});
    for (Generation& generation : cards.engine->submit(two_requests())) {
      const Update update = generation.take_all();
      EXPECT_EQ(update.finish, FinishReason::Failed);
      EXPECT_THAT(update.error, testing::MatchesRegex(fmt::format("gpu:{} .layers . to .. failed: it has.*", mortal)));
    }
    EXPECT_THROW(cards.engine->submit(two_requests()), Unavailable);
  }
  std::filesystem::remove_all(folder);
}

}  // namespace
}  // namespace sluice::testing_engine
