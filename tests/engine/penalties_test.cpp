#include "engine/penalties.h"

#include <cmath>
#include <random>

#include "engine/rig.h"

namespace sluice::testing_engine {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;
using testing::Pair;

std::map<Token, float> deductions(const DrySettings& settings, const Tokens& tokens) {
  std::map<Token, float> all;
  for (const Tally& tally : Dry(settings).deductions(tokens)) all[tally.token] = tally.deduction;
  return all;
}

TEST(Dry, PenalisesWhatWouldCarryOnTheLongestRepeat) {
  const DrySettings settings{.multiplier = 0.5F, .base = 3, .breakers = {}};
  EXPECT_THAT(deductions(settings, {1, 2, 3, 3, 2, 3, 9, 1, 2, 3}), ElementsAre(Pair(3, 1.5F), Pair(9, 0.5F)));
  EXPECT_THAT(deductions(settings, {1, 2, 3, 2}), IsEmpty());
  EXPECT_THAT(deductions({.multiplier = 1, .window = -1, .breakers = {}}, Tokens(5000, 7)),
              ElementsAre(Pair(7, 1e30F)));
}

TEST(Dry, StopsAtBreakersWhereverTheyLieInTheTokens) {
  const std::vector<std::string> words{"a", "b", "c", "x<", "/", "s>y", ".\n"};
  const DrySettings settings{.multiplier = 1, .base = 2, .breakers = {"\n", "</s>"}, .spell = [&](Token token) {
                               return std::string_view(words[token]);
                             }};
  EXPECT_THAT(deductions(settings, {6, 0, 1, 2, 6, 0, 1}), ElementsAre(Pair(2, 1)));
  EXPECT_THAT(deductions(settings, {6, 0, 2, 6, 0}), IsEmpty());
  EXPECT_THAT(deductions(settings, {3, 4, 5, 0, 1, 2, 3, 4, 5, 0, 1}), ElementsAre(Pair(2, 1)));
  EXPECT_THAT(deductions(settings, {4, 4, 5, 0, 1, 2, 4, 4, 5, 0, 1}), ElementsAre(Pair(2, 8)));
  EXPECT_THAT(deductions(settings, {0, 1, 6, 0, 1}), IsEmpty()) << "a breaker may always come next";
}

// What the settings say of a token whose logit is 1, with no regard for cost.
double expected_logit(const Request& request, const Tokens& tokens, int prompt_length, Token token) {
  const int length = static_cast<int>(tokens.size());
  const auto count_from = [&](int first) { return std::count(tokens.begin() + first, tokens.end(), token); };
  const auto in_window = count_from(std::max(0, length - request.penalty_window));
  const auto counted = request.penalty_scope == PenaltyScope::Reply ? count_from(prompt_length) : in_window;
  double logit = in_window > 0 ? 1 / request.sampler.repeat_penalty : 1;
  if (counted > 0) logit -= request.sampler.frequency_penalty * double(counted) + request.sampler.presence_penalty;

  const int first = std::max(0, length - request.dry.window);
  int longest = -1;
  for (int at = first + 1; at < length; ++at) {
    if (tokens[at] != token) continue;
    int run = 0;
    while (at - run > first && tokens[at - run - 1] == tokens[length - run - 1]) ++run;
    longest = std::max(longest, run);
  }
  const int excess = longest - request.dry.allowed_length;
  return excess < 0 ? logit : logit - request.dry.multiplier * std::pow(request.dry.base, excess);
}

TEST(Penalties, CountWhatTheirSettingsSayAtAnyLength) {
  std::mt19937 random(1);
  const auto any_token = [&] { return static_cast<Token>(random() % 50 == 0 ? random() % 200 : random() % 3); };
  const std::vector<int> windows{0, 64, kMaxPenaltyWindow, 4200, kUnlimited};
  for (int kind = 0; kind < 40; ++kind) {
    const Request request{
        .sampler = {.repeat_penalty = kind % 2 == 0 ? 1.0F : 2.0F, .frequency_penalty = 0.25F, .presence_penalty = 1},
        .penalty_window = windows[kind / 8],
        .penalty_scope = kind / 2 % 2 == 0 ? PenaltyScope::Window : PenaltyScope::Reply,
        .dry = {.multiplier = kind / 4 % 2 == 0 ? 0 : 0.5F, .base = 1.25F, .window = 300, .breakers = {}}};
    Tokens tokens(kind % 3 == 0 ? 10 : 4500);
    std::ranges::generate(tokens, any_token);
    const int prompt_length = static_cast<int>(tokens.size());
    Penalties penalties(request, tokens);
    while (tokens.size() < 10000 && !HasFailure()) {
      const bool in_flight = !penalties.needs_last_token() && random() % 2 == 0;
      if (in_flight) tokens.push_back(any_token());
      Draw draw{.settings = request.sampler};
      penalties.add_to(draw, tokens);
      ASSERT_LE(draw.recent.size(), kMaxPenaltyWindow);
      for (const Token token : {0, 1, static_cast<Token>(random() % 200)}) {
        const auto found = std::ranges::lower_bound(draw.tallies, token, {}, &Tally::token);
        const Tally tally = found != draw.tallies.end() && found->token == token ? *found : Tally{};
        const int count = tally.count + static_cast<int>(std::ranges::count(draw.recent, token));
        EXPECT_NEAR(draw.settings.penalised(1, count) - tally.deduction,
                    expected_logit(request, tokens, prompt_length, token), 1e-3)
            << "kind " << kind << " at " << tokens.size();
      }
      for (size_t more = random() % 600; more > 0; --more) tokens.push_back(any_token());
      penalties.update(tokens);
    }
  }
}

TEST(Penalties, OverAReplyLeaveThePromptAloneAndNeverForget) {
  // Token 1 leads by far, and each use costs it 1/1024 of a logit, so it is drawn 5,120 times before any other.
  Rig rig({.script = [](const scripted::Past&, std::span<float> logits) { logits[1] = 5; },
           .sizing = {.context = 8192, .parallel = 1, .prompt_rows = 64},
           .pools = {{Retention::Rule::State}}});
  const Tokens reply = tokens_of(rig.run({.prompt = Tokens(100, 1),
                                          .max_tokens = 5121,
                                          .sampler = {.temperature = 0, .frequency_penalty = 1.0F / 1024},
                                          .penalty_scope = PenaltyScope::Reply}));
  EXPECT_EQ(std::ranges::count(reply, 1), 5120);
  EXPECT_EQ(reply.back(), 0);
}

}  // namespace
}  // namespace sluice::testing_engine
