#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <set>

#include "backend/harness.h"
#include "base/arithmetic.h"
#include "reference/draw.h"

namespace sluice::test {
namespace {

using Status = OutputResult::Status;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

// A program whose logits for token t are rows[t].
class Sampler {
 public:
  static constexpr int kDraws = 16;

  Sampler(Backend& backend, std::vector<std::vector<float>> rows) : rows_(std::move(rows)) {
    std::vector<float> table;
    for (const auto& row : rows_) table.insert(table.end(), row.begin(), row.end());
    PlanBuilder plan;
    const Value logits = plan.select_rows(plan.embed(storage_.from_values(Format::F32, std::ssize(rows_[0]), table)));
    plan_ = std::move(plan).finish(logits);
    program_ = backend.compile(plan_, {.sequences = kDraws,
                                       .positions = 1 << 14,
                                       .prompt_rows = kDraws,
                                       .generated_rows = kDraws,
                                       .outputs = kDraws});
  }

  // Draw i is from row i, going round. Each has its own sequence and position.
  std::span<const OutputResult> draw(const std::vector<Draw>& draws, Role role = Role::Generated) {
    std::vector<Token> tokens(draws.size());
    Step step{.role = role};
    for (int i = 0; i < std::ssize(draws); ++i) {
      tokens[i] = static_cast<Token>(i % rows_.size());
      step.runs.push_back({.sequence = i, .position = position(i), .tokens = {&tokens[i], 1}});
      step.outputs.push_back({.row = i, .keep_logits = i == 0, .draw = draws[i]});
    }
    program_->submit(step);
    return program_->collect();
  }

  // Draws with several seeds, in alternate roles from one call to the next.
  void check(const Draw& model, int seeds) {
    std::vector<Draw> draws(seeds, model);
    for (Draw& each : draws) each.settings.seed = ++seed_ * 0x123456789abcdef;
    role_ = role_ == Role::Prompt ? Role::Generated : Role::Prompt;
    const std::span<const OutputResult> results = draw(draws, role_);
    ASSERT_EQ(results.size(), draws.size());
    EXPECT_TRUE(std::ranges::equal(results[0].logits, rows_[0])) << "kept logits are not the model's own";
    for (int i = 0; i < seeds; ++i) {
      const std::vector<Token> acceptable = reference::acceptable_draws(rows_[i % rows_.size()], draws[i], position(i));
      const SamplerSettings& s = model.settings;
      EXPECT_TRUE(results[i].status == Status::Ok && std::ranges::count(acceptable, results[i].token) == 1)
          << fmt::format(
                 "draw {} of {} logits: got {} with status {}, expected {}. Temperature {}, top-k {}, top-p {}, min-p "
                 "{}, penalties {} {} {}, top-n-sigma {}, typical-p {}, XTC {} {}",
                 i, rows_[0].size(), results[i].token, static_cast<int>(results[i].status), acceptable.at(0),
                 s.temperature, s.top_k, s.top_p, s.min_p, s.repeat_penalty, s.frequency_penalty, s.presence_penalty,
                 s.top_n_sigma, s.typical_p, s.xtc_probability, s.xtc_threshold);
    }
  }

 private:
  static int position(int draw) { return draw * 1001; }

  std::vector<std::vector<float>> rows_;
  reference::RandomWeights storage_;
  Plan plan_;
  std::unique_ptr<Program> program_;
  uint64_t seed_ = 0;
  Role role_ = Role::Prompt;
};

// Peaked, flat, full of ties, and all negative.
std::vector<std::vector<float>> varied_rows(reference::RandomWeights& random, int vocabulary) {
  std::vector<float> tied = random.values(vocabulary, 2);
  for (float& logit : tied) logit = std::round(logit);
  return {random.values(vocabulary, 5), random.values(vocabulary, 0.5F), tied, random.values(vocabulary, 2, -40)};
}

constexpr std::array kVocabularies = {500, 151936};
int seeds_for(int vocabulary) { return vocabulary > 1000 ? 4 : Sampler::kDraws; }

TEST_P(Ops, DrawsWithEveryFilter) {
  for (const int vocabulary : kVocabularies) {
    Sampler sampler(backend(), varied_rows(random, vocabulary));
    for (const SamplerSettings& settings :
         std::vector<SamplerSettings>{{.temperature = 0},
                                      {},
                                      {.temperature = 0.05F},
                                      {.temperature = 5, .top_k = 1},
                                      {.temperature = 50, .top_k = 3},
                                      {.temperature = 3, .top_k = 40},
                                      {.top_k = 5000},
                                      {.top_k = 1 << 30},
                                      {.temperature = 3, .top_p = 0},
                                      {.temperature = 20, .top_p = 0.3F},
                                      {.temperature = 2, .top_p = 0.95F},
                                      {.temperature = 20, .min_p = 0.2F},
                                      {.min_p = 1},
                                      {.temperature = 20, .top_k = 10, .top_p = 0.5F},
                                      {.temperature = 20, .top_p = 0.6F, .min_p = 0.3F},
                                      {.temperature = 0.8F, .top_k = 40, .top_p = 0.95F, .min_p = 0.05F}}) {
      sampler.check({settings}, seeds_for(vocabulary));
    }
  }
}

TEST_P(Ops, DrawsWithTopNSigmaTypicalPAndXtc) {
  for (const int vocabulary : {500, 20000}) {
    Sampler sampler(backend(), varied_rows(random, vocabulary));
    for (const SamplerSettings& settings : std::vector<SamplerSettings>{
             {.temperature = 20, .top_n_sigma = 1},
             {.temperature = 20, .top_k = 30, .top_p = 0.7F, .top_n_sigma = 0.8F},
             {.temperature = 20, .top_p = 0.5F, .min_p = 0.01F, .top_n_sigma = 2},
             {.temperature = 3, .typical_p = 0.9F},
             {.temperature = 0.1F, .typical_p = 0.2F},
             {.temperature = 0, .top_k = 40, .typical_p = 0},
             {.temperature = 20, .top_k = 40, .top_p = 0.6F, .min_p = 0.5F, .typical_p = 0.3F},
             {.temperature = 20, .min_p = 0.9F, .typical_p = 0.5F},
             {.temperature = 0, .xtc_probability = 1, .xtc_threshold = 0.01F},
             {.temperature = 0.1F, .min_p = 0.2F, .xtc_probability = 0.5F, .xtc_threshold = 0.03F},
             {.temperature = 0, .top_k = 8, .xtc_probability = 1, .xtc_threshold = 0},
             {.top_k = 50,
             .top_p = 0.9F,
             .min_p = 0.02F,
             .top_n_sigma = 2,
             .typical_p = 0.8F,
             .xtc_probability = 1,
             .xtc_threshold = 0.04F}}) {
      sampler.check({settings}, seeds_for(vocabulary));
    }
  }
}

// Worked by hand, so that the reference is held to the definitions too.
TEST_P(Ops, KeepsWhatEachFilterIsMeantTo) {
  std::vector<float> logits(64, -30);
  std::ranges::transform(std::array{0.4F, 0.3F, 0.2F, 0.1F}, logits.begin(), [](float p) { return std::log(p); });
  const std::vector<uint32_t> first_four{15, 0};
  Sampler sampler(backend(), {logits});
  const auto drawn = [&](SamplerSettings settings) {
    std::set<Token> tokens;
    settings.temperature = 100;
    for (settings.seed = 0; settings.seed < 4; ++settings.seed) {
      for (const OutputResult& result :
           sampler.draw(std::vector(Sampler::kDraws, Draw{.settings = settings, .mask = first_four})))
        tokens.insert(result.token);
    }
    return tokens;
  };
  // The entropy is 1.28, and the surprises are 0.92, 1.20, 1.61 and 2.30. The logits' standard deviation is 0.52.
  EXPECT_EQ(drawn({.typical_p = 0.45F}), (std::set{1, 2}));
  EXPECT_EQ(drawn({.top_n_sigma = 1}), (std::set{0, 1}));
  EXPECT_EQ(drawn({.top_n_sigma = 1.4F}), (std::set{0, 1, 2}));
  EXPECT_EQ(drawn({.xtc_probability = 1, .xtc_threshold = 0.19F}), (std::set{2, 3}));
  EXPECT_EQ(drawn({.xtc_probability = 1, .xtc_threshold = 0.35F}), (std::set{0, 1, 2, 3}));
  EXPECT_EQ(drawn({.top_k = 2, .xtc_probability = 1, .xtc_threshold = 0.35F}), (std::set{1}));
}

TEST_P(Ops, DrawsWithPenaltiesBiasesAndMasks) {
  for (const int vocabulary : kVocabularies) {
    const std::vector<std::vector<float>> rows = varied_rows(random, vocabulary);
    // Only what touches the likeliest tokens shows in a draw.
    std::vector<Token> recent;
    std::vector<LogitBias> biases;
    for (const std::vector<float>& row : rows) {
      const Token best = reference::acceptable_draws(row, {{.temperature = 0}}, 0).front();
      recent.insert(recent.end(), recent.size() + 1, best);
      if (std::ranges::count(biases, best, &LogitBias::token) == 0) biases.push_back({best, -kInfinity});
    }
    std::vector<Token> full_window = random.tokens(kMaxPenaltyWindow, vocabulary);
    std::ranges::copy(recent, full_window.begin() + 100);
    std::vector<LogitBias> many_biases(std::min(kMaxLogitBiases, vocabulary));
    std::ranges::generate(many_biases, [&, token = vocabulary]() mutable {
      return LogitBias{--token, random.values(1, 4)[0]};
    });
    std::vector<uint32_t> mask(ceil_div(vocabulary, 32));
    std::ranges::generate(mask, [&] { return static_cast<uint32_t>(random.engine()() >> 32 & random.engine()()); });
    std::vector<uint32_t> only_last(mask.size());
    only_last.back() = ~0U << (vocabulary - 1) % 32;
    std::vector<Tally> counts;
    std::vector<Tally> deductions;
    for (Token token = 0; token < vocabulary; ++token) {
      if (token % 20 != 19 && std::ranges::count(recent, token) == 0) continue;
      counts.push_back({.token = token, .count = 1 + token % 7 * 1000});
      deductions.push_back({.token = token, .count = token % 2, .deduction = random.values(1, 4)[0]});
    }

    Sampler sampler(backend(), rows);
    for (const Draw& draw : std::vector<Draw>{
             {{.temperature = 0, .repeat_penalty = 1.5F}, recent},
             {{.temperature = 0, .frequency_penalty = 0.25F}, recent},
             {{.temperature = 0, .presence_penalty = 3}, recent},
             {{.temperature = 0.5F, .repeat_penalty = 0.8F, .frequency_penalty = -0.5F, .presence_penalty = 1},
              full_window},
             {{.temperature = 0, .frequency_penalty = -0.001F, .presence_penalty = 1}, recent, {}, {}, counts},
             {{.temperature = 0}, {}, {}, {}, deductions},
             {{.top_k = 20, .repeat_penalty = 1.5F}, full_window, many_biases, mask, deductions},
             {{.temperature = 5, .top_n_sigma = 1}, {}, biases, mask},
             {{.temperature = 0}, {}, biases},
             {{.temperature = 0, .repeat_penalty = 2}, full_window, many_biases},
             {{.temperature = 0}, {}, {}, mask},
             {{.top_k = 40, .top_p = 0.9F}, {}, {}, only_last},
             {{.temperature = 2, .top_k = 20, .top_p = 0.9F, .min_p = 0.01F, .repeat_penalty = 1.25F},
              full_window,
              many_biases,
              mask}}) {
      SCOPED_TRACE(
          fmt::format("{} recent, {} biases, {} mask words", draw.recent.size(), draw.biases.size(), draw.mask.size()));
      sampler.check(draw, seeds_for(vocabulary));
    }
  }
}

// Holds the definition itself, noise included, to the softmax.
TEST_P(Ops, DrawsFollowTheSoftmax) {
  constexpr int kRounds = 250;
  std::vector<float> logits(64, -30);
  const std::vector<double> chances = {0.5, 0.3, 0.15, 0.05};
  for (size_t token = 0; token < chances.size(); ++token)
    logits[token] = static_cast<float>(2 * std::log(chances[token]));
  Sampler sampler(backend(), {logits});
  std::vector<int> counts(logits.size());
  for (uint64_t seed = 0; seed < kRounds; ++seed) {
    for (const OutputResult& result :
         sampler.draw(std::vector(Sampler::kDraws, Draw{{.temperature = 2, .seed = seed}})))
      ++counts.at(result.token);
  }
  for (size_t token = 0; token < chances.size(); ++token) {
    const double expected = chances[token] * kRounds * Sampler::kDraws;
    EXPECT_NEAR(counts[token], expected, 4 * std::sqrt(expected * (1 - chances[token]))) << "token " << token;
  }
}

TEST_P(Ops, FailsOnlyTheDrawsWhoseLogitsAreNotFinite) {
  for (const int vocabulary : kVocabularies) {
    std::vector rows(4, random.values(vocabulary));
    rows[1].back() = std::numeric_limits<float>::quiet_NaN();
    rows[2][vocabulary / 2] = kInfinity;
    rows[3].front() = -kInfinity;
    Sampler sampler(backend(), rows);
    for (const float temperature : {0.0F, 1.0F}) {
      const std::span<const OutputResult> results =
          sampler.draw(std::vector(5, Draw{{.temperature = temperature, .top_p = 0.9F}}));
      for (int i = 0; i < 5; ++i)
        EXPECT_EQ(results[i].status, i % 4 == 0 ? Status::Ok : Status::NotFinite) << "draw " << i;
      EXPECT_EQ(results[1].token, 0);
    }
  }
}

TEST_P(Ops, SaysWhenNothingIsAllowed) {
  Sampler sampler(backend(), {random.values(500)});
  const std::vector<uint32_t> nothing(16);
  std::vector<uint32_t> only_seven(16);
  only_seven[0] = 1U << 7;
  const std::vector<LogitBias> ban_seven = {{7, -kInfinity}};
  for (const float temperature : {0.0F, 1.0F}) {
    const SamplerSettings settings{.temperature = temperature, .top_k = 5};
    const auto results = sampler.draw(
        {{settings, {}, {}, nothing}, {settings, {}, ban_seven, only_seven}, {settings, {}, {}, only_seven}});
    EXPECT_EQ(results[0].status, Status::NothingAllowed);
    EXPECT_EQ(results[1].status, Status::NothingAllowed);
    EXPECT_EQ(results[1].token, 0);
    EXPECT_EQ(results[2].status, Status::Ok);
    EXPECT_EQ(results[2].token, 7);
  }
}

// One NaN among a token's activations must reach its logits, and no other token's.
TEST_P(Ops, CarriesNanThroughProducts) {
  std::vector<float> table = random.values(int64_t{3} * 256);
  table[256 + 77] = std::numeric_limits<float>::quiet_NaN();
  for (const Format format : {Format::F16, Format::Q4_K, Format::Q8_0}) {
    PlanBuilder builder;
    const Value in = builder.embed(random.from_values(Format::F32, 256, table));
    const Value hidden = builder.gated_linear({in}, random.matrix(format, 256, 256), random.matrix(format, 256, 256));
    const Value logits = builder.select_rows(builder.linear({hidden}, {{random.matrix(format, 64, 256)}}));
    const Plan plan = std::move(builder).finish(logits);
    const Texts texts = distinct_texts({3});
    for (const Role role : {Role::Prompt, Role::Generated}) {
      Driver driver = drive(plan, texts);
      driver.program().submit(
          {role, {driver.next_run(0, texts[0])}, {{0, false, Draw{}}, {1, false, Draw{}}, {2, false, Draw{}}}});
      const std::span<const OutputResult> results = driver.program().collect();
      for (int i = 0; i < 3; ++i)
        EXPECT_EQ(results[i].status, i == 1 ? Status::NotFinite : Status::Ok) << traits(format).name << ", row " << i;
    }
  }
}

}  // namespace
}  // namespace sluice::test
