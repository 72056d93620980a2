// What text encoders need: position and segment embeddings, bidirectional attention and pooling.

#include <fmt/core.h>

#include <algorithm>
#include <iterator>

#include "backend/small_plans.h"
#include "base/error.h"

namespace sluice::test {
namespace {

using enum Format;

// Feeds each text as one run, and then again alone and in another order.
void check_whole_texts(Driver& driver, const Texts& texts, Keep keep) {
  std::vector<Feed> feeds;
  for (int sequence = 0; sequence < std::ssize(texts); ++sequence) {
    driver.seek(sequence, 0);
    feeds.push_back({sequence, static_cast<int>(texts[sequence].size())});
  }
  const std::vector<Logits> together = driver.run(Role::Prompt, feeds, keep);
  std::vector<Logits> some;
  std::ranges::copy_if(together, std::back_inserter(some), [&](const Logits& row) {
    return row.position % 43 == 0 || row.position == feeds[row.sequence].count - 1;
  });
  EXPECT_TRUE(driver.right(some));

  std::ranges::reverse(feeds);
  for (const Feed& feed : feeds) driver.seek(feed.sequence, 0);
  EXPECT_TRUE(same_bits(driver.run(Role::Prompt, feeds, keep), together));
  for (const Feed& feed : feeds) {
    driver.seek(feed.sequence, 0);
    EXPECT_TRUE(same_bits(driver.run(Role::Prompt, {feed}, keep), together));
  }
}

Texts ragged_texts(reference::RandomWeights& random) {
  return {random.tokens(150, kVocabulary), random.tokens(1, kVocabulary), random.tokens(37, kVocabulary)};
}

Value attend_both_ways(PlanBuilder& plan, Value qkv, const Heads& heads) {
  return plan.attention(plan.rope_and_store(qkv, heads, {}, plan.kv_cache(heads)), {.visibility = Visibility::Run});
}

TEST_P(Ops, AddsPositionAndSegmentEmbeddings) {
  for (const auto& [format, width] : {std::pair{F32, 50}, {F16, 200}, {Q8_0, 96}}) {
    SCOPED_TRACE(traits(format).name);
    PlanBuilder builder;
    Value x = input(builder, random, width);
    x = builder.add_embedding(x, random.matrix(format, 73, width, 8), Embed::Index::Position);
    x = builder.add_embedding(x, random.matrix(format, 2, width, 8), Embed::Index::Segment);
    const Plan plan = show(builder, x);
    Driver driver = drive(plan, two_texts(random));
    driver.set_second_segment(0, 16);
    check_texts(std::move(driver));
  }
}

TEST_P(Ops, RefusesARunBeyondItsEmbeddingTables) {
  PlanBuilder builder;
  Value x = input(builder, random, 32);
  x = builder.add_embedding(x, random.table(20, 32), Embed::Index::Position);
  x = builder.add_embedding(x, random.table(1, 32), Embed::Index::Segment);
  const Plan plan = show(builder, x);
  Driver driver = drive(plan, two_texts(random));
  driver.set_second_segment(1, 5);
  EXPECT_TRUE(driver.right(driver.run(Role::Prompt, {{0, 20}, {1, 5}})));
  EXPECT_THROW(driver.run(Role::Prompt, {{0, 1}}), Error);
  EXPECT_THROW(driver.run(Role::Prompt, {{1, 1}}), Error);
}

TEST_P(Ops, AttendsToTheWholeRun) {
  for (const Heads& heads : {Heads{3, 3, 32}, Heads{3, 1, 64}, Heads{1, 1, 256}}) {
    SCOPED_TRACE(fmt::format("heads of {}", heads.size));
    PlanBuilder builder;
    const Value qkv = input(builder, random, (heads.queries + 2 * heads.kv) * heads.size, 1.5F);
    const Plan plan = show(builder, attend_both_ways(builder, qkv, heads));
    const Texts texts = ragged_texts(random);
    Driver driver = drive(plan, texts);
    check_whole_texts(driver, texts, Keep::All);
  }
}

TEST_P(Ops, PoolsEachRun) {
  for (const Pool::Kind kind : {Pool::Kind::Mean, Pool::Kind::First, Pool::Kind::Last}) {
    SCOPED_TRACE(static_cast<int>(kind));
    PlanBuilder builder;
    const Plan plan = show(builder, builder.pool(input(builder, random, 300), kind));
    const Texts texts = ragged_texts(random);
    Driver driver = drive(plan, texts);
    check_whole_texts(driver, texts, Keep::Last);
    check_whole_texts(driver, texts, Keep::All);
  }
}

// Or else a token's bits would depend on the drafts that follow it.
TEST_P(Ops, TakesEachGeneratedTokenAsARunOfItsOwn) {
  PlanBuilder builder;
  const Value mixed = attend_both_ways(builder, input(builder, random, 192), {2, 2, 32});
  const Plan plan = show(builder, builder.pool(mixed, Pool::Kind::Mean));
  Driver driver = drive(plan, two_texts(random));
  const std::vector<Logits> together = driver.run(Role::Generated, {{0, 5}});
  driver.seek(0, 0);
  for (int step = 0; step < 5; ++step) EXPECT_TRUE(same_bits(driver.run(Role::Generated, {{0, 1}}), together));
}

TEST_P(Ops, RunsAnEncoderWithAClassifier) {
  constexpr int kWidth = 96;
  constexpr Heads kHeads{3, 3, 32};
  PlanBuilder builder;
  const auto biased = [&](int rows, int columns) {
    return std::vector<Projection>{{random.matrix(F32, rows, columns), random.values(rows, 0.3F)}};
  };
  const auto layer_norm = [&](Value in) {
    const Norm norm{random.values(kWidth, 0.3F, 1), 1e-12F, Norm::Kind::Layer, random.values(kWidth, 0.3F)};
    return builder.norm(in, norm).value;
  };
  Value x = builder.add_embedding(input(builder, random, kWidth), random.table(150, kWidth), Embed::Index::Position);
  x = layer_norm(x);
  const Value mixed = attend_both_ways(builder, builder.linear({x}, biased(3 * kWidth, kWidth)), kHeads);
  x = layer_norm(builder.linear({mixed}, biased(kWidth, kWidth), {.residual = x}));
  const Value hidden = builder.linear({x}, biased(200, kWidth), {.activation = Activation::GeluErf});
  x = layer_norm(builder.linear({hidden}, biased(kWidth, 200), {.residual = x}));
  x = builder.linear({builder.pool(x, Pool::Kind::First)}, biased(kWidth, kWidth), {.activation = Activation::Tanh});
  const Plan plan = show(builder, builder.linear({x}, biased(1, kWidth)));
  const Texts texts = ragged_texts(random);
  Driver driver = drive(plan, texts);
  check_whole_texts(driver, texts, Keep::Last);
}

}  // namespace
}  // namespace sluice::test
