#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <utility>

#include "engine/engine.h"
#include "engine/memory_plan.h"
#include "scripted/scripted_backend.h"

namespace sluice::testing_engine {

using Tokens = std::vector<Token>;

constexpr int kVocabulary = 40;

class Dice {
 public:
  explicit Dice(uint32_t seed) : random_(seed) {}
  int below(size_t bound) { return static_cast<int>(random_() % bound); }
  bool one_in(int times) { return below(times) == 0; }

 private:
  std::mt19937 random_;
};

struct Scene {
  scripted::Script script = scripted::babble();
  scripted::Options device;
  Sizing sizing{.context = 1024, .parallel = 4, .prompt_rows = 64};
  EngineOptions options;
  std::vector<Retention> pools{{}};
  std::vector<Retention> draft_pools{{Retention::Rule::Window, 8}};
};

inline Plan plan_of(const Scene& scene) {
  Plan plan = scripted::scripted_plan(kVocabulary, scene.pools);
  return scene.options.draft.source == DraftOptions::Source::Head ? scripted::with_head(plan) : plan;
}

// An engine on a scripted back end. A draft model runs the same script.
struct Rig {
  explicit Rig(const Scene& scene = {})
      : plan(plan_of(scene)),
        draft_plan(scripted::scripted_plan(kVocabulary, scene.draft_pools)),
        backend(scene.script, scene.device),
        engine(backend, {&plan, limits_for(plan, scene.sizing, scene.options.draft.most_tokens())}, scene.options,
               {&draft_plan, limits_for(draft_plan, scene.sizing, scene.options.draft.most_tokens())}) {}

  Update run(Request request) { return engine.submit(std::move(request)).take_all(); }

  Plan plan;
  Plan draft_plan;
  scripted::ScriptedBackend backend;
  Engine engine;
};

// Prompts of different kinds differ from their first token on.
inline Tokens prompt_of(int length, int kind = 0) {
  Tokens tokens(length);
  for (int index = 0; index < length; ++index) tokens[index] = (kind + index * index / 3) % kVocabulary;
  return tokens;
}

inline Tokens tokens_of(const Update& update) {
  Tokens tokens;
  for (const GeneratedToken& generated : update.tokens) tokens.push_back(generated.token);
  return tokens;
}

// Mostly follows each token with the next id, so that its text repeats; but every logit depends on all of the past.
inline scripted::Script rambler() {
  return [babble = scripted::babble()](const scripted::Past& past, std::span<float> logits) {
    babble(past, logits);
    logits[(past.tokens.back() + 1) % 10] += past.digest % 8 == 0 ? 1 : 8;
  };
}

// Allows only odd tokens while the sum of the tokens so far is in every other run of 16.
class FickleGuide final : public TokenGuide {
 public:
  bool constrains() const override { return sum_ / 16 % 2 == 0; }
  bool allows(Token token) const override { return !constrains() || token % 2 == 1; }
  std::unique_ptr<TokenGuide> clone() const override { return std::make_unique<FickleGuide>(*this); }

  bool fill_mask(std::span<uint32_t> mask) override {
    if (!constrains()) return false;
    std::ranges::fill(mask, 0xaaaaaaaa);
    return true;
  }

  void accept(Token token) override {
    EXPECT_TRUE(allows(token)) << "a masked token was drawn";
    sum_ += token;
  }

 private:
  int sum_ = 0;
};

}  // namespace sluice::testing_engine
