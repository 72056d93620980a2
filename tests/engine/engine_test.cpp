#include <atomic>
#include <cmath>
#include <future>
#include <semaphore>
#include <thread>

#include "engine/logprobs.h"
#include "engine/rig.h"

namespace sluice::testing_engine {
namespace {

using namespace std::chrono_literals;
using scripted::say;
using scripted::StepRecord;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

// Stops the engine's thread at one step, so that a test can act at a known moment.
class Gate {
 public:
  explicit Gate(int step) : steps_left_(step) {}

  scripted::Options device() {
    return {.on_step = [this](const Step&) {
      if (steps_left_-- != 0) return;
      reached_.set_value();
      opened_.get_future().wait();
    }};
  }
  void wait() { reached_.get_future().wait(); }
  void open() { opened_.set_value(); }

 private:
  int steps_left_;
  std::promise<void> reached_;
  std::promise<void> opened_;
};

const Sizing kOneSlot{.context = 4096, .parallel = 1, .prompt_rows = 64};

TEST(Engine, EndsAtAStopTokenAtMaxTokensOrAtTheContextsEnd) {
  Rig rig({.script = say({5, 6, 7, 8})});
  const Update stopped = rig.run({.prompt = {1}, .stop_tokens = {7}});
  EXPECT_THAT(tokens_of(stopped), ElementsAre(5, 6, 7));
  EXPECT_EQ(stopped.finish, FinishReason::Stop);
  const Update capped = rig.run({.prompt = {1}, .max_tokens = 2});
  EXPECT_THAT(tokens_of(capped), ElementsAre(5, 6));
  EXPECT_EQ(capped.finish, FinishReason::Length);
  const Update full = rig.run({.prompt = prompt_of(1021), .max_tokens = 5000});
  EXPECT_THAT(tokens_of(full), ElementsAre(5, 6, 7));
  EXPECT_EQ(full.finish, FinishReason::Length);

  const EngineMetrics metrics = rig.engine.metrics();
  EXPECT_EQ(metrics.completed_requests, 3);
  EXPECT_EQ(metrics.prompt_tokens, 1023);
  EXPECT_EQ(metrics.generated_tokens, 8);
  EXPECT_EQ(metrics.used_pages + metrics.running + metrics.waiting, 0);
}

TEST(Engine, RefusesBadRequestsByCause) {
  Rig rig;
  try {
    rig.run({.prompt = prompt_of(1024)});
    ADD_FAILURE();
  } catch (const PromptTooLong& error) {
    EXPECT_EQ(error.prompt_tokens, 1024);
    EXPECT_EQ(error.context_tokens, 1024);
  }
  const auto refuses = [&](const Request& request, const char* cause) {
    EXPECT_THAT([&] { rig.run(request); }, ThrowsMessage<Error>(HasSubstr(cause)));
  };
  refuses({}, "empty");
  refuses({.prompt = {kVocabulary}}, "vocabulary");
  refuses({.prompt = {kLastDrawn}}, "vocabulary");
  refuses({.prompt = {1}, .max_tokens = -1}, "max_tokens");
  refuses({.prompt = {1}, .sampler = {.temperature = NAN}}, "temperature");
  refuses({.prompt = {1}, .sampler = {.top_p = 2}}, "top_p");
  refuses({.prompt = {1}, .sampler = {.repeat_penalty = 0}}, "repeat penalty");
  refuses({.prompt = {1}, .biases = {{kVocabulary, 1}}}, "vocabulary");
  refuses({.prompt = {1}, .biases = {{1, NAN}}}, "bias");
  EXPECT_TRUE(rig.backend.steps().empty());
}

TEST(Engine, AddsUpTheBiasesOfAToken) {
  Rig rig({.script = say({0})});
  EXPECT_THAT(tokens_of(rig.run({.prompt = {1}, .max_tokens = 1, .biases = {{2, 200}, {1, 1}, {2, 200}}})),
              ElementsAre(2));
}

TEST(Engine, LaunchesAheadButNotPastMaxTokens) {
  Rig rig;
  rig.run({.prompt = {1}, .max_tokens = 10});
  EXPECT_EQ(rig.backend.steps().size(), 10);
  EXPECT_EQ(std::ranges::count_if(rig.backend.steps(), &StepRecord::launched_ahead), 9);
}

TEST(Engine, ServesGeneratedTokensToLaterPromptsOnlyIfTheRolesAgree) {
  for (const bool agree : {false, true}) {
    Rig rig({.device = {.roles_agree = agree}});
    Tokens conversation = prompt_of(100);
    for (const Token token : tokens_of(rig.run({.prompt = conversation, .max_tokens = 50})))
      conversation.push_back(token);
    conversation.push_back(3);
    EXPECT_EQ(rig.run({.prompt = conversation, .max_tokens = 1}).usage.cached_tokens, agree ? 149 : 100);
    EXPECT_EQ(rig.run({.prompt = conversation, .max_tokens = 1}).usage.cached_tokens, 150);
    EXPECT_EQ(rig.run({.prompt = conversation, .max_tokens = 1, .reuse_cache = false}).usage.cached_tokens, 0);
  }
}

TEST(Engine, AStateResumesFromThePromptsLastWholePage) {
  Rig rig({.sizing = {.context = 2048, .prompt_rows = 300}, .pools = {{}, {Retention::Rule::State}}});
  rig.run({.prompt = prompt_of(1000), .max_tokens = 10});
  EXPECT_EQ(rig.run({.prompt = prompt_of(1100), .max_tokens = 1}).usage.cached_tokens, 960);
}

TEST(Engine, RequestsWithOnePromptComputeItOnce) {
  Rig rig;
  std::vector<int> cached;
  for (Generation& each : rig.engine.submit(std::vector<Request>(3, {.prompt = prompt_of(650), .max_tokens = 5}))) {
    cached.push_back(each.take_all().usage.cached_tokens);
  }
  EXPECT_THAT(cached, ElementsAre(0, 640, 640));
}

TEST(Engine, PacksShortPromptsIntoOneStep) {
  Rig rig;
  std::vector<Request> requests;
  for (int kind = 0; kind < 4; ++kind) requests.push_back({.prompt = prompt_of(10 + kind, kind), .max_tokens = 2});
  for (Generation& each : rig.engine.submit(requests)) each.take_all();
  const auto steps = rig.backend.steps();
  ASSERT_EQ(steps.size(), 2);
  EXPECT_EQ(steps[0].rows, 46);
  EXPECT_EQ(steps[1].rows, 4);
}

TEST(Engine, ALongPromptStallsAStreamByOneChunkAndAShortPromptNotAtAll) {
  Gate gate(5);
  Rig rig({.device = gate.device(), .sizing = {.context = 20000, .parallel = 3, .prompt_rows = 128}});
  Generation stream = rig.engine.submit({.prompt = {1}, .max_tokens = 400});
  gate.wait();
  Generation long_prompt = rig.engine.submit({.prompt = prompt_of(16000, 2), .max_tokens = 1});
  Generation short_prompt = rig.engine.submit({.prompt = prompt_of(100, 3), .max_tokens = 1});
  gate.open();
  EXPECT_LT(short_prompt.take_all().usage.first_token, long_prompt.take_all().usage.first_token);
  stream.take_all();
  const auto steps = rig.backend.steps();
  for (size_t index = 1; index < steps.size(); ++index) {
    ASSERT_FALSE(steps[index - 1].role == Role::Prompt && steps[index].role == Role::Prompt) << index;
  }
}

TEST(Engine, WithPromptsFirstABatchGeneratesInStep) {
  Rig rig({.options = {.prompts_first = true}});
  std::vector<Request> requests;
  for (int kind = 0; kind < 4; ++kind) requests.push_back({.prompt = prompt_of(200, kind), .max_tokens = 11});
  for (Generation& each : rig.engine.submit(requests)) each.take_all();
  const auto steps = rig.backend.steps();
  EXPECT_EQ(std::ranges::count(steps, Role::Generated, &StepRecord::role), 10);
  for (const StepRecord& step : std::span(steps).last(10)) EXPECT_TRUE(step.role == Role::Generated && step.runs == 4);
}

TEST(Engine, ACancelledPromptStopsWithinAStepAndIsReused) {
  Gate gate(9);
  Rig rig({.device = gate.device(), .sizing = kOneSlot});
  Generation first = rig.engine.submit({.prompt = prompt_of(4000)});
  gate.wait();
  first.cancel();
  gate.open();
  EXPECT_EQ(first.take_all().finish, FinishReason::Cancelled);
  EXPECT_EQ(rig.engine.metrics().used_pages, 0);
  EXPECT_EQ(rig.run({.prompt = prompt_of(4000), .max_tokens = 1}).usage.cached_tokens, 640);
}

TEST(Engine, ADroppedRequestInTheQueueNeverRuns) {
  Gate gate(2);
  Rig rig({.device = gate.device(), .sizing = kOneSlot});
  Generation running = rig.engine.submit({.prompt = {1}, .max_tokens = 100});
  gate.wait();
  rig.engine.submit(Request{.prompt = {2}});
  gate.open();
  EXPECT_EQ(running.take_all().tokens.size(), 100);
  EXPECT_EQ(rig.backend.steps().size(), 100);
  EXPECT_EQ(rig.engine.metrics().cancelled_requests, 1);
}

TEST(Engine, BoundsItsQueueAndRefusesOnceStopped) {
  Gate gate(0);
  Rig rig({.device = gate.device(), .sizing = kOneSlot, .options = {.max_queue = 2}});
  const Request request{.prompt = {1}, .max_tokens = 20};
  EXPECT_THROW(rig.engine.submit(std::vector(4, request)), QueueFull);
  std::vector<Generation> accepted = rig.engine.submit(std::vector(3, request));
  gate.wait();
  EXPECT_THROW(rig.engine.submit(request), QueueFull);
  gate.open();
  for (Generation& each : accepted) EXPECT_EQ(each.take_all().tokens.size(), 20);
  rig.engine.stop();
  EXPECT_THROW(rig.engine.submit(request), Unavailable);
}

TEST(Engine, CancelsWhatOutlivesIt) {
  std::optional<Generation> generation;
  {
    Rig rig({.device = {.on_collect = [](Role) { std::this_thread::sleep_for(20ms); }}});
    generation = rig.engine.submit(Request{.prompt = {1}});
  }
  EXPECT_EQ(generation->take().finish, FinishReason::Cancelled);
}

TEST(Engine, WakesAConsumerOnceUntilItTakes) {
  std::atomic<int> wakes = 0;
  std::counting_semaphore<> woken(0);
  Rig rig;
  Generation eager = rig.engine.submit({.prompt = {1}, .max_tokens = 300, .on_update = [&] { woken.release(); }});
  size_t received = 0;
  for (Update update; !update.finish; received += update.tokens.size()) {
    ASSERT_TRUE(woken.try_acquire_for(60s));
    update = eager.take();
  }
  EXPECT_EQ(received, 300);

  Generation lazy = rig.engine.submit({.prompt = {1}, .max_tokens = 300, .on_update = [&] { ++wakes; }});
  const auto is_busy = [](const EngineMetrics& metrics) { return metrics.waiting + metrics.running > 0; };
  while (is_busy(rig.engine.metrics())) std::this_thread::yield();
  rig.engine.stop();
  EXPECT_EQ(wakes, 1);
}

TEST(Engine, ALostDeviceFailsEveryRequestAndRefusesMore) {
  Rig rig({.script = [](const scripted::Past& past, std::span<float>) { require(past.generated < 3, "device lost"); },
           .sizing = kOneSlot});
  for (Generation& each : rig.engine.submit(std::vector<Request>(3, {.prompt = {1}}))) {
    const Update update = each.take_all();
    EXPECT_EQ(update.finish, FinishReason::Failed);
    EXPECT_EQ(update.error, "device lost");
  }
  EXPECT_EQ(rig.engine.failure(), "device lost");
  EXPECT_THROW(rig.engine.submit(Request{.prompt = {1}}), Unavailable);
}

TEST(Engine, ARequestsOwnFaultFailsItAlone) {
  struct BrokenGuide final : TokenGuide {
    bool constrains() const override { return false; }
    bool allows(Token) const override { return true; }
    std::unique_ptr<TokenGuide> clone() const override { return std::make_unique<BrokenGuide>(); }
    bool fill_mask(std::span<uint32_t>) override { return false; }
    void accept(Token) override { fail("the guide broke"); }
  };
  Rig rig({.script = [](const scripted::Past& past, std::span<float> logits) {
    if (past.tokens.front() == 1 && past.generated == 3) logits[7] = NAN;
  }});
  Request all_banned{.prompt = {3}};
  for (Token token = 0; token < kVocabulary; ++token) all_banned.biases.push_back({token, -INFINITY});
  auto generations = rig.engine.submit(std::vector<Request>{{.prompt = {1}},
                                                            {.prompt = {2}, .guide = std::make_shared<BrokenGuide>()},
                                                            all_banned,
                                                            {.prompt = {4}, .max_tokens = 9}});
  const Update not_finite = generations[0].take_all();
  EXPECT_THAT(not_finite.error, HasSubstr("not finite"));
  EXPECT_EQ(not_finite.tokens.size(), 3);
  EXPECT_EQ(generations[1].take_all().error, "the guide broke");
  EXPECT_THAT(generations[2].take_all().error, HasSubstr("allow no token"));
  EXPECT_EQ(generations[3].take_all().finish, FinishReason::Length);
  EXPECT_EQ(rig.engine.failure(), std::nullopt);
}

TEST(Engine, ScoresEachPositionOnceDespiteTheCache) {
  for (const bool room : {false, true}) {
    Rig rig({.sizing = {.context = 1024, .prompt_rows = 256, .scores_prompts = room}});
    rig.run({.prompt = prompt_of(300), .max_tokens = 0});
    int next = 100;
    const Update update = rig.run({.prompt = prompt_of(300),
                                   .max_tokens = 2,
                                   .on_logits = [&](int position, auto) { EXPECT_EQ(position, next++); },
                                   .logits_from = 100,
                                   .generated_from = 290});
    EXPECT_EQ(next, 300);
    EXPECT_EQ(update.usage.cached_tokens, 100);
    EXPECT_EQ(update.tokens.size(), 2);
  }
}

TEST(Logprobs, AreThoseOfTheSoftmax) {
  const std::vector<float> logits{std::log(0.1F) + 90, std::log(0.4F) + 90, std::log(0.1F) + 90, std::log(0.4F) + 90};
  const GeneratedToken generated = with_logprobs(2, logits, 3);
  EXPECT_NEAR(generated.logprob, std::log(0.1), 1e-5);
  EXPECT_THAT(generated.top,
              ElementsAre(testing::Field(&TokenLogprob::token, 1), testing::Field(&TokenLogprob::token, 3),
                          testing::Field(&TokenLogprob::token, 0)));
  EXPECT_NEAR(generated.top[0].logprob, std::log(0.4), 1e-5);
  EXPECT_EQ(with_logprobs(0, logits, 9).top.size(), 4);
  EXPECT_TRUE(with_logprobs(0, logits, 0).top.empty());
}

TEST(MemoryPlan, TakesTheModelsContextOrWhatFits) {
  const Plan plan = scripted::scripted_plan(kVocabulary);
  const scripted::ScriptedBackend backend(scripted::babble());
  const int64_t cap = scripted::kWeightBytes + 100 * scripted::kPageBytes;
  EXPECT_EQ(plan_memory(backend, plan, 5000, {}).context, 5000);
  EXPECT_EQ(plan_memory(backend, plan, 1 << 17, {.memory_cap = cap}).context, 6400);
  EXPECT_EQ(
      plan_memory(backend, plan, 1 << 17, {.parallel = 4, .unified = false, .memory_cap = cap}).model.limits.positions,
      1600);
  EXPECT_EQ(plan_memory(backend, plan, 1 << 17, {.memory_cap = cap}, 4, &plan).context, 2688) << "two models share it";
  EXPECT_THAT([&] { plan_memory(backend, plan, 5000, {.context = 6401, .memory_cap = cap}).require_runnable(); },
              ThrowsMessage<Error>(HasSubstr("weights 1.00 MiB + cache 6.31 MiB for 6401 tokens")));
  EXPECT_THAT([&] { plan_memory(backend, plan, 5000, {.memory_cap = 1000}).require_runnable(); },
              ThrowsMessage<Error>(HasSubstr("smaller model")));
}

TEST(MemoryPlan, AWindowsPoolDoesNotGrowWithTheContext) {
  const Plan plan = scripted::scripted_plan(kVocabulary, {{}, {Retention::Rule::Window, 512}});
  EXPECT_THAT(limits_for(plan, {.context = 1 << 17, .prompt_rows = 256}).pages, ElementsAre(2048, 15));
}

}  // namespace
}  // namespace sluice::testing_engine
