// The kernels of prompts: tiles that follow the number of tokens, and the range of their 16-bit operands.

#include <fmt/core.h>

#include <cmath>

#include "backend/harness.h"
#include "backend/mixtures.h"
#include "backend/small_plans.h"

namespace sluice::test {
namespace {

using enum Format;

// The reference is slow for large matrices.
std::vector<Logits> a_few(const std::vector<Logits>& rows) {
  return {rows.front(), rows[rows.size() / 2], rows.back()};
}

// A block of tokens is up to 32, 64 or 128 wide, and the rows are shared out by how many blocks there are.
TEST_P(Ops, TheTilesOfAPromptChangeNoBit) {
  if (GetParam().device.starts_with("cpu")) GTEST_SKIP() << "only GPUs choose tiles";
  constexpr int kTokens = 300;
  for (const Format format : {Q4_K, Q6_K, Q8_0, IQ3_XXS, F16}) {
    SCOPED_TRACE(traits(format).name);
    PlanBuilder builder;
    const Value x = builder.embed(random.table(kTokens, 768));
    const Value hidden = builder.gated_linear(builder.norm(x, random.norm(768)), random.matrix(format, 11008, 768),
                                              random.matrix(format, 11008, 768));
    const Plan plan = show(builder, builder.linear({hidden}, {{random.matrix(format, 768, 11008)}}, {.residual = x}));
    Driver driver = drive(plan, distinct_texts({kTokens}));
    const std::vector<Logits> whole = driver.prompt(0, kTokens, Keep::All);
    EXPECT_TRUE(driver.right({whole.back()}));
    for (const int chunk : {13, 32, 33, 64, 65, 130}) {
      driver.seek(0, 0);
      EXPECT_TRUE(same_bits(driver.prompt(0, kTokens, Keep::All, chunk), whole)) << "chunks of " << chunk;
    }
  }
}

// One block of a GPU then works on each part in turn, with another codebook or arithmetic.
TEST_P(Ops, JoinsPartsOfEveryKindInALongPrompt) {
  if (GetParam().device.starts_with("cpu")) GTEST_SKIP() << "only GPUs choose tiles";
  constexpr int kTokens = 1100;
  PlanBuilder builder;
  const auto part = [&](Format format, int rows) {
    return Projection{random.matrix(format, rows, 256), random.values(rows)};
  };
  const Input in = builder.norm(builder.embed(random.table(kTokens, 256)), random.norm(256));
  const Plan plan =
      show(builder, builder.linear(in, {part(IQ2_S, 2100), part(BF16, 1030), part(IQ3_S, 1500), part(Q5_K, 40)}));
  Driver driver = drive(plan, distinct_texts({kTokens}), {.prompt_rows = kTokens});
  const std::vector<Logits> whole = driver.prompt(0, kTokens, Keep::All);
  EXPECT_TRUE(driver.right(a_few(whole)));
  driver.seek(0, 0);
  EXPECT_TRUE(same_bits(driver.prompt(0, kTokens, Keep::All, 50), whole));
}

// The parts share the rings, whose stages suit the largest and the smallest of them. Even numbers of blocks of tokens
// share their reads of the weights.
TEST_P(Ops, JoinsLargeAndSmallSlabsInTheLargestTiles) {
  if (GetParam().device.starts_with("cpu")) GTEST_SKIP() << "only GPUs choose tiles";
  constexpr int kTokens = 1000;
  for (const auto& [first, second] : {std::pair{Q6_K, F16}, {Q5_K, F32}, {Q8_0, Q6_K}, {IQ3_S, Q6_K}, {Q2_0, F16}}) {
    SCOPED_TRACE(fmt::format("{} and {}", traits(first).name, traits(second).name));
    PlanBuilder builder;
    const Input in = builder.norm(builder.embed(random.table(kTokens, 512)), random.norm(512));
    const Plan plan =
        show(builder, builder.linear(in, {{random.matrix(first, 3800, 512)}, {random.matrix(second, 200, 512)}}));
    Driver driver = drive(plan, distinct_texts({kTokens}), {.prompt_rows = kTokens});
    EXPECT_TRUE(driver.right(a_few(driver.prompt(0, kTokens, Keep::All))));
  }
}

// A long prompt has a RoPE kernel of its own, and a block of its attention takes several tiles.
TEST_P(Ops, AttendsInALongPromptAsInShortOnes) {
  if (GetParam().device.starts_with("cpu")) GTEST_SKIP() << "only GPUs choose tiles";
  constexpr int kTokens = 700;
  for (const Heads& heads : {Heads{32, 8, 128}, Heads{27, 3, 64}, Heads{16, 2, 256}, Heads{8, 1, 512}}) {
    SCOPED_TRACE(fmt::format("heads of {}", heads.size));
    PlanBuilder builder;
    const Value qkv = builder.embed(random.table(50, int64_t{heads.queries + 2 * heads.kv} * heads.size));
    const Rope rope = make_rope(64, heads.size == 64 ? Rope::Pairing::Adjacent : Rope::Pairing::HalfSplit);
    const HeadNorms norms{.query = random.norm(heads.size), .key = random.norm(heads.size)};
    const Queries queries =
        builder.rope_and_store(qkv, heads, rope, builder.kv_cache(heads), heads.size == 128 ? HeadNorms{} : norms);
    const Plan plan = show(builder, builder.attention(queries));
    Driver driver = drive(plan, {random.tokens(kTokens, 50)}, {.prompt_rows = kTokens});
    const std::vector<Logits> whole = driver.prompt(0, kTokens, Keep::All);
    EXPECT_TRUE(driver.right({whole[100]}));
    driver.seek(0, 0);
    EXPECT_TRUE(same_bits(driver.prompt(0, kTokens, Keep::All, 100), whole));
  }
}

// The largest weights times the largest activations, all of one sign, are what overflows a sum in F16.
TEST_P(Ops, AddsUpTheLargestHalves) {
  const Weight weight = random.from_values(F16, 128, std::vector<float>(size_t{1024} * 128, 65504));
  for (const float input : {1.0F, 0.99F, 0.9995F, 3e4F}) {
    PlanBuilder builder;
    const Value x = builder.embed(random.from_values(F32, 128, std::vector<float>(128, input)));
    const Plan plan = show(builder, builder.linear({x}, {{weight}}));
    const double expected = 128.0 * 65504 * input;
    EXPECT_NEAR(drive(plan, distinct_texts({1})).prompt(0, 1, Keep::All).at(0).values.back(), expected,
                2e-3 * expected);
  }
}

// A feed-forward block with the outliers of trained models (arXiv 2402.17762, 2411.07191).
struct Outliers {
  const char* like;
  float massive;       // two channels of every other token, where the rest are about 1
  float norm;          // the usual weight of the norm, which all but silences those two channels
  float largest_norm;  // of a few other channels
  float largest_row;   // one row each of gate and up, in units of the others
};
constexpr Outliers kOutliers[] = {
    {"Qwen", 8000, 1, 30, 60}, {"Gemma", 5000, 100, 1000, 30}, {"Gemma", 60000, 400, 2000, 100}};

class OutlyingBlock {
 public:
  static constexpr int kWidth = 1024, kHidden = 64, kTokens = 40;

  OutlyingBlock(reference::RandomWeights& random, const Outliers& outliers) : random_(random), outliers_(outliers) {}

  Input input(PlanBuilder& builder) {
    std::vector<float> rows = random_.values(int64_t{kTokens} * kWidth);
    Norm norm{random_.values(kWidth, 0.3F * outliers_.norm, outliers_.norm), 1e-6F};
    for (const int channel : {17, 700}) {
      for (int token = 0; token < kTokens; token += 2) rows[token * kWidth + channel] = outliers_.massive;
      norm.weight[channel] = 0.01F;
    }
    for (const int channel : {3, 300, 900}) norm.weight[channel] = outliers_.largest_norm;
    return builder.norm(builder.embed(random_.from_values(F32, kWidth, rows)), norm);
  }

  Weight gate_or_up() {
    std::vector<float> weights = random_.values(int64_t{kHidden} * kWidth, 1 / std::sqrt(float{kWidth}));
    for (int column = 0; column < kWidth; ++column) weights[5 * kWidth + column] *= outliers_.largest_row;
    return random_.from_values(BF16, kWidth, weights);
  }

  // It shows every value on its own, so that the largest cannot hide the loss of the others.
  Weight down() { return random_.identity(F16, kHidden); }

 private:
  reference::RandomWeights& random_;
  Outliers outliers_;
};

void check_outliers(Driver&& driver) {
  EXPECT_TRUE(driver.right(driver.run(Role::Generated, {{0, 1}})));
  EXPECT_TRUE(driver.right(driver.run(Role::Generated, {{0, 19}})));
  EXPECT_TRUE(driver.right(driver.run(Role::Prompt, {{0, 20}})));
}

TEST_P(Ops, OutliersCostOrdinaryValuesNoPrecision) {
  for (const Outliers& outliers : kOutliers) {
    SCOPED_TRACE(fmt::format("as in {}, with channels of {}", outliers.like, outliers.massive));
    OutlyingBlock block(random, outliers);
    PlanBuilder builder;
    const Value hidden = builder.gated_linear(block.input(builder), block.gate_or_up(), block.gate_or_up());
    const Plan plan = show(builder, builder.linear({hidden}, {{block.down()}}));
    check_outliers(drive(plan, distinct_texts({OutlyingBlock::kTokens})));
  }
}

TEST_P(Ops, OutliersCostExpertsNoPrecision) {
  constexpr int kExperts = 3;
  for (const Outliers& outliers : kOutliers) {
    SCOPED_TRACE(fmt::format("as in {}, with channels of {}", outliers.like, outliers.massive));
    OutlyingBlock block(random, outliers);
    ExpertWeights gate, up, down;
    for (int expert = 0; expert < kExperts; ++expert) {
      gate.matrices.push_back(block.gate_or_up());
      up.matrices.push_back(block.gate_or_up());
      down.matrices.push_back(block.down());
    }
    PlanBuilder builder;
    const Input in = block.input(builder);
    const Weight logits = random.from_values(F32, kExperts, spaced_logits(random, OutlyingBlock::kTokens, kExperts));
    const Value routes = builder.route(builder.embed(logits), {.used = 2});
    const Plan plan = show(builder, builder.experts(in, routes, gate, up, down));
    check_outliers(drive(plan, distinct_texts({OutlyingBlock::kTokens})));
  }
}

}  // namespace
}  // namespace sluice::test
