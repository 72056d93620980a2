// What drafters need of a back end: steps that score part of the vocabulary, and the ops of a block drafter.

#include <algorithm>
#include <functional>

#include "backend/small_plans.h"
#include "base/error.h"

namespace sluice::test {
namespace {

constexpr int kWidth = 256;

// The tokens that two draws give in one Draft step.
std::vector<Token> draw_twice(Program& program, Token token, const Draw& draw, VocabularyGap gap) {
  const std::vector<Token> tokens{token, token + 1};
  program.submit({.role = Role::Generated,
                  .runs = {{.tokens = tokens}},
                  .outputs = {{.row = 0, .draw = draw}, {.row = 1, .draw = draw}},
                  .pass = Pass::Kind::Draft,
                  .gap = gap});
  std::vector<Token> drawn;
  for (const OutputResult& result : program.collect()) {
    EXPECT_EQ(result.status, OutputResult::Status::Ok);
    drawn.push_back(result.token);
  }
  return drawn;
}

TEST_P(Ops, DrawsAroundAGapAsIfItWereMasked) {
  constexpr int kTokens = 2100;
  const Projection output{random.matrix(Format::Q6_K, kTokens, kWidth, 3), random.values(kTokens)};
  PlanBuilder builder;
  const auto logits = [&] { return builder.linear({builder.select_rows(input(builder, random, kWidth))}, {output}); };
  builder.begin_draft_pass(logits());
  const Value drafted = logits();
  Plan plan = std::move(builder).finish(drafted);
  plan.shortlists = {drafted, {{256, 1792}, {1024, 1792}}};
  const auto program = backend().compile(
      plan, {.sequences = 2, .positions = 64, .prompt_rows = 8, .generated_rows = 2, .outputs = 2, .port_rows = 2});

  int from_the_end = 0;
  for (const VocabularyGap gap : plan.shortlists.gaps) {
    std::vector<uint32_t> mask(kTokens / 32 + 1, ~0U);
    std::fill(mask.begin() + gap.begin / 32, mask.begin() + gap.end / 32, 0);
    for (const SamplerSettings settings :
         {SamplerSettings{.temperature = 0}, {}, {.top_k = 20, .top_p = 0.9F}, {.top_n_sigma = 1}}) {
      for (Token token = 0; token < 8; token += 2) {
        const std::vector<Token> drawn = draw_twice(*program, token, {.settings = settings}, gap);
        EXPECT_EQ(drawn, draw_twice(*program, token, {.settings = settings, .mask = mask}, {}));
        from_the_end += drawn[0] >= gap.end ? 1 : 0;
        draw_twice(*program, 50, {}, {});  // leaves other logits behind
      }
    }
  }
  EXPECT_GT(from_the_end, 0);
  EXPECT_THROW(draw_twice(*program, 0, {}, {256, 512}), Error);
}

// Each function adds ops to the plan, and returns their result.
using Layers = std::function<Value(PlanBuilder&)>;

// The text pass takes each text as one prompt, which the reference can follow. A Draft pass of the same ops then takes
// them as blocks, and gives the host its rows.
void check_blocks(Backend& backend, reference::Rounding rounding, const Texts& texts, const Layers& layers) {
  PlanBuilder builder;
  builder.begin_draft_pass(builder.select_rows(layers(builder)));
  const Value rows = builder.select_rows(layers(builder));
  Plan plan = std::move(builder).finish_with_vectors(rows);
  plan.blocks.emplace();
  Driver driver(backend, rounding, plan, texts);
  std::vector<Feed> feeds;
  for (const auto& text : texts) feeds.push_back({static_cast<int>(feeds.size()), static_cast<int>(text.size())});
  std::vector<Logits> got = driver.run(Role::Prompt, feeds);
  EXPECT_TRUE(driver.right(got));

  Step step{.role = Role::Generated, .pass = Pass::Kind::Draft};
  for (const Feed& feed : feeds) {
    driver.seek(feed.sequence, 0);
    step.runs.push_back(driver.next_run(feed.sequence, texts[feed.sequence]));
  }
  for (int row = 0; row < std::ssize(got); ++row) step.outputs.push_back({.row = row});
  driver.program().submit(step);
  auto row = got.begin();
  for (const OutputResult& result : driver.program().collect())
    row++->values.assign(result.vector.begin(), result.vector.end());
  EXPECT_TRUE(driver.right(got));
}

TEST_P(Ops, ConvolvesWithinABlock) {
  const Weight table = random.table(kVocabulary, 320);
  const Weight offsets = random.table(kVocabulary, 128);
  const std::vector<float> taps = random.values(int64_t{3} * 320);
  check_blocks(backend(), GetParam().rounding, distinct_texts({16, 1, 2, 7}), [&](PlanBuilder& plan) {
    return plan.block_convolution({plan.embed(table), plan.embed(offsets), 60, 16, taps});
  });
}

TEST_P(Ops, AttendsToAWholeBlockFromEachTokensOwnWindow) {
  constexpr Heads kHeads{4, 2, 64};
  const Weight table = random.table(kVocabulary, int64_t{8} * kHeads.size);
  for (const Retention retention : {Retention{}, {Retention::Rule::Window, 5}}) {
    check_blocks(backend(), GetParam().rounding, distinct_texts({16, 1, 40}), [&](PlanBuilder& plan) {
      const Queries queries =
          plan.rope_and_store(plan.embed(table), kHeads, make_rope(kHeads.size), plan.kv_cache(kHeads, retention));
      return plan.attention(queries, {.visibility = Visibility::Run});
    });
  }
}

TEST_P(Ops, ListsTheBestCandidates) {
  for (const auto& [tokens, count] : {std::pair{5, 5}, {20000, 16}}) {
    std::vector<float> logits = random.values(int64_t{4} * tokens);
    std::fill_n(logits.begin(), tokens, -1.0F);                           // the first row has only ties
    for (int id = 3; id < tokens; id += 1024) logits[tokens + id] += 10;  // and the second's best are one thread's
    const Weight table = random.from_values(Format::F32, tokens, logits);
    const Weight extra = random.table(4, 40);
    check_blocks(backend(), GetParam().rounding, distinct_texts({3, 1}), [&, count = count](PlanBuilder& plan) {
      return plan.candidates(plan.embed(table), count, plan.embed(extra));
    });
  }
}

}  // namespace
}  // namespace sluice::test
