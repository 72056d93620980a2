// Several residual streams, and the table of n-grams.

#include <fmt/core.h>

#include "backend/small_plans.h"

namespace sluice::test {
namespace {

constexpr std::array kShapes{std::pair{4, 1032}, std::pair{3, 72}, std::pair{2, 13}};  // streams, and their width

TEST_P(Ops, MixesStreams) {
  for (const auto& [streams, width] : kShapes) {
    SCOPED_TRACE(fmt::format("{} streams of {}", streams, width));
    PlanBuilder builder;
    const Value in = input(builder, random, streams * width);
    const Plan plan = show(builder, builder.mix_streams(in, input(builder, random, streams * width, 3), streams));
    check_texts(drive(plan, two_texts(random)));
  }
}

TEST_P(Ops, SpreadsARowOverStreams) {
  for (const auto& [streams, width] : kShapes) {
    SCOPED_TRACE(fmt::format("{} streams of {}", streams, width));
    PlanBuilder builder;
    Value x = builder.spread_streams(input(builder, random, width), streams);
    const Value gates = input(builder, random, streams, 3);
    x = builder.spread_streams(input(builder, random, width), streams, {.gates = gates, .gain = 2, .residual = x});
    const Plan plan = show(builder, x);
    check_texts(drive(plan, two_texts(random)));
  }
}

TEST_P(Ops, MatchesStreams) {
  for (const auto& [streams, width] : kShapes) {
    SCOPED_TRACE(fmt::format("{} streams of {}", streams, width));
    PlanBuilder builder;
    const Value first = input(builder, random, streams * width);
    const Plan plan = show(builder, builder.match_streams(first, input(builder, random, streams * width), streams));
    check_texts(drive(plan, two_texts(random)));
  }
}

// As a model has them: the second begins with the first one's spread, and the last has selected rows and writes
// nothing.
TEST_P(Ops, RunsHyperConnections) {
  using enum Format;
  struct Case {
    int streams;
    int width;
    int rank;
    Format down;
    Format up;
  };
  for (const Case& each : {Case{4, 512, 320, Q4_K, Q8_0}, Case{3, 64, 20, BF16, F16}, Case{2, 128, 256, IQ3_S, IQ2_S},
                           Case{8, 24, 8, F16, F32}}) {
    // Only CUDA has kernels for the whole, which the other cases are for.
    if (each.streams != 3 && !GetParam().device.starts_with("cuda")) continue;
    SCOPED_TRACE(fmt::format("{} streams of {}, rank {}", each.streams, each.width, each.rank));
    const int all = each.streams * each.width;
    PlanBuilder builder;
    const auto connect = [&](Value x, bool writes) {
      Norm norm = random.norm(all);
      norm.groups = each.streams;
      const Input normed = builder.norm(x, norm);
      const auto gates =
          writes ? std::optional(builder.linear(normed, {{random.matrix(F16, each.streams, all)}})) : std::nullopt;
      const Value low =
          builder.linear(normed, {{random.matrix(each.down, each.rank, all)}}, {.activation = Activation::Silu});
      const Value mixed = builder.mix_streams(
          normed.value, builder.linear({low}, {{random.matrix(each.up, all, each.rank)}}), each.streams);
      return writes ? builder.spread_streams(mixed, each.streams, {.gates = gates, .gain = 2, .residual = x}) : mixed;
    };
    const Value x = connect(connect(input(builder, random, all), true), true);
    const Plan plan = show(builder, connect(builder.select_rows(x), false));
    check_texts(drive(plan, two_texts(random, 33)), 33);
  }
}

TEST_P(Ops, EmbedsNgramsAcrossStepsAndBoundaries) {
  const NgramHash hash{.multipliers = {4295158889763781, 17440218147737327, 1270917961434445, 0xfedcba9876543211},
                       .heads = {{0, 53}, {53, 59}, {112, 61}, {173, 67}, {3, 1}, {0, 250}},
                       .boundary = 7};
  for (const auto& [format, columns] : {std::pair{Format::IQ4_NL, 160}, {Format::F8_E4M3, 5}, {Format::F32, 1030}}) {
    SCOPED_TRACE(traits(format).name);
    std::vector table{random.matrix(format, 100, columns), random.matrix(format, 1, columns),
                      random.matrix(format, 149, columns)};
    table.back().scale = 0.3F;
    PlanBuilder builder;
    const Plan plan = show(builder, builder.ngram_embed(hash, table));
    Texts texts = two_texts(random);
    for (const int position : {1, 14, 30, 31, 63, 70}) texts[0][position] = hash.boundary;
    texts[1][4] = texts[1][5] = hash.boundary;
    check_texts(drive(plan, texts));
  }
}

}  // namespace
}  // namespace sluice::test
