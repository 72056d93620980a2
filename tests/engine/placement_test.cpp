#include "engine/placement.h"

#include <gmock/gmock.h>

#include <fstream>

#include "base/error.h"
#include "checkpoint/files.h"
#include "engine/expert_profile.h"
#include "engine/memory_plan.h"

namespace sluice {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::Pair;
using ::testing::SizeIs;
using ::testing::ThrowsMessage;

// Op 0 is the embedding. Layer l has a product, op 2l + 1, and then four experts. Op 7 is the head.
Plan three_layers(bool tied = false) {
  static const std::array<std::byte, 2> kBytes{};
  Plan plan{.passes = {{.ops = {0, 9}}}, .layers = {{1, 3}, {3, 5}, {5, 7}}, .values = {{.width = 8}}, .pools = {{}}};
  plan.ops.emplace_back(Embed{{.name = "token_embd.weight", .data = &kBytes[0]}});
  for (int layer = 0; layer < 3; ++layer) {
    plan.ops.emplace_back(Linear{.parts = {{{.name = fmt::format("blk.{}.attn_q.weight", layer)}}}});
    plan.ops.emplace_back(
        Experts{.up = {std::vector<Weight>(4, {.name = fmt::format("model.layers.{}.mlp.experts.9.w1", layer)})}});
  }
  plan.ops.emplace_back(Linear{.parts = {{{.name = "output.weight", .data = &kBytes[tied ? 0 : 1]}}}});
  plan.ops.emplace_back(Sample{{0}});
  return plan;
}

Offload asked(Placement placement) { return OffloadOrder(three_layers(), std::move(placement)).as_asked(); }

TEST(Placement, FollowsLlamaCppsFlags) {
  EXPECT_TRUE(asked({}).empty());
  EXPECT_TRUE(asked({.gpu_layers = 99}).empty());
  EXPECT_THAT(asked({.gpu_layers = 2}).ops, ElementsAre(1));
  EXPECT_THAT(asked({.gpu_layers = 2}).experts, ElementsAre(Pair(2, ElementsAre(0, 1, 2, 3))));
  EXPECT_THAT(asked({.gpu_layers = 0}).ops, ElementsAre(0, 1, 3, 5, 7));
  const Offload two_layers = asked({.gpu_layers = 99, .host_expert_layers = 2});
  EXPECT_THAT(two_layers.ops, IsEmpty());
  EXPECT_THAT(two_layers.experts, ElementsAre(Pair(2, SizeIs(4)), Pair(4, SizeIs(4))));
  EXPECT_EQ(describe_offload(three_layers(), two_layers), "8 of 12 experts");
}

TEST(Placement, SpreadsResidentExpertsEvenlyOrByTheProfile) {
  const auto last_three = ElementsAre(1, 2, 3);
  EXPECT_THAT(asked({.resident_percent = 25}).experts,
              ElementsAre(Pair(2, last_three), Pair(4, last_three), Pair(6, last_three)));
  EXPECT_THAT(asked({.resident_percent = 75, .profile = {{9, 1, 9, 2}, {9, 9, 9, 9}, {0, 9, 9, 9}}}).experts,
              ElementsAre(Pair(2, ElementsAre(1, 3)), Pair(6, ElementsAre(0))));
  EXPECT_THAT([] { asked({.profile = {{1, 2, 3, 4}}}); }, ThrowsMessage<Error>(HasSubstr("another model")));
}

TEST(Placement, KeepsATableThatIsAlsoTheHead) {
  EXPECT_THAT(OffloadOrder(three_layers(), {}).first(1).ops, ElementsAre(0));
  EXPECT_THAT(OffloadOrder(three_layers(true), {}).first(15).ops, ElementsAre(1, 3, 5));
}

// A matrix or an expert takes 1000 bytes, a page 10, and the driver 500.
class CountingBackend final : public Backend {
 public:
  const DeviceInfo& device() const override { return device_; }
  Assessment assess(const Plan& /*plan*/, const Limits& limits) const override {
    int64_t offloaded = std::ssize(limits.offload.ops);
    for (const auto& [op, experts] : limits.offload.experts) offloaded += std::ssize(experts);
    return {.memory = {.weights = 1000 * (17 - offloaded),
                       .cache = int64_t{10} * limits.pages.at(0),
                       .offloaded = 1000 * offloaded}};
  }
  std::unique_ptr<Program> compile(const Plan& /*plan*/, const Limits& /*limits*/) override { return nullptr; }
  double measure_bandwidth() override { return 0; }

 private:
  DeviceInfo device_{.name = "gpu",
                     .free_bytes = int64_t{1} << 32,
                     .driver_bytes = 500,
                     .offloads = true,
                     .preferred_prompt_rows = 64};
};

TEST(Placement, OffloadsAsLittleAsMakesRoomForAUsefulContext) {
  const Plan plan = three_layers();
  const auto fitted = [&](Sizing sizing) { return plan_memory(CountingBackend(), plan, 1 << 17, std::move(sizing)); };
  const auto outcome = [&](int64_t cap, int context = 0) {
    const MemoryPlan memory = fitted({.context = context, .memory_cap = cap});
    memory.require_runnable();
    return std::pair(memory.context, describe_offload(plan, memory.model.limits.offload));
  };
  EXPECT_THAT(outcome(0), Pair(1 << 17, ""));
  EXPECT_THAT(outcome(17000 + 500 + 6000), Pair(600 * 64, ""));
  EXPECT_THAT(outcome(12000 + 500 + 5120), Pair(32768, "embeddings, 4 of 12 experts"));
  EXPECT_THAT(outcome(12000 + 500 + 5119), Pair(32768, "embeddings, 5 of 12 experts"));
  EXPECT_THAT(outcome(2000 + 500 + 10, 64), Pair(64, "embeddings, 12 of 12 experts, 2 dense products"));
  EXPECT_THAT(outcome(500 + 100), Pair(640, "embeddings, 12 of 12 experts, 4 dense products"));
  EXPECT_THAT(fitted({.memory_cap = 17000, .placement = {.gpu_layers = 99}}).model.limits.offload.ops, ElementsAre(0));
  EXPECT_THAT([&] { outcome(550); }, ThrowsMessage<Error>(HasSubstr("+ driver 500 B = 580 B, with 550 B available")));
  EXPECT_THAT([&] { fitted({.memory_cap = 16000, .placement = {.gpu_layers = 99}}).require_runnable(); },
              ThrowsMessage<Error>(HasSubstr("without -ngl")));
}

TEST(ExpertProfile, ReadsWhatWasWrittenAndNamesWhatIsWrong) {
  const testing::TempFolder folder;
  const std::filesystem::path path = folder.path() / "expert profile";
  const ExpertUsage usage{{0, int64_t{1} << 40, 3}, {7}};
  write_expert_profile(path, usage);
  EXPECT_EQ(read_expert_profile(path), usage);
  const auto read = [&](const char* text) {
    std::ofstream(path) << text;
    return read_expert_profile(path);
  };
  EXPECT_EQ(read("\xef\xbb\xbfsluice expert profile 1\r\n1 2 \r\n\r\n3 4"), (ExpertUsage{{1, 2}, {3, 4}}));
  for (const auto& [text, cause] : {std::pair{"GGUF", "not an expert profile"},
                                    {"sluice expert profile 2\n1", "version 2"},
                                    {"sluice expert profile 1\n1 x", "other than a count"},
                                    {"sluice expert profile 1\n", "no counts"}}) {
    EXPECT_THAT(std::bind_front(read, text), ThrowsMessage<Error>(HasSubstr(cause)));
  }
  EXPECT_THAT([&] { write_expert_profile(path / "nowhere", usage); }, ThrowsMessage<Error>(HasSubstr("cannot write")));
}

}  // namespace
}  // namespace sluice
