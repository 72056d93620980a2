// The ops and options that only some families use.

#include <fmt/core.h>

#include <algorithm>

#include "backend/small_plans.h"

namespace sluice::test {
namespace {

using enum Format;

constexpr std::array kGatings{Gating{Activation::Gelu},           Gating{Activation::Sigmoid},
                              Gating::clamped_silu(1.702F, 1.5F), Gating{Activation::Identity},
                              Gating{Activation::GeluErf},        Gating{Activation::Tanh},
                              Gating{Activation::ReluSquared}};

TEST_P(Ops, ScalesEmbeddings) {
  PlanBuilder builder;
  const Plan plan = show(builder, builder.embed(random.matrix(Q8_0, kVocabulary, 96), 11.5F));
  check_texts(drive(plan, two_texts(random)));
}

TEST_P(Ops, GatesInEveryWay) {
  for (const Gating& gating : kGatings) {
    SCOPED_TRACE(static_cast<int>(gating.activation));
    PlanBuilder builder;
    const Value hidden = builder.gated_linear({input(builder, random, 96)}, random.matrix(F16, 72, 96, 3),
                                              random.matrix(F16, 72, 96, 2), gating);
    const Plan plan = show(builder, passed_on(builder, random, hidden));
    check_texts(drive(plan, two_texts(random)));
  }
}

TEST_P(Ops, GatesAndScalesExpertsInEveryWay) {
  for (const Gating& gating : kGatings) {
    SCOPED_TRACE(static_cast<int>(gating.activation));
    const auto weights = [&](int rows, int columns) {
      ExpertWeights all{.bias = random.values(int64_t{8} * rows)};
      for (int expert = 0; expert < 8; ++expert) all.matrices.push_back(random.matrix(F16, rows, columns, 2));
      return all;
    };
    PlanBuilder builder;
    const Value routes =
        builder.route(input(builder, random, 8), {.used = 3, .renormalize = true, .expert_scales = random.values(8)});
    const Plan plan = show(builder, builder.experts({input(builder, random, 64)}, routes, weights(96, 64),
                                                    weights(96, 64), weights(64, 96), {.gating = gating}));
    check_texts(drive(plan, two_texts(random)));
  }
}

TEST_P(Ops, Combines) {
  struct Case {
    int width;
    int columns = width;
    int norm = 0;
    int gate = 0;
    bool residual = false;
    Combination rest;
  };
  for (const auto& [width, columns, norm, gate, residual, rest] : std::vector<Case>{
           {.width = 600, .norm = 600, .residual = true, .rest = {.scale = 0.7F}},
           {.width = 120, .norm = 40, .gate = 120},
           {.width = 300, .gate = 1, .rest = {.gating = {Activation::Sigmoid}}},
           {.width = 200, .columns = 50, .gate = 50, .rest = {.first_column = 150, .gating = {Activation::Gelu}}},
           {.width = 8201, .rest = {.softcap = 2}}}) {
    SCOPED_TRACE(fmt::format("{} of {} columns", columns, width));
    PlanBuilder builder;
    Combination combination = rest;
    if (norm > 0) combination.norm = random.norm(norm);
    if (gate > 0) combination.gate = input(builder, random, gate, 3);
    if (residual) combination.residual = input(builder, random, columns);
    const Plan plan = show(builder, builder.combine(input(builder, random, width, 3), combination, columns));
    check_texts(drive(plan, two_texts(random)));
  }
}

TEST_P(Ops, MultipliesEachHeadByItsOwnMatrix) {
  for (const auto& [format, rows, columns, passed] :
       {std::tuple{F16, 72, 40, 8}, {Q8_0, 512, 128, 64}, {Q4_K, 24, 256, 0}}) {
    SCOPED_TRACE(traits(format).name);
    PlanBuilder builder;
    std::vector<Weight> matrices(3);
    for (Weight& matrix : matrices) matrix = random.matrix(format, rows, columns);
    const Plan plan = show(builder, builder.head_linear(input(builder, random, 3 * (columns + passed)), matrices));
    check_texts(drive(plan, two_texts(random)));
  }
}

TEST_P(Ops, AttendsWithSinks) {
  constexpr Heads kHeads{.queries = 6, .kv = 2, .size = 64};
  for (const Retention retention : {Retention{}, Retention{Retention::Rule::Window, 16}}) {
    PlanBuilder builder;
    const Queries queries =
        builder.rope_and_store(input(builder, random, 640), kHeads, make_rope(64), builder.kv_cache(kHeads, retention));
    const Value mixed = builder.attention(queries, {.sinks = {-200, 0, 2, 4, 7, 30}});
    const Plan plan = show(builder, passed_on(builder, random, mixed));
    check_texts(drive(plan, two_texts(random, 300)), 300);
  }
}

TEST_P(Ops, AttendsToAnEarlierLayersNormalisedValues) {
  for (const int size : {64, 256}) {
    const Heads heads{.queries = 4, .kv = 2, .size = size};
    PlanBuilder builder;
    const KvViews cache = builder.kv_cache(heads);
    builder.rope_and_store(input(builder, random, 8 * size, 2), heads, make_rope(size), cache,
                           {.key = random.norm(size), .value = random.norm(size)});
    const Queries queries =
        builder.rope_queries(input(builder, random, 4 * size), heads, make_rope(size), cache, random.norm(size));
    const Plan plan = show(builder, passed_on(builder, random, builder.attention(queries)));
    check_texts(drive(plan, two_texts(random)));
  }
}

TEST_P(Ops, AttendsWithTheWidestHeads) {
  for (const auto& [format, size, window] : {std::tuple{F16, 512, 0}, {Q8_0, 512, 40}, {BF16, 320, 0}}) {
    SCOPED_TRACE(traits(format).name);
    const Heads heads{.queries = 6, .kv = 2, .size = size};
    PlanBuilder builder(format, format);
    const KvViews cache =
        builder.kv_cache(heads, window > 0 ? Retention{Retention::Rule::Window, window} : Retention{});
    const Plan plan = show(builder, builder.attention(builder.rope_and_store(input(builder, random, 10 * size), heads,
                                                                             make_rope(128), cache)));
    check_texts(drive(plan, two_texts(random, 150)), 150);
  }
}

TEST_P(Ops, MultipliesOneInputForSeveralOps) {
  PlanBuilder builder;
  const Input in = builder.norm(input(builder, random, 256), random.norm(256));
  const Value first =
      builder.linear(in, {{random.matrix(Q4_K, 24, 256)}, {random.matrix(Q6_K, 16, 256), random.values(16)}});
  const Value second = builder.linear(in, {{random.matrix(Q6_K, 40, 256), random.values(40)}});
  const Value third = builder.linear(in, {{random.matrix(F32, 1, 256)}});
  const Value fourth = builder.linear(in, {{random.matrix(F16, 40, 256)}});
  const Value gated = builder.combine(first, {.gate = second, .residual = fourth});
  const Plan plan = show(builder, builder.combine(gated, {.gate = third, .gating = {Activation::Sigmoid}}));
  check_texts(drive(plan, two_texts(random)));
}

// A GPU computes these results in 16 bits, for a product or for attention. Any other op may read them too.
TEST_P(Ops, RunsOpsInAnyOrder) {
  constexpr Heads kHeads{.queries = 3, .kv = 1, .size = 24};
  constexpr int kWidth = 72;
  for (const Format cache : {F16, BF16}) {
    SCOPED_TRACE(traits(cache).name);
    PlanBuilder builder(cache, cache);
    const auto square = [&] { return random.matrix(F16, kWidth, kWidth); };
    const auto normed = [&](Value value) { return builder.norm(value, random.norm(kWidth)); };
    Queries queries =
        builder.rope_and_store(input(builder, random, 120), kHeads, make_rope(8), builder.kv_cache(kHeads));
    const Value rotated = queries.value;
    queries.value = builder.combine(rotated, {.scale = 0.5F});
    const Value mixed = builder.attention(queries);
    const Value fused_gate = builder.gated_linear(normed(mixed), square(), square());
    const Value plain_gate = builder.gated_linear({rotated}, square(), square());
    const Value sum = builder.linear(normed(fused_gate), {{square()}}, {.residual = plain_gate});
    const Value all = builder.combine(sum, {.residual = mixed});
    const Value logits = builder.gated_linear({builder.select_rows(all)}, square(), square());
    const Plan plan = std::move(builder).finish(logits);
    check_texts(drive(plan, two_texts(random)));
  }
}

// The logits of some rows of one prompt step, in which each sequence feeds the rest of its text.
std::vector<Logits> scattered_rows(Driver& driver, const Texts& texts, int from, const std::vector<Logits>& wanted) {
  Step step;
  int first_row = 0;
  for (int sequence = 0; sequence < std::ssize(texts); ++sequence) {
    driver.seek(sequence, from);
    step.runs.push_back(driver.next_run(sequence, std::span(texts[sequence]).subspan(from)));
    for (const Logits& row : wanted) {
      if (row.sequence == sequence)
        step.outputs.push_back({.row = first_row + row.position - from, .keep_logits = true});
    }
    first_row += static_cast<int>(texts[sequence].size()) - from;
  }
  driver.program().submit(step);
  std::vector<Logits> rows = wanted;
  const std::span<const OutputResult> results = driver.program().collect();
  for (size_t i = 0; i < rows.size(); ++i) rows[i].values.assign(results[i].logits.begin(), results[i].logits.end());
  return rows;
}

TEST_P(Ops, RunsLayersThatCacheNothingOnOutputsAlone) {
  constexpr Heads kHeads{.queries = 4, .kv = 2, .size = 64};
  constexpr int kWidth = 256;
  for (const Retention retention : {Retention{}, Retention{Retention::Rule::Window, 20}}) {
    SCOPED_TRACE(retention.window);
    PlanBuilder builder;
    const KvViews cache = builder.kv_cache(kHeads, retention);
    builder.rope_and_store(input(builder, random, 2 * kWidth), kHeads, make_rope(64), cache);
    const Value x = builder.select_rows(input(builder, random, kWidth));
    const Value gate = builder.select_rows(input(builder, random, kWidth));
    const Queries queries =
        builder.rope_queries(passed_on(builder, random, x), kHeads, make_rope(64), cache, random.norm(64));
    const Value mixed = passed_on(builder, random, builder.attention(queries));
    const Plan plan = show(builder, builder.combine(mixed, {.gate = gate, .residual = x}));
    check_texts(drive(plan, two_texts(random)));

    const Texts texts{random.tokens(290, kVocabulary), random.tokens(9, kVocabulary), random.tokens(21, kVocabulary)};
    Driver driver = drive(plan, texts);
    const std::vector<Logits> all = driver.run(Role::Prompt, {{0, 290}, {1, 9}, {2, 21}});
    for (const std::vector<Logits>& wanted :
         {std::vector<Logits>{{0, 289}}, {{2, 7}}, {{0, 5}, {0, 6}, {0, 140}, {0, 280}, {2, 5}, {2, 20}}}) {
      const std::vector<Logits> some = scattered_rows(driver, texts, 5, wanted);
      EXPECT_TRUE(driver.right(some));
      EXPECT_TRUE(same_bits(some, all));
    }
  }
}

TEST_P(Ops, AttendsToALatentThatIsStoredOnce) {
  for (const auto& [format, heads, rank, turned] :
       {std::tuple{F16, 3, 512, 64}, {BF16, 50, 40, 8}, {Q8_0, 4, 96, 32}}) {
    SCOPED_TRACE(traits(format).name);
    PlanBuilder builder(format, format);
    const Value in = input(builder, random, heads * (rank + turned));
    const Value latent = input(builder, random, rank + turned);
    const Queries queries =
        builder.rope_and_store_latent(in, latent, random.norm(rank), make_rope(turned, Rope::Pairing::Adjacent));
    const Plan plan = show(builder, builder.attention(queries));
    EXPECT_EQ(plan.slots.size(), 1);
    check_texts(drive(plan, two_texts(random, 270)), 270);
  }
}

}  // namespace
}  // namespace sluice::test
