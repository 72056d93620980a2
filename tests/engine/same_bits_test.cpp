// A reply depends on nothing but its request: not on the batch, the chunks, the cache, pauses or drafts.

#include "engine/rig.h"
#include "engine/scheduler.h"

namespace sluice::testing_engine {
namespace {

using Source = DraftOptions::Source;

constexpr int kPositions = 320;

Scene random_scene(Dice& dice) {
  const Retention window{Retention::Rule::Window, 2 + dice.below(100)};
  const Retention state{Retention::Rule::State};
  const Retention in_place{.rule = Retention::Rule::State, .writing = Retention::Writing::InPlace};
  const std::vector<std::vector<Retention>> plans{
      {{}}, {window}, {{}, window}, {{}, state}, {state, window, {}}, {{}, in_place}, {in_place, state, {}}};
  const int parallel = 1 + dice.below(5);
  const bool unified = !dice.one_in(4);
  return {.script = rambler(),
          .device = {.roles_agree = dice.one_in(2)},
          .sizing = {.context = unified ? kPositions : kPositions * parallel,
                     .parallel = parallel,
                     .unified = unified,
                     .prompt_rows = 1 + dice.below(150),
                     .ram_keeps_states = dice.one_in(2)},
          .options = {.launch_ahead = !dice.one_in(4), .cache_ram = dice.below(3) * 5 * scripted::kPageBytes},
          .pools = plans[dice.below(plans.size())]};
}

DraftOptions random_drafts(Dice& dice, Source source) {
  const int most = 1 + dice.below(12);
  return {source, dice.one_in(3) ? 0 : 1 + dice.below(most), most, dice.one_in(2)};
}

Request with_new_guide(Request request) {
  if (request.guide) request.guide = std::make_shared<FickleGuide>();
  return request;
}

struct Exchange {
  Request request;
  Update expected;
};

// Each is answered alone, by an engine that does nothing clever. Prompts often go on from an earlier prompt and reply.
std::vector<Exchange> random_exchanges(Dice& dice, const Scene& scene, int count) {
  Rig plain({.script = scene.script,
             .device = scene.device,
             .sizing = {.context = kPositions, .prompt_rows = kPositions},
             .options = {.launch_ahead = false},
             .pools = scene.pools});
  std::vector<Exchange> exchanges;
  std::vector<Tokens> texts{{}};
  while (std::ssize(exchanges) < count) {
    Request request{.prompt = texts[dice.below(texts.size())],
                    .max_tokens = dice.one_in(5) ? kUnlimited : dice.below(120),
                    .stop_tokens = {10 + dice.below(200)},
                    .sampler = {.temperature = dice.one_in(2) ? 0 : 0.9F,
                                .top_k = dice.below(2) * 5,
                                .frequency_penalty = dice.one_in(3) ? 0.5F : 0,
                                .seed = static_cast<uint64_t>(dice.below(1000))},
                    .penalty_window = dice.below(20) - 1,
                    .penalty_scope = dice.one_in(2) ? PenaltyScope::Window : PenaltyScope::Reply,
                    .dry = {.multiplier = dice.one_in(6) ? 0.8F : 0, .breakers = {}},
                    .guide = dice.one_in(4) ? std::make_shared<FickleGuide>() : nullptr,
                    .top_logprobs = 2,
                    .reuse_cache = false};
    request.prompt.resize(std::min(200, dice.below(request.prompt.size() + 1)));
    for (int more = 1 + dice.below(80); more > 0; --more) request.prompt.push_back(dice.below(10));
    const Update expected = plain.run(with_new_guide(request));
    EXPECT_EQ(expected.error, "");
    std::ranges::copy(tokens_of(expected), std::back_inserter(texts.emplace_back(request.prompt)));
    request.reuse_cache = !dice.one_in(8);
    request.boundaries = {dice.below(300), dice.below(300), dice.below(100)};
    exchanges.push_back({request, expected});
  }
  return exchanges;
}

void expect_same(const Update& got, const Update& expected) {
  ASSERT_EQ(got.error, "");
  if (got.finish != FinishReason::Cancelled) {
    EXPECT_EQ(got.finish, expected.finish);
    EXPECT_EQ(got.tokens.size(), expected.tokens.size());
  }
  EXPECT_TRUE(std::ranges::mismatch(got.tokens, expected.tokens).in1 == got.tokens.end());
}

// Drives a scheduler by hand, so that arrivals and cancellations fall at seeded steps and the cache can be checked.
EngineMetrics run_crowd(uint32_t seed) {
  Dice dice(seed);
  Scene scene = random_scene(dice);
  if (!dice.one_in(3)) scene.options.draft = random_drafts(dice, dice.one_in(2) ? Source::Lookup : Source::Head);
  const std::vector<Exchange> exchanges = random_exchanges(dice, scene, 10);

  const Plan plan = plan_of(scene);
  const Limits limits = limits_for(plan, scene.sizing, scene.options.draft.most_tokens());
  scripted::ScriptedBackend backend(scene.script, scene.device);
  Scheduler scheduler(backend, {&plan, limits}, scene.options);
  std::vector<SequencePtr> sequences;
  for (int turn = 0; sequences.size() < exchanges.size() || !scheduler.idle(); ++turn) {
    require(turn < 20000, "the scheduler makes no progress");
    if (sequences.size() < exchanges.size() && dice.one_in(8)) {
      Request request = with_new_guide(exchanges[sequences.size()].request);
      prepare(request, kVocabulary, limits.positions);
      scheduler.add(sequences.emplace_back(std::make_shared<Sequence>(std::move(request), kVocabulary)));
    }
    if (!sequences.empty() && dice.one_in(100)) sequences[dice.below(sequences.size())]->channel->cancel();
    scheduler.launch();
    scheduler.collect();
    if (turn % 4 == 0) scheduler.cache().check();
  }
  for (size_t index = 0; index < sequences.size(); ++index)
    expect_same(sequences[index]->news, exchanges[index].expected);
  const EngineMetrics metrics = scheduler.metrics();
  EXPECT_EQ(metrics.used_pages, 0);
  EXPECT_TRUE(scene.sizing.unified || metrics.pauses == 0) << "a sequence with a cache of its own was paused";
  return metrics;
}

TEST(SameBits, InACrowdThatOverfillsTheCache) {
  EngineMetrics sum;
  for (uint32_t seed = 0; seed < 80 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    const EngineMetrics metrics = run_crowd(seed);
    sum.pauses += metrics.pauses;
    sum.cached_tokens += metrics.cached_tokens;
    sum.cache_ram_bytes += metrics.cache_ram_bytes;
    sum.cancelled_requests += metrics.cancelled_requests;
    sum.drafted_tokens += metrics.drafted_tokens;
    sum.accepted_tokens += metrics.accepted_tokens;
  }
  // It has tested what it is meant to.
  EXPECT_GT(sum.pauses, 50);
  EXPECT_GT(sum.cached_tokens, 1000);
  EXPECT_GT(sum.cache_ram_bytes, 50 * scripted::kPageBytes);
  EXPECT_GT(sum.cancelled_requests, 20);
  EXPECT_GT(sum.accepted_tokens, 1000);
  EXPECT_GT(sum.drafted_tokens - sum.accepted_tokens, 1000);
}

TEST(SameBits, WithADraftModel) {
  int64_t accepted = 0;
  for (uint32_t seed = 0; seed < 20 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    Scene scene = random_scene(dice);
    scene.options.draft = random_drafts(dice, Source::Model);
    if (seed % 2 == 1) scene.draft_pools = {{}, {Retention::Rule::State}};
    const std::vector<Exchange> exchanges = random_exchanges(dice, scene, 6);
    Rig rig(scene);
    std::vector<Request> requests;
    for (const Exchange& exchange : exchanges) requests.push_back(with_new_guide(exchange.request));
    std::vector<Generation> generations = rig.engine.submit(requests);
    for (size_t index = 0; index < exchanges.size(); ++index)
      expect_same(generations[index].take_all(), exchanges[index].expected);
    accepted += rig.engine.metrics().accepted_tokens;
  }
  EXPECT_GT(accepted, 500);
}

}  // namespace
}  // namespace sluice::testing_engine
