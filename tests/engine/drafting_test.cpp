#include "engine/drafting/drafting.h"

#include "engine/rig.h"

namespace sluice::testing_engine {
namespace {

using Source = DraftOptions::Source;
using scripted::StepRecord;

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

TEST(Drafting, ARejectionCostsAStateNoRow) {
  Rig rig({.script = cycle, .options = {.draft = {Source::Lookup, 7, 7}}, .pools = {{}, {Retention::Rule::State}}});
  const Update update = rig.run({.prompt = {0, 1, 2, 3, 4, 5, 30, 31, 32, 33, 34, 0, 1}, .max_tokens = 10});
  EXPECT_THAT(tokens_of(update), testing::ElementsAre(2, 3, 4, 5, 6, 7, 8, 9, 10, 11));
  EXPECT_EQ(update.usage.accepted_tokens, 3);
  std::vector<int> rows;
  for (const scripted::StepRecord& step : rig.backend.steps()) rows.push_back(step.rows);
  EXPECT_THAT(rows, testing::ElementsAre(13, 1 + 7, 1, 1, 1, 1, 1));
}

TEST(Drafting, ARecurrentDraftModelReadsItsPromptOnce) {
  const Retention state{Retention::Rule::State};
  Rig rig({.script = cycle, .options = {.draft = {Source::Model, 4, 4}}, .draft_pools = {{}, state}});
  EXPECT_EQ(rig.run({.prompt = prompt_of(50), .max_tokens = 201}).usage.accepted_tokens, 160);
  int prompt_rows = 0;
  for (const scripted::StepRecord& step : rig.backend.steps()) prompt_rows += step.role == Role::Prompt ? step.rows : 0;
  EXPECT_EQ(prompt_rows, 50 + 50) << "the model's prompt, and the same for the draft model";
}

TEST(Drafting, KeepsLaunchingAheadWhileThereIsNothingToCopy) {
  Rig rig({.script = cycle, .options = {.draft = {Source::Lookup}}});
  EXPECT_EQ(rig.run({.prompt = {0}, .max_tokens = 30}).usage.drafted_tokens, 0);
  EXPECT_EQ(std::ranges::count_if(rig.backend.steps(), &scripted::StepRecord::launched_ahead), 29);
}

// The length that it settles on, for a text that repeats with one token in `period` changed.
int settled_length(double token_cost, int period, int batch = 1) {
  Drafting drafting(nullptr, {.draft = {Source::Lookup}}, 1);
  const auto sequence = std::make_shared<Sequence>(Request{.prompt = {0}, .max_tokens = 10000}, kVocabulary);
  sequence->seat = 0;
  drafting.start(*sequence);
  Dice dice(1);
  int longest = 0;
  for (int step = 0; step < 600; ++step) {
    sequence->tokens.push_back(dice.one_in(period) ? dice.below(kVocabulary) : step % 7);
    sequence->fed = sequence->known++;
    drafting.append_drafts(std::vector(batch, sequence), 15, false);
    const int drafted = static_cast<int>(sequence->tokens.size()) - sequence->known;
    sequence->tokens.resize(sequence->known);
    drafting.record_step(batch, drafted, 0.5e-3 * (1 + token_cost * drafted));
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
}

int count_steps(const Rig& rig, Pass::Kind pass) {
  return static_cast<int>(std::ranges::count(rig.backend.steps(), pass, &StepRecord::pass));
}

TEST(Drafting, AHeadGainsAsMuchUnderAGuideAtAnyTemperature) {
  const auto model_steps = [](std::shared_ptr<TokenGuide> guide) {
    Rig rig({.script = rambler(), .options = {.draft = {Source::Head, 3, 3}}, .pools = {{}, {Retention::Rule::State}}});
    // Only odd tokens are likely, as a model mostly wants what its guide allows.
    Request request{
        .prompt = prompt_of(20), .max_tokens = 600, .sampler = {.temperature = 1}, .guide = std::move(guide)};
    for (Token token = 0; token < kVocabulary; token += 2) request.biases.push_back({token, -12});
    EXPECT_EQ(rig.run(request).tokens.size(), 600);
    return count_steps(rig, Pass::Kind::Text);
  };
  const int free = model_steps(nullptr);
  EXPECT_LT(free, 240);
  EXPECT_LT(model_steps(std::make_shared<FickleGuide>()), free * 1.1);
}

class OddGuide final : public TokenGuide {
 public:
  bool constrains() const override { return true; }
  bool allows(Token token) const override { return token % 2 == 1; }
  std::unique_ptr<TokenGuide> clone() const override { return std::make_unique<OddGuide>(); }
  bool fill_mask(std::span<uint32_t> mask) override {
    std::ranges::fill(mask, 0xaaaaaaaa);
    return true;
  }
  void accept(Token /*token*/) override {}
};

TEST(Drafting, EveryGuessIsDrawnUnderItsMask) {
  Rig rig({.options = {.draft = {Source::Model, 4, 4}}, .draft_pools = {{}}});
  const Update update = rig.run({.prompt = prompt_of(20),
                                 .max_tokens = 101,
                                 .sampler = {.temperature = 100},
                                 .guide = std::make_shared<OddGuide>()});
  EXPECT_GE(update.usage.accepted_tokens, 70) << "of 80, and without masks half of the later guesses would be even";
}

TEST(Drafting, AGuideThatDoesNotConstrainLetsStepsGoAhead) {
  Rig rig({.script = cycle});
  EXPECT_EQ(rig.run({.prompt = {0}, .max_tokens = 200, .guide = std::make_shared<FickleGuide>()}).error, "");
  EXPECT_GT(std::ranges::count_if(rig.backend.steps(), &StepRecord::launched_ahead), 40);
}

TEST(Drafting, ASyntheticAcceptanceHasTheMeanThatWasAskedFor) {
  for (const auto& [length, drafts] : {std::pair{2.7, 3}, {3.7, 7}, {1.0, 3}, {4.0, 3}}) {
    SyntheticAcceptance acceptance(length, drafts);
    int tokens = 0;
    for (int round = 0; round < 200; ++round) tokens += 1 + acceptance.next(drafts);
    EXPECT_NEAR(tokens / 200.0, length, 0.03);
  }
}

}  // namespace
}  // namespace sluice::testing_engine
