// Attention to chosen blocks.

#include <fmt/core.h>

#include "backend/small_plans.h"

namespace sluice::test {
namespace {

using enum Format;

struct Choice {
  int heads;
  int size;
  int block;
  int count;
  Rope::Pairing pairing = Rope::Pairing::HalfSplit;
};

Value indexer_queries(PlanBuilder& plan, reference::RandomWeights& random, const Indexer& indexer,
                      Rope::Pairing pairing) {
  return plan.store_block_keys(input(plan, random, (indexer.heads + 1) * indexer.size), indexer,
                               random.norm(indexer.size), random.norm(indexer.size),
                               make_rope(indexer.size / 2, pairing));
}

ChosenBlocks choose(PlanBuilder& plan, reference::RandomWeights& random, const Choice& choice) {
  const Indexer indexer = plan.indexer(choice.heads, choice.size, choice.block);
  return plan.select_blocks(indexer_queries(plan, random, indexer, choice.pairing), indexer, choice.count);
}

// The reference allows any result after a near tie, so most rows must have none.
void expect_clear_choices(const Plan& plan, reference::Rounding rounding, const Texts& texts) {
  reference::Interpreter reference(plan, rounding, texts);
  int clear = 0;
  for (int position = 0; position < std::ssize(texts[0]); position += 16)
    clear += reference.logits(0, position).front().tolerance() < 1 ? 16 : 0;
  EXPECT_GT(clear, std::ssize(texts[0]) * 2 / 3);
}

TEST_P(Ops, ChoosesTheBestBlocks) {
  // With one head, half of the scores tie at 0.
  for (const Choice& choice : {Choice{4, 128, 4, 6}, Choice{1, 32, 3, 50, Rope::Pairing::Adjacent},
                               Choice{16, 256, 8, 2}, Choice{2, 48, 1, 3}, Choice{3, 64, 64, 1}}) {
    SCOPED_TRACE(fmt::format("{} heads of {}, {} blocks of {}", choice.heads, choice.size, choice.count, choice.block));
    PlanBuilder builder;
    const Plan plan = show(builder, choose(builder, random, choice).numbers);
    const Texts texts = two_texts(random, 205);
    expect_clear_choices(plan, GetParam().rounding, texts);
    check_texts(drive(plan, texts), 205);
  }
}

TEST_P(Ops, ChoosesAmongThousandsOfBlocks) {
  constexpr int kLength = 5000;
  PlanBuilder builder;
  const Plan plan = show(builder, choose(builder, random, {2, 32, 2, 40}).numbers);
  Driver driver = drive(plan, {random.tokens(kLength + 8, kVocabulary)});
  driver.prompt(0, kLength - 8);
  EXPECT_TRUE(driver.right(driver.prompt(0, kLength, Keep::All)));
  EXPECT_TRUE(driver.right(driver.run(Role::Generated, {{0, 8}})));
}

TEST_P(Ops, AttendsToChosenBlocks) {
  struct Case {
    Heads heads;
    Format keys;
    Format values;
    int block;
    int count;
  };
  for (const auto& [heads, keys, values, block, count] :
       {Case{{12, 1, 256}, F16, F16, 4, 40}, Case{{4, 2, 64}, Q8_0, Q8_0, 3, 5}, Case{{20, 1, 32}, BF16, BF16, 8, 1},
        Case{{2, 2, 128}, Q4_0, Q4_0, 5, 30}, Case{{3, 1, 96}, F16, Q8_0, 1, 7}}) {
    SCOPED_TRACE(fmt::format("heads of {} in {}, {} blocks of {}", heads.size, traits(keys).name, count, block));
    PlanBuilder builder(keys, values);
    const Value qkv = input(builder, random, (heads.queries + 2 * heads.kv) * heads.size);
    const Queries queries = builder.rope_and_store(qkv, heads, make_rope(16), builder.kv_cache(heads));
    const ChosenBlocks blocks = choose(builder, random, {4, 32, block, count});
    const Plan plan = show(builder, builder.attention(queries, {.blocks = blocks}));
    const Texts texts = two_texts(random, 205);
    expect_clear_choices(plan, GetParam().rounding, texts);
    check_texts(drive(plan, texts), 205);
  }
}

TEST_P(Ops, ForgetsTheBlockKeysOfRejectedDrafts) {
  PlanBuilder builder;
  const Plan plan = show(builder, choose(builder, random, {4, 32, 4, 2}).numbers);
  const Texts texts = two_texts(random);
  Driver driver = drive(plan, texts);
  const std::vector<Logits> plain = driver.run(Role::Generated, {{0, 60}});
  for (int position = 0; position < 60; position += 3) {
    driver.seek(0, position);
    driver.program().submit({.role = Role::Generated, .runs = {driver.next_run(0, std::span(texts[1]).first(6))}});
    driver.program().collect();
    driver.seek(0, position);
    EXPECT_TRUE(same_bits(driver.run(Role::Generated, {{0, 3}}), plain));
  }
}

}  // namespace
}  // namespace sluice::test
