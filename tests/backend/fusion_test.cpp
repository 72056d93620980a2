// Runs of ops that a back end may compute in one kernel, in the forms that it takes and in some just beside those.

#include <fmt/core.h>

#include <algorithm>
#include <iterator>

#include "backend/small_plans.h"

namespace sluice::test {
namespace {

constexpr int kWidth = 64;

Value projected(PlanBuilder& plan, reference::RandomWeights& random, Value value, std::optional<Value> residual = {}) {
  return plan.linear({value}, {{random.matrix(Format::F16, kWidth, plan.width(value))}}, {.residual = residual});
}

TEST_P(Ops, GatesTheInputOfAProduct) {
  struct Case {
    int width, group, first_column;
    Activation activation;
  };
  for (const auto& [width, group, first_column, activation] :
       {Case{6144, 128, 0, Activation::Silu}, Case{8192, 4, 0, Activation::Sigmoid},
        Case{260, 0, 520, Activation::Gelu}, Case{8448, 128, 0, Activation::Silu}, Case{512, 256, 0, Activation::Silu},
        Case{96, 0, 3, Activation::Gelu}}) {
    SCOPED_TRACE(fmt::format("{} columns in groups of {}", width, group));
    PlanBuilder builder;
    const Value in = input(builder, random, first_column + width, 300);
    const Value gate = input(builder, random, width, 3);
    const auto norm = group > 0 ? std::optional(random.norm(group)) : std::nullopt;
    const Value gated =
        builder.combine(in, {.first_column = first_column, .norm = norm, .gate = gate, .gating = {activation}}, width);
    const Plan plan = show(builder, projected(builder, random, gated));
    check_texts(drive(plan, two_texts(random, 8)), 8, 3);
  }
}

TEST_P(Ops, GatesAttentionBeforeItsProduct) {
  for (const Heads& heads : {Heads{6, 1, 256}, Heads{6, 2, 64}}) {
    PlanBuilder builder;
    const Value qkv = input(builder, random, (heads.queries + 2 * heads.kv) * heads.size);
    const Value gate = input(builder, random, heads.queries * heads.size, 3);
    const Value mixed = builder.attention(builder.rope_and_store(qkv, heads, make_rope(32), builder.kv_cache(heads)));
    const Value gated = builder.combine(mixed, {.gate = gate, .gating = {Activation::Sigmoid}});
    const Plan plan = show(builder, projected(builder, random, gated));
    check_texts(drive(plan, two_texts(random, 140)), 140);
  }
}

// The run crosses the ends of segments and of pages, and the window's start crosses a page's.
TEST_P(Ops, AttendsWithTheSameBitsForEachTokenOfADraft) {
  for (const Heads& heads : {Heads{6, 1, 256}, Heads{6, 2, 64}, Heads{12, 1, 128}}) {
    for (const int window : {0, 195}) {
      SCOPED_TRACE(fmt::format("{} heads of {}, window {}", heads.queries, heads.size, window));
      PlanBuilder builder;
      const Value qkv = input(builder, random, (heads.queries + 2 * heads.kv) * heads.size);
      const KvViews cache =
          builder.kv_cache(heads, {window > 0 ? Retention::Rule::Window : Retention::Rule::All, window});
      const Plan plan = show(builder, builder.attention(builder.rope_and_store(qkv, heads, make_rope(32), cache)));
      Driver driver = drive(plan, {random.tokens(290, kVocabulary)});
      driver.prompt(0, 250);
      std::vector<Logits> alone(40);
      std::ranges::generate(alone, [&] { return driver.run(Role::Generated, {{0, 1}}).front(); });
      for (const int count : {4, 5, 40}) {
        driver.seek(0, 250);
        for (int done = 0; done < 40; done += count)
          EXPECT_TRUE(same_bits(driver.run(Role::Generated, {{0, count}}), alone)) << "runs of " << count;
      }
    }
  }
}

// The tokens go through every row of a tile of keys, and beyond the first tile of a segment.
TEST_P(Ops, TurnsOneTokensHeadsAsItDoesABatchs) {
  using enum Rope::Pairing;
  for (const auto& [heads, pairing, start] : {std::tuple{Heads{16, 2, 128}, HalfSplit, 50},
                                              {Heads{3, 3, 64}, Adjacent, 0},
                                              {Heads{10, 1, 256}, HalfSplit, 1075}}) {
    SCOPED_TRACE(fmt::format("{} heads of {}", heads.queries, heads.size));
    PlanBuilder builder;
    const Value qkv = input(builder, random, (heads.queries + 2 * heads.kv) * heads.size, 3);
    const HeadNorms norms{random.norm(heads.size), random.norm(heads.size), random.norm(heads.size)};
    const Queries queries = builder.rope_and_store(qkv, heads, make_rope(64, pairing), builder.kv_cache(heads), norms);
    const Plan plan = show(builder, passed_on(builder, random, builder.attention(queries)));
    const Texts text{random.tokens(start + 48, kVocabulary)};
    Driver one_by_one = drive(plan, text);
    Driver together = drive(plan, text);
    if (start > 0) {
      one_by_one.prompt(0, start);
      together.prompt(0, start);
    }
    std::vector<Logits> alone(48);
    std::ranges::generate(alone, [&] { return one_by_one.run(Role::Generated, {{0, 1}}).front(); });
    EXPECT_TRUE(same_bits(together.run(Role::Generated, {{0, 48}}), alone));
  }
}

TEST_P(Ops, RunsAWholeDeltaLayer) {
  for (const auto& [heads, tap_count] : {std::pair{DeltaHeads{2, 4, 128, 128, true}, 4},
                                         {DeltaHeads{2, 4, 22, 32, false}, 2},
                                         {DeltaHeads{1, 4, 32, 32, false}, 5}}) {
    SCOPED_TRACE(fmt::format("keys of {}, {} taps", heads.key_size, tap_count));
    PlanBuilder builder;
    const int width = 2 * heads.keys * heads.key_size + heads.values * heads.value_size;
    const Value residual = input(builder, random, kWidth);
    const Value qkv = input(builder, random, width);
    const Value gates = input(builder, random, 2 * heads.values, 2);
    const Value gate = input(builder, random, heads.values * heads.value_size);
    std::vector<std::vector<float>> taps(tap_count);
    for (auto& tap : taps) tap = random.values(width);
    const Value mixed =
        builder.gated_delta(builder.short_convolution(qkv, taps), gates, heads, {-0.01F, -0.1F, -1, -4});
    const Value gated = builder.combine(mixed, {.norm = random.norm(heads.value_size), .gate = gate});
    const Plan plan = show(builder, projected(builder, random, gated, residual));
    check_texts(drive(plan, two_texts(random)), 70, kPageTokens);
    check_drafts(drive(plan, draft_texts()), drive(plan, draft_texts()));
  }
}

// The first has DeepSeek's sizes, and enough keys for several segments.
TEST_P(Ops, RunsAWholeLatentLayer) {
  using enum Rope::Pairing;
  for (const auto& [heads, key_size, rank, turned, pairing, length] :
       {std::tuple{3, 128, 512, 64, Adjacent, 300}, {18, 24, 40, 8, HalfSplit, 70}, {2, 32, 288, 96, HalfSplit, 70}}) {
    SCOPED_TRACE(fmt::format("a latent of {} and {}", rank, turned));
    PlanBuilder builder;
    const auto by_head = [&, count = heads](int rows, int columns) {
      std::vector<Weight> matrices(count);
      for (Weight& matrix : matrices)
        matrix = random.matrix(columns % 32 == 0 ? Format::Q8_0 : Format::F16, rows, columns);
      return matrices;
    };
    const Value latent = input(builder, random, rank + turned);
    const Value absorbed =
        builder.head_linear(input(builder, random, heads * (key_size + turned)), by_head(rank, key_size));
    const Queries queries =
        builder.rope_and_store_latent(absorbed, latent, random.norm(rank), make_rope(turned, pairing));
    const Plan plan = show(builder, builder.head_linear(builder.attention(queries), by_head(72, rank)));
    check_texts(drive(plan, two_texts(random, length)), length);
  }
}

// Gemma's. A reader beside the next product breaks the run of sums, and the widest rows are too long for a prologue.
TEST_P(Ops, AddsNormalisedRowsToTheResidualStream) {
  using enum Format;
  for (const auto& [width, format, has_other_reader] :
       {std::tuple{2560, F16, false}, {4096, F16, true}, {68, F16, false}, {4100, F16, false}, {1536, Q8_0, false}}) {
    SCOPED_TRACE(fmt::format("{} columns", width));
    PlanBuilder builder;
    const auto matrix = [&, stored = format](int rows, int columns) { return random.matrix(stored, rows, columns); };
    Value x = input(builder, random, width, 3);
    Value hidden = input(builder, random, kWidth);
    const auto add = [&, rows = width](float scale) {
      const Value update = builder.linear({hidden}, {{matrix(rows, kWidth)}});
      x = builder.combine(update, {.norm = random.norm(rows), .residual = x, .scale = scale});
    };
    for (int layer = 0; layer < 2; ++layer) {
      add(1);
      hidden = builder.gated_linear(builder.norm(x, random.norm(width)), matrix(kWidth, width), matrix(kWidth, width));
      add(1);
      hidden = projected(builder, random, x);
      if (has_other_reader && layer == 0) hidden = projected(builder, random, x, hidden);
      add(0.75F);
      const Input in = builder.norm(x, random.norm(width));
      const Value gate = builder.linear(in, {{matrix(kWidth, width)}});
      hidden = builder.combine(builder.linear(in, {{matrix(kWidth, width)}}), {.gate = gate});
    }
    const Plan plan = show(builder, builder.linear({hidden}, {{matrix(width, kWidth)}}, {.residual = x}));
    check_texts(drive(plan, two_texts(random, 8)), 8, 3);
  }
}

// Every expert is used, so that no rounding can change the choice. The widest gives a block several tiles.
TEST_P(Ops, WeightsASharedExpert) {
  constexpr int kExperts = 4;
  for (const auto& [weighted, width, length] : {std::tuple{true, 64, 96}, {false, 64, 1216}, {true, 4352, 352}}) {
    SCOPED_TRACE(fmt::format("{} by {}", width, length));
    PlanBuilder builder;
    const auto experts = [&](int rows, int columns) {
      ExpertWeights weights;
      for (int expert = 0; expert < kExperts; ++expert)
        weights.matrices.push_back(random.matrix(Format::F16, rows, columns));
      return weights;
    };
    const Value x = input(builder, random, width);
    const Input in = builder.norm(x, random.norm(width));
    const Value share = weighted ? builder.linear(in, {{random.matrix(Format::F32, 1, width, 2)}}) : Value{};
    const Value routes =
        builder.route(builder.linear(in, {{random.matrix(Format::F32, kExperts, width)}}), {.used = kExperts});
    Value hidden = builder.gated_linear(in, random.matrix(Format::Q8_0, length, width),
                                        random.matrix(Format::Q8_0, length, width));
    if (weighted) hidden = builder.combine(hidden, {.gate = share, .gating = {Activation::Sigmoid}});
    const Value mixed =
        builder.experts(in, routes, experts(32, width), experts(32, width), experts(width, 32), {.residual = x});
    const Plan plan =
        show(builder, builder.linear({hidden}, {{random.matrix(Format::F16, width, length)}}, {.residual = mixed}));
    check_texts(drive(plan, two_texts(random, 8)), 8, 3);
  }
}

}  // namespace
}  // namespace sluice::test
