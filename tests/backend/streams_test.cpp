// Several residual streams, and the table of n-grams.

#include <fmt/core.h>

#include "backend/small_plans.h"

namespace sluice::test {
namespace {

constexpr std::array kShapes{std::pair{4, 2560}, std::pair{3, 72}, std::pair{2, 13}};  // streams, and their width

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
