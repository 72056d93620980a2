#include "backend/small_plans.h"

#include <algorithm>
#include <array>
#include <iterator>
#include <random>
#include <utility>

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

Texts draft_texts() {
  Texts texts(2, std::vector<Token>(120));
  std::mt19937 dice(1);
  for (auto& text : texts) std::ranges::generate(text, [&] { return dice() % kVocabulary; });
  return texts;
}

void check_drafts(Driver&& plain, Driver&& driver) {
  const Texts texts = draft_texts();
  std::mt19937 dice(2);
  std::vector<Logits> expected;
  for (int position = 0; position < 120; ++position)
    std::ranges::move(plain.run(Role::Generated, {{0}, {1}}), std::back_inserter(expected));

  std::array<int, 2> positions{};
  std::array<int, 2> accepted{};
  std::vector<Logits> got;
  while (std::ranges::max(positions) < 95) {
    Step step{.role = Role::Generated};
    std::array<std::vector<Token>, 2> tokens;
    int rows = 0;
    for (int sequence = 0; sequence < 2; ++sequence) {
      const int drafted = dice() % 4 == 0 ? 0 : static_cast<int>(dice() % 21);
      const int right = static_cast<int>(dice() % (drafted + 1));
      const int position = positions[sequence];
      tokens[sequence].assign(&texts[sequence][position], &texts[sequence][position + 1 + right]);
      tokens[sequence].resize(1 + drafted, 0);
      driver.seek(sequence, position);
      auto& run = step.runs.emplace_back(driver.next_run(sequence, tokens[sequence]));
      run.drafted = drafted;
      run.accepted = std::exchange(accepted[sequence], right);
      for (int row = 0; row <= right; ++row) {
        step.outputs.push_back({.row = rows + row, .keep_logits = true});
        got.push_back({sequence, position + row});
      }
      rows += 1 + drafted;
      positions[sequence] += 1 + right;
    }
    driver.program().submit(step);
    auto row = got.end() - std::ssize(step.outputs);
    for (const OutputResult& result : driver.program().collect())
      row++->values.assign(result.logits.begin(), result.logits.end());
  }
  EXPECT_TRUE(same_bits(got, expected));
}

}  // namespace sluice::test
