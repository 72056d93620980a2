// What the op suite cannot reach: kernels and layouts that this device would not choose.

#include <cmath>
#include <cstring>

#include "backend/vulkan/fixture.h"
#include "backend/vulkan/weights/packing.h"

namespace sluice::vulkan {
namespace {

using namespace test;
using enum Format;

Weight grouped_q4(reference::RandomWeights& random, int rows, int columns, int group) {
  const Weight weight = random.matrix(Q4_0, rows, columns);
  auto* bytes = const_cast<std::byte*>(weight.data);
  for (int64_t block = 0; block < weight.bytes() / 18; ++block)
    std::memmove(bytes + 18 * block, bytes + 18 * (block - block % (group / 32)), 2);
  return weight;
}

TEST_F(Vulkan, ChoosesAProductAtEachStepAndKeepsItsBits) {
  tune_as_for_a_gpu();
  PlanBuilder builder;
  const Input in = builder.norm(builder.embed(random.table(140, 1280)), random.norm(1280));
  const Plan plan =
      show(builder, builder.gated_linear(in, random.matrix(Q4_K, 21, 1280), random.matrix(Q4_K, 21, 1280)));
  Driver driver = drive(plan, distinct_texts({140}));
  std::vector<Logits> rows;
  for (const int count : {1, 8, 1, 3, 1})
    std::ranges::move(driver.run(Role::Generated, {{0, count}}), back_inserter(rows));
  EXPECT_TRUE(driver.right(rows));
  driver.seek(0, 0);
  for (size_t step = 0; step < rows.size(); ++step) EXPECT_TRUE(same_bits(driver.run(Role::Generated, {{0, 1}}), rows));
}

TEST_F(Vulkan, KeepsAPromptsBitsInLargeAndSmallBlocks) {
  tune_as_for_a_gpu();
  PlanBuilder builder;
  const Value x = builder.embed(random.table(140, 96));
  const Plan plan = show(builder, builder.linear({x}, {{random.matrix(Q5_0, 6100, 96), random.values(6100)}}));
  Driver driver = drive(plan, distinct_texts({140}), {.prompt_rows = 140, .generated_rows = 1});
  const std::vector<Logits> large = driver.prompt(0, 140, Keep::Last);
  EXPECT_TRUE(driver.right(large));
  driver.seek(0, 137);
  EXPECT_TRUE(same_bits(driver.prompt(0, 140, Keep::Last), large));
}

// 13 rows are a whole tile and part of one.
TEST_F(Vulkan, MultipliesFourBitGroupsFromBuffersAndTextures) {
  struct Case {
    int group;
    int slices;  // two move on by 64 columns, and so come to the same group of 128 again
    bool half_input;
    bool specializes = true;
  };
  tune_as_for_a_gpu();
  for (const auto& [group, slices, half_input, specializes] : std::vector<Case>{{32, 32, true},
                                                                                {32, 2, false},
                                                                                {128, 32, false},
                                                                                {128, 32, true},
                                                                                {128, 2, true},
                                                                                {128, 2, false},
                                                                                {128, 2, false, false}}) {
    tuning.most_slices = slices;
    tuning.fuses = !half_input;
    tuning.fixes_groups = tuning.fixes_shapes = specializes;
    for (const int biases : {0, 13}) {
      SCOPED_TRACE(
          fmt::format("groups of {}, {} slices, F{} input, {} biases", group, slices, half_input ? 16 : 32, biases));
      PlanBuilder builder;
      const Value x = builder.select_rows(builder.embed(random.table(1, 1152)));
      const Value y = builder.linear({x}, {{grouped_q4(random, 13, 1152, group), random.values(biases)}});
      const Plan plan = std::move(builder).finish(y);
      tuning.textures = false;
      Driver driver = drive(plan, distinct_texts({1}), {1, 1});
      const std::vector<Logits> from_buffer = driver.run(Role::Generated, {{0, 1}});
      EXPECT_TRUE(driver.right(from_buffer));
      tuning.textures = true;
      EXPECT_TRUE(same_bits(drive(plan, distinct_texts({1}), {1, 1}).run(Role::Generated, {{0, 1}}), from_buffer));
    }
  }
}

TEST_F(Vulkan, TakesTheColumnsFromTheInputAndNotFromPaddedWeights) {
  tuning.fixes_shapes = true;
  for (const auto& [columns, half_input, textures] :
       {std::tuple{12, false, false}, {12, true, false}, {13, false, false}, {12, false, true}, {12, true, true}}) {
    SCOPED_TRACE(
        fmt::format("{} columns of F{}, from a {}", columns, half_input ? 16 : 32, textures ? "texture" : "buffer"));
    tuning.fuses = !half_input;
    tuning.textures = textures;
    // What follows the first token's columns is the second token.
    std::vector<float> table = random.values(columns);
    table.resize(4 * table.size(), NAN);
    PlanBuilder builder;
    const Value x = builder.embed(random.from_values(F32, columns, table));
    const Plan plan = show(builder, builder.linear({x}, {{random.matrix(F16, 5, columns)}}));
    const Texts texts = distinct_texts({4});
    Driver driver = drive(plan, texts, {4, 4});
    for (const Role role : {Role::Generated, Role::Prompt}) {
      driver.seek(0, 0);
      driver.program().submit({role, {driver.next_run(0, texts[0])}, {{.row = 0, .keep_logits = true}}});
      const std::span<const float> got = driver.program().collect()[0].logits;
      EXPECT_TRUE(driver.right({{0, 0, {got.begin(), got.end()}}}));
    }
  }
}

TEST_F(Vulkan, AttendsInAGpusShapes) {
  tuning.frugal = false;
  for (const Plan& plan : {layer({6, 2, 48}), layer({1, 1, 32}, Q8_0, {Retention::Rule::Window, 40})}) {
    Driver driver = drive(plan, distinct_texts({140}), {.prompt_rows = 140, .generated_rows = 1});
    driver.prompt(0, 120);
    const std::vector<Logits> whole = driver.prompt(0, 139, Keep::All);
    EXPECT_TRUE(driver.right(whole));
    driver.seek(0, 125);
    EXPECT_TRUE(same_bits(driver.prompt(0, 139, Keep::All, 5), whole));
    EXPECT_TRUE(driver.right(driver.run(Role::Generated, {{0, 1}})));
  }
}

TEST_F(Vulkan, AttendsWithPartOfTheQueriesInSharedMemory) {
  if (!tuning.coopmat) GTEST_SKIP() << "this device has no cooperative matrices";
  tuning.many_registers = false;
  const Plan plan = layer({2, 1, 144});
  Driver driver = drive(plan, distinct_texts({40}), {.prompt_rows = 40, .generated_rows = 1});
  EXPECT_TRUE(driver.right(driver.prompt(0, 40, Keep::All)));
}

TEST(VulkanPacking, IsWithinFivePercentOfTheFile) {
  for (const FormatTraits& format : all_formats()) {
    const int64_t stored = kTileRows * stored_bytes(format.format, 768);
    EXPECT_LE(packing_of(format.format).tile_bytes(768), stored + stored / 20) << format.name;
  }
}

TEST_F(Vulkan, MixesExpertsInAGpusShapes) {
  tune_as_for_a_gpu();
  const auto weights = [&] {
    ExpertWeights all{.bias = random.values(int64_t{3} * 64)};
    for (int expert = 0; expert < 3; ++expert) all.matrices.push_back(random.matrix(MXFP4, 64, 64));
    return all;
  };
  PlanBuilder builder;
  const Value routes = builder.route(builder.embed(random.table(140, 3)), {.used = 2});
  const Plan plan =
      show(builder, builder.experts({builder.embed(random.table(140, 64))}, routes, weights(), weights(), weights()));
  Driver driver = drive(plan, distinct_texts({140}));
  const std::vector<Logits> whole = driver.prompt(0, 137, Keep::All);
  EXPECT_TRUE(driver.right(whole));
  driver.seek(0, 80);
  EXPECT_TRUE(same_bits(driver.prompt(0, 137, Keep::All), whole));
  EXPECT_TRUE(driver.right(driver.run(Role::Generated, {{0, 3}})));
}

// 70 generated tokens go to their experts in blocks, and one finds its experts in the logits and mixes them itself.
TEST_F(Vulkan, GroupsABatchsExpertsAndKeepsTheirBits) {
  tune_as_for_a_gpu();
  const auto weights = [&](int rows, int columns) {
    ExpertWeights all;
    for (int expert = 0; expert < 20; ++expert) all.matrices.push_back(random.matrix(Q4_1, rows, columns));
    return all;
  };
  PlanBuilder builder;
  const Value x = builder.embed(random.table(70, 64));
  const Value routes = builder.route(builder.embed(random.table(70, 20)), {.used = 6, .renormalize = true});
  const Plan plan = show(builder, builder.experts(builder.norm(x, random.norm(64)), routes, weights(224, 64),
                                                  weights(224, 64), weights(64, 224), {.residual = x}));
  tuning.coopmat.reset();
  Driver driver = drive(plan, distinct_texts({70}), {.prompt_rows = 1, .generated_rows = 70});
  const std::vector<Logits> grouped = driver.run(Role::Generated, {{0, 70}});
  EXPECT_TRUE(driver.right(grouped));
  driver.seek(0, 0);
  for (const int count : {1, 5}) EXPECT_TRUE(same_bits(driver.run(Role::Generated, {{0, count}}), grouped));
}

// Its inputs keep 16 bits, so it needs none of the tolerance that a prompt's bytes do.
TEST_F(Vulkan, MultipliesInIntegersAsFinelyAsInHalves) {
  TunedBackend backend(*gpu, tuning);
  for (const Format format : {Q4_0, Q2_K, Q6_K, Q8_0, IQ1_M, IQ3_XXS, IQ4_XS}) {
    PlanBuilder builder;
    const Value x = builder.select_rows(builder.embed(random.table(3, 512)));
    const Value y = builder.linear(builder.norm(x, random.norm(512)), {{random.matrix(format, 40, 512)}});
    const Plan plan = std::move(builder).finish(y);
    Driver driver(backend, {.half_products = true}, plan, distinct_texts({3}), {3, 3});
    EXPECT_TRUE(driver.right(driver.run(Role::Generated, {{0, 3}}))) << traits(format).name;
  }
}

TEST_F(Vulkan, MergesAFewRowsSegmentsWithTheBitsOfMany) {
  tuning.frugal = false;
  const Plan plan = layer({4, 2, 32});
  Driver driver = drive(plan, distinct_texts({200}));
  for (const int position : {20, 190}) {
    driver.prompt(0, position);
    const std::vector<Logits> many = driver.run(Role::Generated, {{0, 8}});
    EXPECT_TRUE(driver.right(many));
    driver.seek(0, position);
    for (const int count : {1, 4, 1}) EXPECT_TRUE(same_bits(driver.run(Role::Generated, {{0, count}}), many));
  }
}

TEST_F(Vulkan, SpreadsWeightsAndCachesOverSmallBuffers) {
  const Plan plan = layer();
  const auto run = [&] {
    Driver driver = drive(plan, distinct_texts({140}), {.prompt_rows = 1, .generated_rows = 1, .first_page = 17});
    driver.prompt(0, 139);
    driver.program().copy_page(0, driver.pages(0, 0)[0], 1);
    driver.pages(0, 0)[0] = 1;
    return driver.run(Role::Generated, {{0, 1}});
  };
  const std::vector<Logits> usual = run();
  tuning.largest_buffer = 28 << 10;
  EXPECT_TRUE(same_bits(run(), usual));
}

TEST_F(Vulkan, SpreadsWeightsOverSlicesAndTextures) {
  PlanBuilder builder;
  // Of 2.4 and 1.3 MiB, in tiles that end within a row of texels.
  const Value x = builder.embed(random.table(1100, 576));
  const Plan plan = show(builder, builder.linear({x}, {{random.matrix(Q8_0, 2203, 576), random.values(2203)}}));
  const Texts texts{{0, 454, 455, 456, 911, 912, 1099}};
  tuning.textures = true;
  for (const int slices : {4, 1}) {
    SCOPED_TRACE(fmt::format("textures of {} slices", slices));
    tuning.largest_texture = slices * Texture::kSliceBytes;
    Driver driver = drive(plan, texts, {7, 7});
    for (const Role role : {Role::Generated, Role::Prompt}) {
      driver.seek(0, 0);
      EXPECT_TRUE(driver.right(driver.run(role, {{0, 7}})));
    }
  }
}

}  // namespace
}  // namespace sluice::vulkan
