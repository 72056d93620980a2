// Activations, norms of every kind, and weights that have a scale.

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <iterator>
#include <numeric>

#include "backend/small_plans.h"

namespace sluice::test {
namespace {

using enum Format;

TEST_P(Ops, ActivatesInEveryWay) {
  using enum Activation;
  for (const Activation activation : {Silu, Gelu, Sigmoid, GeluErf, Tanh, ReluSquared}) {
    SCOPED_TRACE(static_cast<int>(activation));
    // From far below to far above the range in which any of them bends.
    std::vector<float> table;
    for (int token = 0; token < kVocabulary; ++token)
      std::ranges::copy(random.values(300, std::ldexp(1.0F, token % 12 - 5)), std::back_inserter(table));
    PlanBuilder builder;
    const Value in = builder.embed(random.from_values(F32, 300, table));
    const Plan plan = show(builder, builder.combine(in, {.activation = activation}));
    check_texts(drive(plan, two_texts(random)));
  }
}

TEST_P(Ops, ActivatesAProductBeforeItsResidual) {
  PlanBuilder builder;
  const Value x = input(builder, random, 72);
  const Value out = builder.linear(builder.norm(x, random.norm(72)), {{random.matrix(F16, 72, 72), random.values(72)}},
                                   {.residual = x, .activation = Activation::ReluSquared});
  const Plan plan = show(builder, out);
  check_texts(drive(plan, two_texts(random)));
}

TEST_P(Ops, NormalisesInEveryWay) {
  using enum Norm::Kind;
  struct Case {
    int width;
    int weights;
    Norm::Kind kind;
    bool bias;
    int groups;
  };
  for (const auto& [width, weights, kind, bias, groups] : std::vector<Case>{{384, 384, Layer, true, 1},
                                                                            {4500, 4500, Layer, false, 1},
                                                                            {90, 30, Rms, true, 1},
                                                                            {1200, 1200, Rms, false, 4},
                                                                            {120, 60, Layer, true, 3}}) {
    SCOPED_TRACE(fmt::format("{} weights in {} groups", weights, groups));
    // A mean that is far larger than the deviation, which the difference of two sums of squares would lose.
    const Weight table = random.from_values(F32, width, random.values(int64_t{kVocabulary} * width, 1, 100));
    const Norm norm{random.values(weights, 0.3F, 1), 1e-5F, kind, random.values(bias ? weights : 0), groups};
    PlanBuilder builder;
    const Plan plan = show(builder, builder.combine(builder.embed(table), {.norm = norm}));
    check_texts(drive(plan, two_texts(random)));
  }
}

TEST_P(Ops, MultipliesTwoInputsSideBySide) {
  // The second cut goes through a block.
  for (const auto& [format, first, second] : {std::tuple{Q8_0, 64, 96}, {Q4_K, 96, 160}}) {
    Weight weight = random.matrix(format, 40, first + second);
    const Weight tables[] = {random.table(kVocabulary, first), random.table(kVocabulary, second)};
    PlanBuilder builder;
    const Plan plan =
        show(builder, builder.linear_of_joined({builder.embed(tables[0])}, {builder.embed(tables[1])}, weight));
    check_texts(drive(plan, two_texts(random)));

    std::vector<float> joined(first + second);
    std::vector<float> row(first + second);
    decode(F32, tables[0].row(7), std::span(joined).first(first));
    decode(F32, tables[1].row(7), std::span(joined).last(second));
    reference::Interpreter reference(plan, {}, {{7}});
    for (int index = 0; index < weight.rows; ++index) {
      decode(format, weight.row(index), row);
      EXPECT_NEAR(reference.logits(0, 0)[index].value, std::inner_product(row.begin(), row.end(), joined.begin(), 0.0),
                  1e-5);
    }
  }
}

// Its stored numbers are large and its scale is small, as in a file.
Weight scaled_matrix(reference::RandomWeights& random, Format format, int rows, int columns) {
  const float gain = 200 + static_cast<float>(random.engine()() % 800);
  Weight weight = random.matrix(format, rows, columns, gain);
  weight.scale = 1 / gain;
  return weight;
}

TEST_P(Ops, ScalesDenseWeights) {
  for (const Format format : {F32, Q8_0}) {
    SCOPED_TRACE(traits(format).name);
    const auto matrix = [&](int rows, int columns) { return scaled_matrix(random, format, rows, columns); };
    PlanBuilder builder;
    Value x = builder.embed(matrix(kVocabulary, 64), 8);
    x = builder.linear({x}, {{matrix(24, 64), random.values(24)}, {matrix(40, 64)}});
    x = builder.gated_linear(builder.norm(x, random.norm(64)), matrix(64, 64), matrix(64, 64));
    const Plan plan = show(builder, builder.head_linear(x, {matrix(24, 32), matrix(24, 32)}));
    check_texts(drive(plan, two_texts(random)));
  }
}

TEST_P(Ops, RunsExpertsWithScalesOrWithoutAGate) {
  struct Case {
    Format format;
    bool gate;
    bool scaled;
    Activation activation;
  };
  for (const auto& [format, gate, scaled, activation] :
       std::vector<Case>{{F16, true, true, Activation::Silu},
                         {Q8_0, true, true, Activation::Silu},
                         {F16, false, true, Activation::Gelu},
                         {Q8_0, false, false, Activation::ReluSquared}}) {
    SCOPED_TRACE(fmt::format("{}, gate {}, scaled {}", traits(format).name, gate, scaled));
    const auto weights = [&, format = format, scaled = scaled](int rows, int columns) {
      ExpertWeights all{.bias = random.values(format == F16 ? 8 * rows : 0)};
      for (int expert = 0; expert < 8; ++expert)
        all.matrices.push_back(scaled ? scaled_matrix(random, format, rows, columns)
                                      : random.matrix(format, rows, columns));
      return all;
    };
    PlanBuilder builder;
    const Value routes = builder.route(input(builder, random, 8), {.used = 3, .renormalize = true});
    const Input in = builder.norm(input(builder, random, 64), random.norm(64));
    const Value out = builder.experts(in, routes, gate ? weights(96, 64) : ExpertWeights{}, weights(96, 64),
                                      weights(64, 96), {.gating = {activation}});
    const Plan plan = show(builder, out);
    check_texts(drive(plan, two_texts(random)));
  }
}

}  // namespace
}  // namespace sluice::test
