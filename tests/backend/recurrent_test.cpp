// The ops that keep a state.

#include <fmt/core.h>

#include <array>

#include "backend/small_plans.h"

namespace sluice::test {
namespace {

TEST_P(Ops, ConvolvesAcrossSteps) {
  for (const auto& [width, count] : {std::pair{1030, 4}, {24, 2}, {40, 11}}) {
    PlanBuilder builder;
    std::vector<std::vector<float>> taps(count);
    for (auto& tap : taps) tap = random.values(width);
    const Plan plan = show(builder, builder.short_convolution(input(builder, random, width), taps));
    check_texts(drive(plan, two_texts(random)));
  }
}

TEST_P(Ops, FollowsTheDeltaRuleAcrossSteps) {
  for (const DeltaHeads& heads : {DeltaHeads{2, 4, 128, 128, true}, DeltaHeads{2, 4, 24, 80, false}}) {
    PlanBuilder builder;
    const Value qkv = input(builder, random, 4 * heads.key_size + 4 * heads.value_size);
    const Plan plan =
        show(builder, builder.gated_delta(qkv, input(builder, random, 8, 2), heads, {-0.01F, -0.1F, -1, -16}));
    check_texts(drive(plan, two_texts(random, 200)), 200, kPageTokens);
  }
}

TEST_P(Ops, GoesOnFromAStateSavedOnTheHost) {
  PlanBuilder builder;
  const Value qkv = builder.short_convolution(input(builder, random, 192), {random.values(192), random.values(192)});
  const Plan plan =
      show(builder, builder.gated_delta(qkv, input(builder, random, 4, 2), {1, 2, 32, 64}, {-0.01F, -0.1F}));
  Driver driver = drive(plan, two_texts(random));
  driver.prompt(0, 64);
  const int64_t first_bytes = driver.program().page_bytes(0);
  const std::array<PagePart, 2> states{
      {{.pool = 0, .bytes = first_bytes}, {.pool = 1, .bytes = driver.program().page_bytes(1), .offset = first_bytes}}};
  const std::unique_ptr<HostBlock> saved = driver.program().make_host_block(first_bytes + states[1].bytes);
  for (const PagePart& state : states) saved->save(driver.pages(0, state.pool).front(), state);
  const std::vector<Logits> expected = driver.prompt(0, 70, Keep::All);
  driver.prompt(0, 73);  // overwrites the pages that were saved
  for (const PagePart& state : states) saved->load(driver.pages(0, state.pool).front(), state);
  driver.seek(0, 64);
  EXPECT_TRUE(same_bits(driver.prompt(0, 70, Keep::All), expected));
}

TEST_P(Ops, ConvolvesWithABiasOrAnotherActivation) {
  for (const auto& [activation, bias] : {std::pair{Activation::Identity, 0}, {Activation::Silu, 530}}) {
    PlanBuilder builder;
    const Value out = builder.short_convolution(input(builder, random, 530),
                                                {random.values(530), random.values(530), random.values(530)},
                                                {.bias = random.values(bias), .activation = activation});
    const Plan plan = show(builder, out);
    check_texts(drive(plan, two_texts(random)));
  }
}

Plan scan_plan(reference::RandomWeights& random, const ScanHeads& heads) {
  PlanBuilder builder;
  const Value in = input(builder, random, heads.heads * heads.size + 2 * heads.groups * heads.state_size);
  const Value steps = input(builder, random, heads.heads, 2);
  return show(builder, builder.selective_scan(in, steps, heads, {-0.01F, -0.1F, -1, -16}, random.values(heads.heads)));
}

TEST_P(Ops, ScansAcrossSteps) {
  for (const ScanHeads& heads : {ScanHeads{4, 64, 2, 128}, ScanHeads{4, 80, 1, 21}, ScanHeads{4, 16, 4, 256}}) {
    SCOPED_TRACE(fmt::format("heads of {} x {}", heads.state_size, heads.size));
    const Plan plan = scan_plan(random, heads);
    check_texts(drive(plan, two_texts(random)));
  }
}

// A generated run of `tokens`, whose last `drafted` are drafts, after `accepted` of the drafts before it.
std::vector<Logits> run_with_drafts(Driver& driver, int position, const std::vector<Token>& tokens, int drafted,
                                    int accepted) {
  driver.seek(0, position);
  Step step{.role = Role::Generated, .runs = {driver.next_run(0, tokens)}};
  step.runs[0].drafted = drafted;
  step.runs[0].accepted = accepted;
  for (int row = 0; row < std::ssize(tokens); ++row) step.outputs.push_back({.row = row, .keep_logits = true});
  driver.program().submit(step);
  std::vector<Logits> rows;
  for (const OutputResult& result : driver.program().collect())
    rows.push_back({0, position++, {result.logits.begin(), result.logits.end()}});
  return rows;
}

TEST_P(Ops, ScansOnlyTheDraftsThatWereAccepted) {
  const Plan plan = scan_plan(random, {4, 16, 2, 24});
  const Texts texts = two_texts(random);
  const std::vector<Token>& text = texts[0];
  Driver driver = drive(plan, texts);
  const std::vector<Logits> plain = driver.run(Role::Generated, {{0, 8}});
  const auto wrong = [&](int position) { return (text[position] + 1) % kVocabulary; };

  std::vector<Logits> rows = run_with_drafts(driver, 0, {text[0], text[1], text[2], wrong(3), wrong(4)}, 4, 0);
  rows.resize(3);
  EXPECT_TRUE(same_bits(rows, plain));
  rows = run_with_drafts(driver, 3, {text[3], wrong(4)}, 1, 2);
  rows.resize(1);
  EXPECT_TRUE(same_bits(rows, plain));
  EXPECT_TRUE(same_bits(run_with_drafts(driver, 4, {text[4], text[5], text[6]}, 2, 0), plain));
  EXPECT_TRUE(same_bits(run_with_drafts(driver, 7, {text[7]}, 0, 2), plain));
}

}  // namespace
}  // namespace sluice::test
