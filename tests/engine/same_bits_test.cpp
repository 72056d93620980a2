// A reply depends on nothing but its request: not on the batch, the chunks, the cache, pauses or drafts.

#include <random>

#include "engine/drafting/drafting.h"
#include "engine/drafting/lookup_drafter.h"
#include "engine/rig.h"
#include "engine/scheduler.h"

namespace sluice::testing_engine {
namespace {

using Source = DraftOptions::Source;

class Dice {
 public:
  explicit Dice(uint32_t seed) : random_(seed) {}
  int below(size_t bound) { return static_cast<int>(random_() % bound); }
  bool one_in(int times) { return below(times) == 0; }

 private:
  std::mt19937 random_;
};

constexpr int kPositions = 320;

Scene random_scene(Dice& dice) {
  const Retention window{Retention::Rule::Window, 2 + dice.below(100)};
  const Retention state{Retention::Rule::State};
  const std::vector<std::vector<Retention>> plans{{{}}, {window}, {{}, window}, {{}, state}, {state, window, {}}};
  const int parallel = 1 + dice.below(5);
  const bool unified = !dice.one_in(4);
  return {.script = rambler(),
          .device = {.roles_agree = dice.one_in(2)},
          .sizing = {.context = unified ? kPositions : kPositions * parallel,
                     .parallel = parallel,
                     .unified = unified,
                     .prompt_rows = 1 + dice.below(150)},
          .options = {.launch_ahead = !dice.one_in(4), .cache_ram = dice.below(3) * 5 * scripted::kPageBytes},
          .pools = plans[dice.below(plans.size())]};
}

DraftOptions random_drafts(Dice& dice, Source source) {
  const int most = 1 + dice.below(12);
  return {source, dice.one_in(3) ? 0 : 1 + dice.below(most), most};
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
  if (dice.one_in(2)) scene.options.draft = random_drafts(dice, Source::Lookup);
  const std::vector<Exchange> exchanges = random_exchanges(dice, scene, 10);

  const Plan plan = scripted::scripted_plan(kVocabulary, scene.pools);
  const Limits limits = limits_for(plan, scene.sizing, scene.options.draft.most_tokens());
  scripted::ScriptedBackend backend(scene.script, scene.device);
  Scheduler scheduler(
      backend.compile(plan, limits), {&plan, limits}, scene.options, scene.device.roles_agree,
      scene.options.draft.source == Source::None ? nullptr : std::make_unique<LookupDrafter>(limits.sequences));
  std::vector<Scheduler::SequencePtr> sequences;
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

// What follows each token is fixed, so the reply copies the prompt's cycle.
void cycle(const scripted::Past& past, std::span<float> logits) {
  logits[(past.tokens.back() + 1) % kVocabulary] = 100;
}

TEST(Drafting, LookupCopiesInFewSteps) {
  Rig rig({.script = cycle, .options = {.draft = {Source::Lookup, 7, 7}}});
  Tokens prompt;
  for (int index = 0; index < kVocabulary + 5; ++index) prompt.push_back(index % kVocabulary);
  const Update update = rig.run({.prompt = prompt, .max_tokens = 81});
  EXPECT_EQ(update.usage.drafted_tokens, 70);
  EXPECT_EQ(update.usage.accepted_tokens, 70);
  EXPECT_EQ(rig.backend.steps().size(), 11);
}

TEST(Drafting, AStateReplaysTheAcceptedTokensInItsNextStep) {
  Rig rig({.script = cycle, .options = {.draft = {Source::Lookup, 7, 7}}, .pools = {{}, {Retention::Rule::State}}});
  const Update update = rig.run({.prompt = {0, 1, 2, 3, 4, 5, 30, 31, 32, 33, 34, 0, 1}, .max_tokens = 10});
  EXPECT_THAT(tokens_of(update), testing::ElementsAre(2, 3, 4, 5, 6, 7, 8, 9, 10, 11));
  EXPECT_EQ(update.usage.accepted_tokens, 3);
  std::vector<int> rows;
  for (const scripted::StepRecord& step : rig.backend.steps()) rows.push_back(step.rows);
  EXPECT_THAT(rows, testing::ElementsAre(13, 1 + 7, 4 + 1, 1, 1, 1, 1)) << "the rejection costs no step";
}

TEST(Drafting, ARecurrentDraftModelReadsEachTokenOnce) {
  const Retention state{Retention::Rule::State};
  Rig rig({.script = cycle, .options = {.draft = {Source::Model, 4, 4}}, .draft_pools = {{}, state}});
  EXPECT_EQ(rig.run({.prompt = prompt_of(50), .max_tokens = 201}).usage.accepted_tokens, 160);
  int prompt_rows = 0;
  for (const scripted::StepRecord& step : rig.backend.steps()) prompt_rows += step.role == Role::Prompt ? step.rows : 0;
  EXPECT_EQ(prompt_rows, 50 + 50 + 196) << "the model's prompt, and all that the draft model drafted from";
}

TEST(Drafting, KeepsLaunchingAheadWhileThereIsNothingToCopy) {
  Rig rig({.script = cycle, .options = {.draft = {Source::Lookup}}});
  EXPECT_EQ(rig.run({.prompt = {0}, .max_tokens = 30}).usage.drafted_tokens, 0);
  EXPECT_EQ(std::ranges::count_if(rig.backend.steps(), &scripted::StepRecord::launched_ahead), 29);
}

// The length that it settles on, for a text that repeats with one token in `period` changed.
int settled_length(double token_cost, int period, int batch = 1, bool has_state = false) {
  Drafting drafting(std::make_unique<LookupDrafter>(1), {.draft = {Source::Lookup}}, has_state);
  const auto sequence = std::make_shared<Sequence>(Request{.prompt = {0}, .max_tokens = 10000}, kVocabulary);
  sequence->slot = 0;
  drafting.start(*sequence);
  Dice dice(1);
  int longest = 0;
  for (int step = 0; step < 600; ++step) {
    sequence->tokens.push_back(dice.one_in(period) ? dice.below(kVocabulary) : step % 7);
    sequence->fed = sequence->known++;
    drafting.append_drafts(std::vector(batch, sequence), 15);
    const int drafted = static_cast<int>(sequence->tokens.size()) - sequence->known;
    sequence->tokens.resize(sequence->known);
    drafting.record_step(batch, drafted, 1 + token_cost * drafted);
    if (step >= 500) longest = std::max(longest, drafted);
  }
  return longest;
}

TEST(Drafting, AdaptsItsLengthToTheTextAndTheDevice) {
  EXPECT_EQ(settled_length(0.01, 1000), 15);
  EXPECT_THAT(settled_length(0.3, 4), testing::AllOf(testing::Ge(1), testing::Le(4)));
  EXPECT_EQ(settled_length(0.01, 1), 0) << "nothing repeats";
  EXPECT_EQ(settled_length(1.2, 1000), 0) << "a drafted token costs more than a step";
  EXPECT_EQ(settled_length(0.05, 1000, 32), 0) << "the whole batch would wait";
  EXPECT_LT(settled_length(0.1, 12, 1, true), settled_length(0.1, 12)) << "a rejection costs a state a replay";
}

}  // namespace
}  // namespace sluice::testing_engine
