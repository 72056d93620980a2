// Embed, Linear, GatedLinear and SelectRows.

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "backend/harness.h"

namespace sluice::test {
namespace {

using enum Format;

constexpr int kRows = 300;

// Rows of very different sizes, so that one token's scale cannot pass for another's.
Weight uneven_table(reference::RandomWeights& random, int rows, int columns) {
  std::vector<float> values;
  for (int row = 0; row < rows; ++row) {
    const std::vector<float> more = random.values(columns, std::ldexp(1.0F, row % 7 - 4));
    values.insert(values.end(), more.begin(), more.end());
  }
  return random.from_values(F32, columns, values);
}

Plan show(PlanBuilder& plan, Value value) {
  const Value logits = plan.select_rows(value);
  return std::move(plan).finish(logits);
}

Plan product_plan(const Weight& table, const std::vector<Projection>& parts, const std::optional<Norm>& norm = {}) {
  PlanBuilder plan;
  return show(plan, plan.linear({plan.embed(table), norm}, parts));
}

void check_rows(Driver&& driver, const std::vector<int>& generated, const std::vector<int>& prompts) {
  for (const Role role : {Role::Generated, Role::Prompt}) {
    for (const int rows : role == Role::Prompt ? prompts : generated) {
      driver.seek(0, 0);
      EXPECT_TRUE(driver.right(driver.run(role, {{0, rows}})))
          << rows << (role == Role::Prompt ? " prompt rows" : " generated rows");
    }
  }
}

void check_few_rows(Driver&& driver) { check_rows(std::move(driver), {1, 9, 70}, {1, 70}); }

TEST_P(Ops, EmbedsEveryFormatExactly) {
  for (const FormatTraits& format : all_formats()) {
    SCOPED_TRACE(format.name);
    PlanBuilder builder;
    const Plan plan =
        show(builder, builder.embed(random.matrix(format.format, 37, format.block_weights > 32 ? 768 : 352)));
    check_few_rows(drive(plan, {random.tokens(70, 37)}));
  }
}

TEST_P(Ops, EmbedsATableThatIsAlsoTheHead) {
  for (const FormatTraits& format : all_formats()) {
    SCOPED_TRACE(format.name);
    const Weight table = random.matrix(format.format, 75, 512, 20);
    PlanBuilder builder;
    const Value rows = builder.select_rows(builder.embed(table));
    const Value logits = builder.linear(builder.norm(rows, random.norm(512)), {{table}});
    const Plan plan = std::move(builder).finish(logits);
    check_few_rows(drive(plan, distinct_texts({75})));
  }
}

TEST_P(Ops, MultipliesEveryFormatAtEveryWidth) {
  const Weight table = uneven_table(random, kRows, 512);
  for (const FormatTraits& format : all_formats()) {
    SCOPED_TRACE(format.name);
    const Plan plan = product_plan(table, {{random.matrix(format.format, 80, 512)}});
    check_rows(drive(plan, distinct_texts({kRows})), {1, 2, 3, 8, 9, 17, 33, 64, 70}, {1, 5, 16, 47, 65, 129, kRows});
  }
}

// With a single 1 in each input, no weight can hide behind the rounding of the others.
TEST_P(Ops, UsesEachWeightInItsPlace) {
  const Weight table = random.identity(F32, 256);
  for (const FormatTraits& format : all_formats()) {
    SCOPED_TRACE(format.name);
    const Plan plan = product_plan(table, {{random.matrix(format.format, 32, 256)}});
    Driver driver = drive(plan, distinct_texts({256}));
    for (int step = 0; step < 4; ++step) EXPECT_TRUE(driver.right(driver.run(Role::Generated, {{0, 64}})));
    check_rows(std::move(driver), {}, {256});
  }
}

// The largest codes times the largest activations, all of one sign, are what overflows a narrow sum.
TEST_P(Ops, AddsUpExtremeCodes) {
  std::vector<float> inputs(512, 1);
  std::fill_n(inputs.begin(), 256, -1);
  const Weight table = random.from_values(F32, 256, inputs);
  for (const FormatTraits& format : all_formats()) {
    for (const uint8_t fill : {0x00, 0x77, 0x7f, 0x80, 0xff}) {
      if (format.block_weights == 1) continue;
      SCOPED_TRACE(fmt::format("{} filled with {:#x}", format.name, fill));
      std::vector<uint8_t> bytes(stored_bytes(format.format, int64_t{16} * 256), fill);
      for (size_t block = 0; block < bytes.size(); block += format.block_bytes) {
        reference::set_scales(format.format, reinterpret_cast<std::byte*>(&bytes[block]), 0x1p-10F, 0x1p-10F);
      }
      const Weight weight{"extreme", format.format, 16, 256, reinterpret_cast<const std::byte*>(bytes.data())};
      // Equal terms have equal rounding errors, which the reference takes to be independent; so this is the worst case.
      std::vector<float> weights(256);
      decode(format.format, weight.data, weights);
      if (std::ranges::count(weights, 0) == 256) continue;  // in some formats this byte is not an extreme but zero
      const double sum = std::accumulate(weights.begin(), weights.end(), 0.0);
      const double tolerance =
          256 * 0x1p-10 * std::abs(std::ranges::max(weights, {}, [](float w) { return std::abs(w); }));
      const Plan plan = product_plan(table, {{weight}});
      for (const Role role : {Role::Generated, Role::Prompt}) {
        for (const Logits& row : drive(plan, distinct_texts({2}), {2, 2}).run(role, {{0, 2}})) {
          EXPECT_NEAR(row.values.at(0), row.position == 0 ? -sum : sum, tolerance);
        }
      }
    }
  }
}

TEST_P(Ops, MultipliesOddShapes) {
  struct Shape {
    Format format;
    int rows;
    int columns;
  };
  for (const auto& [format, rows, columns] : std::vector<Shape>{{Q4_0, 352, 160},
                                                                {Q4_1, 160, 352},
                                                                {Q5_0, 77, 576},
                                                                {Q5_1, 1, 160},
                                                                {Q8_0, 17, 352},
                                                                {Q8_0, 130, 32},
                                                                {F16, 100, 72},
                                                                {BF16, 31, 576},
                                                                {F32, 7, 40},
                                                                {IQ4_NL, 33, 352},
                                                                {MXFP4, 19, 160},
                                                                {NVFP4, 40, 320},
                                                                {IQ3_XXS, 21, 1280},
                                                                {TQ1_0, 50, 768},
                                                                {Q4_K, 45, 768},
                                                                {Q5_K, 15, 256},
                                                                {Q6_K, 131, 1280}}) {
    const Weight weight = random.matrix(format, rows, columns);
    SCOPED_TRACE(weight.name);
    const Plan plan = product_plan(uneven_table(random, 70, columns), {{weight}}, random.norm(columns));
    check_few_rows(drive(plan, distinct_texts({70})));
  }
}

TEST_P(Ops, MultipliesLargeMatrices) {
  for (const Weight& weight :
       {random.matrix(Q4_K, 4096, 1024), random.matrix(Q6_K, 48, 14336), random.matrix(Q4_K, 1024, 4096),
        random.matrix(F16, 40, 14336), random.matrix(Q8_0, 20011, 128)}) {
    SCOPED_TRACE(weight.name);
    // The reference is slow at this size, so only some rows are compared.
    const Plan plan = product_plan(uneven_table(random, 140, static_cast<int>(weight.columns)), {{weight}});
    Driver driver = drive(plan, distinct_texts({140}));
    for (const int rows : {1, 9, 64, 140}) {
      driver.seek(0, 0);
      const std::vector<Logits> all = driver.run(rows > 64 ? Role::Prompt : Role::Generated, {{0, rows}});
      EXPECT_TRUE(driver.right({all.front(), all[rows / 2], all.back()})) << rows << " rows";
    }
  }
}

TEST_P(Ops, JoinsMixedFormatsWithBiases) {
  const Weight table = uneven_table(random, 70, 256);
  const auto part = [&](Format format, int rows, bool bias) {
    return Projection{random.matrix(format, rows, 256), random.values(bias ? rows : 0)};
  };
  for (const auto& parts :
       std::vector<std::vector<Projection>>{{part(Q4_K, 128, false), part(Q4_K, 64, false), part(Q6_K, 64, false)},
                                            {part(Q8_0, 40, true), part(F16, 23, false), part(Q5_K, 9, true)},
                                            {part(BF16, 48, true), part(Q4_1, 16, true), part(F32, 50, true)}}) {
    SCOPED_TRACE(parts[0].weight.name + ", " + parts[1].weight.name + ", " + parts[2].weight.name);
    const Plan plan = product_plan(table, parts, random.norm(256));
    check_few_rows(drive(plan, distinct_texts({70})));
  }
}

TEST_P(Ops, NormalisesWithItsEpsilon) {
  const Plan plan =
      product_plan(random.table(70, 160, 0.01F), {{random.matrix(F16, 48, 160)}}, Norm{random.values(160), 1e-3F});
  check_few_rows(drive(plan, distinct_texts({70})));
}

TEST_P(Ops, AddsResiduals) {
  for (const Format format : {F16, Q4_0}) {
    SCOPED_TRACE(traits(format).name);
    PlanBuilder builder;
    Value x = builder.embed(uneven_table(random, 70, 160));
    for (int layer = 0; layer < 2; ++layer) {
      const Value wide = builder.linear(builder.norm(x, random.norm(160)), {{random.matrix(format, 352, 160)}});
      x = builder.linear({wide}, {{random.matrix(format, 160, 352), random.values(layer == 0 ? 160 : 0)}},
                         {.residual = x});
    }
    const Plan plan = show(builder, x);
    check_few_rows(drive(plan, distinct_texts({70})));
  }
}

TEST_P(Ops, Gates) {
  struct Shape {
    Format gate;
    Format up;
    int rows;
    int columns;
  };
  for (const auto& [gate, up, rows, columns] : std::vector<Shape>{{F16, F16, 72, 72},
                                                                  {Q4_K, Q4_K, 256, 512},
                                                                  {Q4_K, Q6_K, 96, 256},
                                                                  {Q8_0, BF16, 40, 352},
                                                                  {F32, Q5_0, 160, 160}}) {
    SCOPED_TRACE(fmt::format("{} and {}, {}x{}", traits(gate).name, traits(up).name, rows, columns));
    PlanBuilder builder;
    Input in{builder.embed(uneven_table(random, 130, columns))};
    if (gate != F32) in.norm = random.norm(columns);
    const Value hidden =
        builder.gated_linear(in, random.matrix(gate, rows, columns, 3), random.matrix(up, rows, columns));
    const Plan plan = show(builder, builder.linear({hidden}, {{random.identity(F16, rows)}}));
    check_rows(drive(plan, distinct_texts({130})), {1, 3, 8, 17, 33, 70}, {1, 130});
  }
}

TEST_P(Ops, RunsTheHeadOnSelectedRows) {
  for (const Format format : {F16, Q6_K}) {
    SCOPED_TRACE(traits(format).name);
    PlanBuilder builder;
    const Value rows = builder.select_rows(builder.embed(uneven_table(random, 400, 256)));
    const Value logits = builder.linear(builder.norm(rows, random.norm(256)), {{random.matrix(format, 1003, 256)}});
    const Plan plan = std::move(builder).finish(logits);
    Driver driver = drive(plan, distinct_texts({200, 100, 100}));
    EXPECT_TRUE(driver.run(Role::Prompt, {{0, 20}}, Keep::None).empty());
    EXPECT_TRUE(driver.right(driver.run(Role::Prompt, {{2, 7}, {0, 90}, {1, 1}}, Keep::Last)));
    EXPECT_TRUE(driver.right(driver.run(Role::Generated, {{1, 4}, {2, 1}, {0, 3}}, Keep::Last)));
    EXPECT_TRUE(driver.right(driver.run(Role::Prompt, {{1, 80}})));
  }
}

TEST_P(Ops, TakesActivationsBeyondF16) {
  for (const Format format : {F16, BF16, Q4_K, Q8_0}) {
    SCOPED_TRACE(traits(format).name);
    PlanBuilder builder;
    const Value x = builder.embed(random.table(64, 256, 1e5F));
    const Value hidden = builder.gated_linear(builder.norm(x, random.norm(256)), random.matrix(format, 256, 256, 300),
                                              random.matrix(format, 256, 256, 300));
    const Value stream = builder.linear({hidden}, {{random.matrix(format, 256, 256)}}, {.residual = x});
    const Plan plan = show(builder, builder.linear({stream}, {{random.matrix(format, 32, 256)}}));
    check_rows(drive(plan, {random.tokens(512, 64)}, {.prompt_rows = 512}), {1, 8, 63, 64},
               {1, 8, 63, 64, format == F16 ? 512 : 65});
  }
}

TEST_P(Ops, TakesTinyAndZeroActivations) {
  for (const float deviation : {1e-9F, 0.0F}) {
    for (const Format format : {F16, Q4_0}) {
      SCOPED_TRACE(fmt::format("{} times {}", traits(format).name, deviation));
      const Plan plan = product_plan(random.table(70, 256, deviation), {{random.matrix(format, 32, 256)}});
      check_few_rows(drive(plan, distinct_texts({70})));
    }
  }
}

}  // namespace
}  // namespace sluice::test
