#include "backend/mixtures.h"

#include <algorithm>
#include <cmath>

#include "backend/small_plans.h"

namespace sluice::test {
namespace {

using enum Format;
using reference::RandomWeights;

// Rows of very different sizes, so that one token's scale cannot pass for another's.
std::vector<float> uneven_rows(RandomWeights& random, int rows, int columns, float deviation = 1) {
  std::vector<float> values;
  for (int row = 0; row < rows; ++row)
    std::ranges::copy(random.values(columns, std::ldexp(deviation, row % 5 - 3)), std::back_inserter(values));
  return values;
}

Value add_experts(PlanBuilder& plan, RandomWeights& random, const Mixture& mixture, const Input& in, Value logits) {
  const auto weights = [&](Format format, int rows, int columns, float gain) {
    ExpertWeights all{.bias = random.values(mixture.biases ? mixture.count * rows : 0)};
    for (int expert = 0; expert < mixture.count; ++expert)
      all.matrices.push_back(random.matrix(format, rows, columns, gain));
    return all;
  };
  ExpertWeights gate = weights(mixture.gate, mixture.hidden, mixture.width, 2 * mixture.gain);
  ExpertWeights up = weights(mixture.up, mixture.hidden, mixture.width, mixture.gain);
  ExpertWeights down = weights(mixture.down, mixture.width, mixture.hidden, 1);
  return plan.experts(in, plan.route(logits, mixture.routing), std::move(gate), std::move(up), std::move(down),
                      {.residual = mixture.residual ? std::optional(in.value) : std::nullopt});
}

}  // namespace

std::vector<float> spaced_logits(RandomWeights& random, int rows, int count) {
  std::vector<float> logits;
  for (int row = 0; row < rows; ++row) {
    for (int i = 0; i < count; ++i) logits.push_back(4.0F * static_cast<float>(i) / static_cast<float>(count) - 2);
    std::shuffle(logits.end() - count, logits.end(), random.engine());
  }
  return logits;
}

Plan experts_plan(RandomWeights& random, const Mixture& mixture, const std::vector<float>& logits, float deviation) {
  const int rows = static_cast<int>(logits.size()) / mixture.count;
  PlanBuilder plan;
  Input in{plan.embed(random.from_values(F32, mixture.width, uneven_rows(random, rows, mixture.width, deviation)))};
  if (mixture.norm) in.norm = random.norm(mixture.width);
  return show(plan, add_experts(plan, random, mixture, in, plan.embed(random.from_values(F32, mixture.count, logits))));
}

Plan experts_plan(RandomWeights& random, const Mixture& mixture, int rows) {
  return experts_plan(random, mixture, spaced_logits(random, rows, mixture.count));
}

// The router passes on the stream's first columns.
Plan layer_plan(RandomWeights& random, const Mixture& mixture, int rows) {
  const size_t count = mixture.count;
  const size_t width = mixture.width;
  const std::vector<float> logits = spaced_logits(random, rows, mixture.count);
  std::vector<float> stream = random.values(int64_t{rows} * mixture.width);
  for (size_t i = 0; i < logits.size(); ++i) stream[i / count * width + i % count] = logits[i];
  std::vector<float> router(count * width);
  for (size_t expert = 0; expert < count; ++expert) router[expert * width + expert] = 1;
  Norm norm = random.norm(mixture.width);
  std::fill_n(norm.weight.begin(), count, 1.0F);

  PlanBuilder plan;
  const Input in = plan.norm(plan.embed(random.from_values(F32, mixture.width, stream)), norm);
  const Value scores = plan.linear(in, {{random.from_values(F32, mixture.width, router)}});
  const Value shared =
      plan.gated_linear(in, random.matrix(Q8_0, 64, mixture.width), random.matrix(Q8_0, 64, mixture.width));
  const Value routed = add_experts(plan, random, mixture, in, scores);
  return show(plan, plan.linear({shared}, {{random.matrix(Q8_0, mixture.width, 64)}}, {.residual = routed}));
}

void check_steps(Driver&& driver, const std::vector<int>& generated, const std::vector<int>& prompts, int stride) {
  for (const Role role : {Role::Generated, Role::Prompt}) {
    for (const int rows : role == Role::Prompt ? prompts : generated) {
      driver.seek(0, 0);
      std::vector<Logits> got = driver.run(role, {{0, rows}});
      std::erase_if(got, [&](const Logits& row) { return row.position % stride != 0 && row.position != rows - 1; });
      EXPECT_TRUE(driver.right(got)) << rows << (role == Role::Prompt ? " prompt rows" : " generated rows");
    }
  }
}

}  // namespace sluice::test
