// Where a prompt resumes in a model with a window or a state.

#include "engine/rig.h"

namespace sluice::testing_engine {
namespace {

constexpr Retention kWindow{Retention::Rule::Window, 100};
constexpr Retention kState{Retention::Rule::State};

Scene scene_with(Retention retention, int host_pages) {
  return {.sizing = {.context = 1 << 15, .parallel = 1, .prompt_rows = 256},
          .options = {.cache_ram = host_pages * scripted::kPageBytes},
          .pools = {{}, retention}};
}

// Messages of one length. The one numbered `edited` has another first token.
Request conversation(int messages, int length, int edited = -1) {
  Request request{.prompt = prompt_of(messages * length), .max_tokens = 3, .top_logprobs = 2};
  for (int message = 1; message < messages; ++message) request.boundaries.push_back(message * length);
  if (edited >= 0) {
    Token& first = request.prompt[size_t{1} * edited * length];
    first = (first + 1) % kVocabulary;
  }
  return request;
}

TEST(Resume, AnEditedMessageResumesAtItsBoundaryWithTheBitsOfAColdRun) {
  for (const Retention retention : {kWindow, kState}) {
    Rig rig(scene_with(retention, 200));
    rig.run(conversation(12, 300));
    for (const int edited : {6, 11, 1}) {
      const Update update = rig.run(conversation(12, 300, edited));
      EXPECT_EQ(update.usage.cached_tokens, retention == kState ? edited * 300 / 64 * 64 : edited * 300);
      EXPECT_EQ(update.tokens, Rig(scene_with(retention, 0)).run(conversation(12, 300, edited)).tokens);
    }
  }
}

TEST(Resume, ALongReplyAndASideRequestCostNothingOfThePrompt) {
  for (const Retention retention : {kWindow, kState}) {
    for (const int host_pages : {0, 12}) {
      Rig rig(scene_with(retention, host_pages));
      rig.run({.prompt = prompt_of(1025), .max_tokens = 700});
      rig.run({.prompt = prompt_of(2000, 1), .max_tokens = 1});
      const int cached = rig.run({.prompt = prompt_of(1025), .max_tokens = 1}).usage.cached_tokens;
      EXPECT_EQ(cached, host_pages > 0 ? 1024 : 0);
    }
  }
}

TEST(Resume, ALongColdConversationGetsFewPointsAndAnEditCostsLittleMore) {
  Rig rig(scene_with(kState, 200));
  rig.run(conversation(200, 70));
  EXPECT_LT(rig.engine.metrics().cache_ram_bytes, 36 * scripted::kPageBytes);
  for (const int edited : {190, 150, 100, 50, 2}) {
    const int computed = 200 * 70 - rig.run(conversation(200, 70, edited)).usage.cached_tokens;
    EXPECT_LE(computed, (200 - edited) * 70 * 5 / 4 + kPageTokens) << edited;
  }
}

TEST(Resume, AnEditWithinALongMessageDoesNotCostAllOfIt) {
  Rig rig(scene_with(kState, 8));
  Request request{.prompt = prompt_of(12000), .max_tokens = 1};
  rig.run(request);
  request.prompt[9000] = (request.prompt[9000] + 1) % kVocabulary;
  EXPECT_EQ(rig.run(request).usage.cached_tokens, 8192);
}

TEST(Resume, AThirdQuestionAboutADocumentResumesWhereTheFirstTwoParted) {
  for (const Retention retention : {kWindow, kState}) {
    Rig rig(scene_with(retention, 40));
    std::vector<int> cached;
    for (int question = 0; question < 3; ++question) {
      Tokens prompt = prompt_of(1000);
      for (const Token token : prompt_of(1500, question)) prompt.push_back(token);
      cached.push_back(rig.run({.prompt = prompt, .max_tokens = 1}).usage.cached_tokens);
    }
    EXPECT_THAT(cached, testing::ElementsAre(0, 0, retention == kState ? 960 : 1000));
  }
}

TEST(Resume, OnlyTheSameOwnerWithTheSameMediaIsServed) {
  Rig rig;
  std::vector<Request> requests(4, {.prompt = prompt_of(129), .max_tokens = 1});
  requests[1].owner = "another";
  requests[2].media = {{.first = 0, .count = 10, .digest = {1}}};
  std::vector<int> cached;
  for (Generation& generation : rig.engine.submit(requests))
    cached.push_back(generation.take_all().usage.cached_tokens);
  EXPECT_THAT(cached, testing::ElementsAre(0, 0, 0, 128));
  EXPECT_THROW(rig.run({.prompt = prompt_of(9), .media = {{.first = 5, .count = 5}}}), Error);
}

TEST(Resume, HostMemoryIsTakenAsNeededAndWithinItsBudget) {
  for (const Retention retention : {kWindow, kState}) {
    Rig rig(scene_with(retention, 7));
    Request request = conversation(12, 300);
    request.reuse_cache = false;
    rig.run(request);
    EXPECT_EQ(rig.engine.metrics().cache_ram_bytes, 0);
    rig.run(conversation(12, 300, 0));
    EXPECT_EQ(rig.engine.metrics().cache_ram_bytes, 7 * scripted::kPageBytes);
  }
}

TEST(Resume, ASlidingLayerHoldsOnlyItsWindowAndAStep) {
  int most = 0;
  Scene scene = scene_with(kWindow, 0);
  scene.device.on_step = [&](const Step& step) {
    const sluice::Run& run = step.runs.front();
    const std::span<const PageId> table = run.page_tables[1];
    const auto held = std::ssize(table) - std::ranges::count(table, kNoPage);
    most = std::max(most, static_cast<int>(held * kPageTokens - std::ssize(run.tokens)));
  };
  scene.script = rambler();
  scene.options.draft = {DraftOptions::Source::Lookup, 4, 8};
  Rig(scene).run({.prompt = prompt_of(3000), .max_tokens = 500});
  EXPECT_LT(most, kWindow.window + 2 * kPageTokens) << "it begins and ends within a page";
}

}  // namespace
}  // namespace sluice::testing_engine
