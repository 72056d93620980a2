// What a step may say beyond its tokens: ports, drafts that a state does not take in, and a shift of RoPE.

#include <algorithm>
#include <random>

#include "backend/small_plans.h"

namespace sluice::test {
namespace {

constexpr int kWidth = 64;

std::vector<float> logits_of(const OutputResult& result) { return {result.logits.begin(), result.logits.end()}; }

TEST_P(Ops, CarriesRowsFromOnePassToAnother) {
  PlanBuilder builder;
  const int port = builder.port(kWidth);
  const Value rows = builder.select_rows(input(builder, random, kWidth));
  builder.emit(rows, port);
  builder.begin_draft_pass(builder.combine(rows, {}));
  const Plan plan = show(builder, builder.combine(builder.feed(port), {.scale = 2}));
  const auto program = backend().compile(
      plan, {.sequences = 2, .positions = 64, .prompt_rows = 8, .generated_rows = 2, .outputs = 3, .port_rows = 5});

  const std::vector<Token> tokens{7, 8, 9};
  program->submit({.runs = {{.tokens = tokens}},
                   .outputs = {{.row = 0, .keep_logits = true, .port_row = 4},
                               {.row = 1, .keep_logits = true, .port_row = 1},
                               {.row = 2}}});
  std::vector<std::vector<float>> expected;
  for (const OutputResult& result : program->collect().first(2)) {
    for (float& x : expected.emplace_back(logits_of(result))) x *= 2;
  }
  const auto one = std::span(tokens).first(1);
  program->submit(
      {.role = Role::Generated,
       .runs = {{.sequence = 1, .tokens = one, .port_row = 1}, {.sequence = 0, .tokens = one, .port_row = 4}},
       .outputs = {{.row = 0, .keep_logits = true}, {.row = 1, .keep_logits = true}},
       .pass = Pass::Kind::Draft});
  const std::span<const OutputResult> results = program->collect();
  EXPECT_EQ(logits_of(results[0]), expected[1]);
  EXPECT_EQ(logits_of(results[1]), expected[0]);
}

// Two sequences draft in rounds. Some of each draft is the text's own tokens, which the next round accepts.
TEST_P(Ops, TakesAcceptedDraftsIntoAStateWithTheSameBits) {
  PlanBuilder builder;
  const Value qkv = builder.short_convolution(input(builder, random, 192),
                                              {random.values(192), random.values(192), random.values(192)});
  const Value mixed = builder.gated_delta(qkv, input(builder, random, 4, 2), {1, 2, 32, 64}, {-0.01F, -0.1F});
  const Plan plan = show(builder, builder.selective_scan(mixed, input(builder, random, 2, 2), {2, 32, 1, 32},
                                                         {-0.01F, -1}, random.values(2)));
  check_drafts(drive(plan, draft_texts()), drive(plan, draft_texts()));
}

TEST_P(Ops, TurnsByAPositionOtherThanTheCaches) {
  constexpr Heads kHeads{2, 1, kWidth};
  PlanBuilder builder;
  const Value qkv = input(builder, random, 4 * kWidth);
  const Plan plan =
      show(builder, builder.rope_and_store(qkv, kHeads, make_rope(kWidth), builder.kv_cache(kHeads)).value);
  const Texts texts{std::vector<Token>(40, 5)};
  for (const Role role : {Role::Prompt, Role::Generated}) {
    Driver driver = drive(plan, texts);
    const std::vector<Logits> expected = driver.run(role, {{0, 40}});
    driver.seek(0, 3);
    auto run = driver.next_run(0, std::span(texts[0]).first(1));
    run.rope_shift = 30;
    driver.program().submit({role, {run}, {{.keep_logits = true}}});
    EXPECT_EQ(logits_of(driver.program().collect()[0]), expected[33].values);
  }
}

}  // namespace
}  // namespace sluice::test
