// Conversations come back from RAM, from disk and after a sleep, with the bits of a cold run.

#include <atomic>
#include <filesystem>
#include <thread>

#include "checkpoint/files.h"
#include "engine/rig.h"
#include "engine/scheduler.h"

namespace sluice::testing_engine {
namespace {

using sluice::testing::TempFolder;

const std::vector<std::vector<Retention>> kPlans{
    {{}}, {{}, {Retention::Rule::Window, 100}}, {{}, {Retention::Rule::State}}};

// The device has room for one of these prompts.
Request prompt(int kind) { return {.prompt = prompt_of(1000, kind), .max_tokens = 5, .top_logprobs = 2}; }

Scene scene_with(const std::vector<Retention>& pools, int ram_pages, const std::filesystem::path& folder = {}) {
  return {.sizing = {.context = 1024, .parallel = 1, .prompt_rows = 128},
          .options = {.cache_ram = ram_pages * scripted::kPageBytes,
                      .cache_dir = folder,
                      .longest_disk_wait = std::chrono::seconds(60)},
          .pools = pools};
}

// Checks the bits.
Usage ask(Engine& engine, const std::vector<Retention>& pools, const Request& request) {
  const Update update = engine.submit(request).take_all();
  EXPECT_EQ(update.error, "");
  EXPECT_EQ(update.tokens, Rig(scene_with(pools, 0)).run(request).tokens);
  return update.usage;
}

TEST(Tiers, ASideRequestCostsNothingWithEitherTier) {
  for (const std::vector<Retention>& pools : kPlans) {
    const TempFolder folder;
    for (const bool on_disk : {false, true}) {
      Rig rig(on_disk ? scene_with(pools, 0, folder.path()) : scene_with(pools, 32));
      for (const int kind : {0, 1}) EXPECT_EQ(ask(rig.engine, pools, prompt(kind)).cached_tokens, 0);
      for (const int kind : {0, 1}) {
        const Usage usage = ask(rig.engine, pools, prompt(kind));
        EXPECT_GE(usage.cached_tokens, 960);
        EXPECT_EQ(on_disk ? usage.disk_tokens : usage.ram_tokens, usage.cached_tokens);
      }
      EXPECT_LE(rig.engine.metrics().cache_ram_bytes, on_disk ? 0 : 32 * scripted::kPageBytes);
    }
  }
}

TEST(Tiers, ADiskThatFallsBehindGetsEveryPageBeforeTheEngineEnds) {
  for (const std::vector<Retention>& pools : kPlans) {
    const TempFolder folder;
    Scene scene = scene_with(pools, 48, folder.path());
    std::atomic<bool> stalled = true;
    std::thread::id engine_thread;  // which checks the files first, as it reads a prompt of under a page
    scene.options.check_files = [&] {
      if (engine_thread == std::thread::id{}) engine_thread = std::this_thread::get_id();
      if (engine_thread != std::this_thread::get_id()) stalled.wait(true);
    };
    {
      Rig rig(scene);
      rig.run({.prompt = prompt_of(10, 2), .max_tokens = 1});
      for (const int kind : {0, 1}) ask(rig.engine, pools, prompt(kind));
      stalled = false;
      stalled.notify_all();
    }
    Rig later(scene_with(pools, 0, folder.path()));
    for (const int kind : {0, 1}) EXPECT_EQ(ask(later.engine, pools, prompt(kind)).disk_tokens, 960);
  }
}

TEST(Tiers, ALaterEngineFindsOnlyWhatHasItsIdentityAndOwner) {
  for (const std::vector<Retention>& pools : kPlans) {
    const TempFolder folder;
    const auto cached = [&](uint8_t identity, const char* owner) {
      Scene scene = scene_with(pools, 64, folder.path());
      scene.options.cache_identity = {identity};
      Request request = prompt(0);
      request.owner = owner;
      Rig rig(scene);
      return ask(rig.engine, pools, request).cached_tokens;
    };
    EXPECT_EQ(cached(1, "a"), 0);
    EXPECT_EQ(cached(2, "a"), 0);
    EXPECT_EQ(cached(1, "b"), 0);
    EXPECT_EQ(cached(1, "a"), 960);
  }
}

TEST(Tiers, ARestoreThatNobodyAwaitsStillEnds) {
  const TempFolder folder;
  const Scene scene = scene_with(kPlans[2], 0, folder.path());
  Rig(scene).run(prompt(0));

  const Plan plan = scripted::scripted_plan(kVocabulary, scene.pools);
  scripted::ScriptedBackend backend(scene.script);
  Scheduler scheduler(backend, {&plan, limits_for(plan, scene.sizing, 0)}, scene.options);
  scheduler.add(std::make_shared<Sequence>(prompt(0), kVocabulary));
  scheduler.launch();
  scheduler.end_all(FinishReason::Cancelled);
  while (!scheduler.idle()) scheduler.collect();
  EXPECT_EQ(scheduler.metrics().used_pages, 0);
  EXPECT_EQ(scheduler.cache().shared_length({prompt(0).prompt}), 960);
}

TEST(Tiers, PagesOfWeightsThatHaveChangedAreNotWritten) {
  const TempFolder folder;
  Scene scene = scene_with(kPlans[0], 64, folder.path());
  scene.options.check_files = [] { fail("the file has changed"); };
  EXPECT_EQ(Rig(scene).run(prompt(0)).finish, FinishReason::Failed);
  EXPECT_EQ(Rig(scene_with(kPlans[0], 64, folder.path())).run(prompt(0)).usage.cached_tokens, 0);
}

TEST(Tiers, ConversationsOutlastTheEngine) {
  for (const std::vector<Retention>& pools : kPlans) {
    const Scene scene = scene_with(pools, 64);
    const Plan plan = scripted::scripted_plan(kVocabulary, pools);
    const Workload model{&plan, limits_for(plan, scene.sizing, 0)};
    scripted::ScriptedBackend backend(scene.script);
    KeptConversations kept;
    for (int life = 0; life < 3; ++life) {
      Engine engine(backend, model, scene.options, {}, std::exchange(kept, nullptr));
      for (const int kind : {0, 1}) EXPECT_EQ(ask(engine, pools, prompt(kind)).cached_tokens >= 960, life > 0);
      kept = engine.stop();
      EXPECT_THROW(engine.submit(prompt(0)), Unavailable);
    }
  }
}

TEST(Tiers, AHostWithoutMemoryCostsOnlySpeed) {
  const TempFolder folder;
  Scene scene = scene_with(kPlans[2], 64, folder.path());
  Rig(scene).run(prompt(0));
  scene.device.host_bytes = 0;
  Rig rig(scene);
  for (const int kind : {0, 1, 0}) EXPECT_EQ(ask(rig.engine, kPlans[2], prompt(kind)).cached_tokens, 0);
}

TEST(Tiers, ACrowdSharesASmallDeviceAndASmallDisk) {
  for (const std::vector<Retention>& pools : kPlans) {
    const TempFolder folder;
    Scene scene = scene_with(pools, 24, folder.path());
    scene.sizing.parallel = 3;
    scene.options.cache_disk = 40 * scripted::kPageBytes;
    std::vector<Request> requests;
    std::vector<Update> expected;
    for (int index = 0; index < 12; ++index) {
      requests.push_back({.prompt = prompt_of(300 + 25 * index, index % 5), .max_tokens = 40, .top_logprobs = 1});
      expected.push_back(Rig(scene_with(pools, 0)).run(requests.back()));
    }
    int from_disk = 0;
    for (int life = 0; life < 3; ++life) {
      Rig rig(scene);
      std::vector<Generation> generations = rig.engine.submit(requests);
      generations[life].cancel();
      for (int index = 3; index < 12; ++index) {
        const Update update = generations[index].take_all();
        EXPECT_EQ(update.tokens, expected[index].tokens) << update.error;
        from_disk += update.usage.disk_tokens;
      }
    }
    EXPECT_GT(from_disk, 0);
  }
}

}  // namespace
}  // namespace sluice::testing_engine
