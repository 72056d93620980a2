// The Q4_0 cache with its Hadamard transform, and queries whose scale grows.

#include <fmt/core.h>

#include <cmath>

#include "backend/small_plans.h"

namespace sluice::test {
namespace {

using enum Format;

Plan attention_plan(reference::RandomWeights& random, const Heads& heads, Format keys, Format values, const Rope& rope,
                    int window = 0) {
  PlanBuilder builder(keys, values);
  const KvViews cache = builder.kv_cache(heads, window > 0 ? Retention{Retention::Rule::Window, window} : Retention{});
  const Value qkv = input(builder, random, (heads.queries + 2 * heads.kv) * heads.size, 1.5F);
  return show(builder, builder.attention(builder.rope_and_store(qkv, heads, rope, cache)));
}

TEST_P(Ops, AttendsToAFourBitCacheInAnyPair) {
  for (const auto& [keys, values] : {std::pair{Q4_0, Q4_0}, {Q4_0, Q8_0}, {Q4_0, F16}, {Q8_0, Q4_0}, {F16, Q4_0}}) {
    SCOPED_TRACE(fmt::format("{}/{}", traits(keys).name, traits(values).name));
    const Plan plan = attention_plan(random, {6, 2, 64}, keys, values, make_rope(64));
    check_texts(drive(plan, two_texts(random)));
  }
}

TEST_P(Ops, AttendsToAFourBitCacheWithAnyHeadSize) {
  for (const auto& [size, window] : {std::pair{32, 0}, {96, 40}, {128, 0}, {256, 0}, {512, 40}}) {
    SCOPED_TRACE(size);
    const Plan plan = attention_plan(random, {2, 1, size}, Q4_0, Q4_0, make_rope(size / 2), window);
    check_texts(drive(plan, two_texts(random)));
  }
}

TEST_P(Ops, AttendsToAFourBitLatent) {
  for (const auto& [rank, turned] : {std::pair{512, 64}, {96, 32}}) {
    PlanBuilder builder(Q4_0, Q4_0);
    const Value in = input(builder, random, 3 * (rank + turned));
    const Value latent = input(builder, random, rank + turned);
    const Queries queries = builder.rope_and_store_latent(in, latent, random.norm(rank), make_rope(turned));
    const Plan plan = show(builder, builder.attention(queries));
    check_texts(drive(plan, two_texts(random)));
  }
}

// Real keys have a few channels that are far larger than the rest. Rounded as they are, the rest would all become 0.
TEST_P(Ops, KeepsAFourBitCacheNearAnF16OneDespiteOutliers) {
  constexpr Heads kHeads{1, 1, 128};
  constexpr int kWidth = 3 * kHeads.size;
  std::vector<float> table = random.values(int64_t{kVocabulary} * kWidth);
  for (size_t at = 0; at < table.size(); ++at) {
    if (at % kWidth / kHeads.size == 1 && at % 32 == 5) table[at] = 20;
    if (at % kWidth / kHeads.size == 0 && at % 32 == 5) table[at] = 0;
  }
  const Weight qkv = random.from_values(F32, kWidth, table);
  const Texts texts = two_texts(random);
  const auto results = [&](Format format) {
    PlanBuilder builder(format, format);
    const Queries queries = builder.rope_and_store(builder.embed(qkv), kHeads, {}, builder.kv_cache(kHeads));
    const Plan plan = show(builder, builder.attention(queries));
    return drive(plan, texts).prompt(0, 70, Keep::All);
  };
  const std::vector<Logits> exact = results(F16);
  const std::vector<Logits> rounded = results(Q4_0);
  double errors = 0;
  double squares = 0;
  for (size_t row = 0; row < exact.size(); ++row) {
    for (int column = 0; column < kHeads.size; ++column) {
      errors += std::pow(rounded[row].values[column] - exact[row].values[column], 2);
      squares += std::pow(exact[row].values[column], 2);
    }
  }
  // Transformed keys have a deviation of 3.7 and an error of a fourteenth of that, which is also each score's error and
  // so each weight's relative one. Without the transform it would be 0.7.
  EXPECT_LT(std::sqrt(errors / squares), 0.35);
}

TEST_P(Ops, ScalesQueriesByTheirPosition) {
  for (const auto& [format, turned] : {std::pair{F16, 0}, {BF16, 32}, {Q4_0, 64}}) {
    SCOPED_TRACE(traits(format).name);
    Rope rope = make_rope(turned);
    rope.query_gain = 0.4F;
    rope.query_period = 16;
    const Plan plan = attention_plan(random, {4, 2, 64}, format, format, rope);
    check_texts(drive(plan, two_texts(random)));
  }
}

}  // namespace
}  // namespace sluice::test
