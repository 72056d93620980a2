#include "backend/small_plans.h"

#include <algorithm>
#include <iterator>

namespace sluice::test {

Plan show(PlanBuilder& plan, Value value) {
  const Value rows = plan.select_rows(value);
  return std::move(plan).finish(rows);
}

Value input(PlanBuilder& plan, reference::RandomWeights& random, int width, float deviation) {
  return plan.embed(random.table(kVocabulary, width, deviation));
}

Value passed_on(PlanBuilder& plan, reference::RandomWeights& random, Value value) {
  return plan.linear({value}, {{random.identity(Format::F16, plan.width(value))}});
}

Texts two_texts(reference::RandomWeights& random, int length) {
  return {random.tokens(length + 3, kVocabulary), random.tokens(12, kVocabulary)};
}

void check_texts(Driver&& driver, int length, int chunk) {
  const std::vector<Logits> whole = driver.prompt(0, length, Keep::All);
  std::vector<Logits> some;
  std::ranges::copy_if(whole, std::back_inserter(some), [&](const Logits& row) {
    return row.position < 5 || row.position % 16 == 0 || row.position == length - 1;
  });
  EXPECT_TRUE(driver.right(some));
  std::vector<Logits> alone;
  for (int step = 0; step < 3; ++step) alone.push_back(driver.run(Role::Generated, {{0, 1}}).at(0));
  for (int step = 0; step < 12; ++step) alone.push_back(driver.run(Role::Generated, {{1, 1}}).at(0));
  EXPECT_TRUE(driver.right(alone));

  driver.seek(0, 0);
  driver.seek(1, 0);
  driver.prompt(0, chunk == kPageTokens ? chunk : 2, Keep::None);
  EXPECT_TRUE(same_bits(driver.prompt(0, length, Keep::All, chunk), whole));
  EXPECT_TRUE(same_bits(driver.run(Role::Generated, {{1, 2}, {0, 1}}), alone));
  EXPECT_TRUE(same_bits(driver.run(Role::Generated, {{0, 2}, {1, 10}}), alone));
}

}  // namespace sluice::test
