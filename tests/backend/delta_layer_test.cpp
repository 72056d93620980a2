// A DeltaNet layer's convolution, recurrence and gated norm, which back ends fuse.

#include <fmt/core.h>

#include "backend/small_plans.h"

namespace sluice::test {
namespace {

Plan layer_plan(reference::RandomWeights& random, const DeltaHeads& heads) {
  const int values = heads.values * heads.value_size;
  const int width = 2 * heads.keys * heads.key_size + values;
  PlanBuilder builder;
  const Value qkv = input(builder, random, width);
  const Value gates = input(builder, random, 2 * heads.values, 2);
  const Value gate = input(builder, random, values);
  const Value convolved = builder.short_convolution(
      qkv, {random.values(width), random.values(width), random.values(width), random.values(width)});
  const Value mixed = builder.gated_delta(convolved, gates, heads, {-0.01F, -0.1F, -1, -16});
  return show(builder, builder.combine(mixed, {.norm = random.norm(heads.value_size), .gate = gate}));
}

TEST_P(Ops, RunsAWholeDeltaLayerWithDrafts) {
  for (const DeltaHeads& heads : {DeltaHeads{2, 4, 128, 128, true}, DeltaHeads{2, 4, 32, 64, false}}) {
    SCOPED_TRACE(fmt::format("heads of {} x {}", heads.key_size, heads.value_size));
    const Plan plan = layer_plan(random, heads);
    const std::vector<Token> text = random.tokens(19, kVocabulary);
    Driver driver = drive(plan, {text});
    EXPECT_TRUE(driver.right(driver.prompt(0, 11, Keep::All)));
    const std::vector<Logits> plain = driver.run(Role::Generated, {{0, 8}});
    EXPECT_TRUE(driver.right(plain));

    // Three drafts, of which the last is wrong; and then the rest of the text.
    driver.seek(0, 0);
    driver.prompt(0, 11);
    const std::vector<Token> guess{text[11], text[12], text[13], (text[14] + 1) % kVocabulary};
    Step first{.role = Role::Generated, .runs = {driver.next_run(0, guess)}};
    first.runs[0].drafted = 3;
    driver.program().submit(first);
    driver.program().collect();
    driver.seek(0, 14);
    Step second{.role = Role::Generated,
                .runs = {driver.next_run(0, std::span(text).subspan(14, 2))},
                .outputs = {{.row = 1, .keep_logits = true}}};
    second.runs[0].accepted = 2;
    driver.program().submit(second);
    const std::span<const float> logits = driver.program().collect()[0].logits;
    EXPECT_TRUE(same_bits({{0, 15, {logits.begin(), logits.end()}}}, plain));
    EXPECT_TRUE(same_bits(driver.run(Role::Generated, {{0, 3}}), plain));
  }
}

}  // namespace
}  // namespace sluice::test
