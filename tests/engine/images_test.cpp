// Images in the engine, on the CPU: when they are encoded, and that nothing but its request decides a reply.

#include "engine/images.h"

#include <memory>

#include "backend/devices.h"
#include "engine/rig.h"
#include "models/vision/tower.h"
#include "reference/random_weights.h"

namespace sluice::testing_engine {
namespace {

constexpr int kWidth = 32;
constexpr Heads kHeads{1, 1, kWidth};
constexpr int kContext = 448;
constexpr int kMostTokens = 100;

enum class Kind { Axes, AxesAndState, Bidirectional };

// A pixel is a patch, and four make a token.
class ToyTower final : public Tower {
 public:
  ToyTower(Kind kind, reference::RandomWeights& random) : random_(random) {
    traits_ = {.patch_size = 1,
               .merge = 2,
               .most_tokens = kMostTokens,
               .has_axes = kind != Kind::Bidirectional,
               .bidirectional = kind == Kind::Bidirectional};
  }

  Tiling cut(const Image& image) const override { return {"", {image}}; }

  void encode(PlanBuilder& plan) const override {
    const Value qkv = plan.linear({plan.patches(0, 3)}, {{random_.matrix(Format::F32, 3 * kWidth, 3, 4)}});
    const Queries queries = plan.rope_and_store(qkv, kHeads, {}, plan.tile_cache(kHeads));
    const Value merged = plan.merge(plan.attention(queries, {.visibility = Visibility::Run}), 4);
    plan.deliver(plan.linear({merged}, {{random_.matrix(Format::F32, kWidth, 4 * kWidth)}}));
  }

 private:
  Token locate(Cell /*cell*/, Cell /*size*/, std::span<float> /*extra*/) const override { return 0; }

  reference::RandomWeights& random_;
};

class Images : public testing::TestWithParam<Kind> {
 protected:
  Images() : tower_(GetParam(), random_), plan_(make_plan()) {}

  std::unique_ptr<Engine> start(const Sizing& sizing, const EngineOptions& options = {}) {
    return std::make_unique<Engine>(*backend_, Workload{&plan_, limits_for(plan_, sizing, options.draft.most_tokens())},
                                    options);
  }

  // Appends an image of so many tokens each way, and some text.
  void show(Request& request, int rows, int columns, uint32_t seed, int text = 3) const {
    Image image = black_image(2 * columns, 2 * rows);
    Dice dice(seed);
    for (uint8_t& value : image.rgb) value = dice.below(256);
    Media media = prepare_image(tower_, image).media.front();
    media.first = static_cast<int>(request.prompt.size());
    request.prompt.resize(media.first + media.count);
    request.media.push_back(media);
    for (const Token token : prompt_of(text, 1)) request.prompt.push_back(token);
  }

  static Request asking(int text, int max_tokens) {
    return {.prompt = prompt_of(text), .max_tokens = max_tokens, .sampler = {.temperature = 0}, .top_logprobs = 2};
  }

 private:
  Plan make_plan() {
    const auto matrix = [&](int rows) { return Projection{random_.matrix(Format::F32, rows, kWidth)}; };
    const bool has_axes = tower_.traits().has_axes;
    Rope rope{.frequencies = {1, 0.5F, 0.3F, 0.1F}};
    if (has_axes) rope.axes = {Rope::Axis::Position, Rope::Axis::Row, Rope::Axis::Column, Rope::Axis::Position};
    PlanBuilder plan;
    Value x = plan.splice(plan.embed(random_.table(kVocabulary, kWidth)));
    if (GetParam() == Kind::AxesAndState)
      x = plan.short_convolution(x, {random_.values(kWidth), random_.values(kWidth)});
    for (const Retention retention : {Retention{Retention::Rule::Window, 30}, Retention{}}) {
      const Value qkv = plan.linear(plan.norm(x, random_.norm(kWidth)), {matrix(3 * kWidth)});
      const Queries queries = plan.rope_and_store(qkv, kHeads, rope, plan.kv_cache(kHeads, retention));
      const Value mixed = plan.attention(queries, {.visibility = has_axes ? Visibility::Causal : Visibility::Image});
      x = plan.linear({mixed}, {matrix(kWidth)}, {.residual = x});
    }
    const Value logits = plan.linear({plan.select_rows(x)}, {matrix(kVocabulary)});
    PlanBuilder encoder = PlanBuilder::begin_image_pass(std::move(plan).finish(logits));
    tower_.encode(encoder);
    return std::move(encoder).finish_with_image(kMostTokens, !has_axes);
  }

  reference::RandomWeights random_;
  ToyTower tower_;
  Plan plan_;
  std::unique_ptr<Backend> backend_ = open_backend("cpu", {.threads = 1});
};

TEST_P(Images, ALaterTurnEncodesOnlyWhatIsNew) {
  const auto engine = start({.context = kContext, .prompt_rows = 64});
  Request request = asking(5, 4);
  show(request, 9, 10, 1);
  const Update first = engine->submit(request).take_all();
  EXPECT_EQ(first.usage.encoded_tiles, 1);

  // A state resumes at position 64, which is within the image.
  const int turn = static_cast<int>(request.prompt.size());
  request.prompt.push_back(7);
  const Usage second = engine->submit(request).take_all().usage;
  EXPECT_EQ(second.encoded_tiles, 0);
  EXPECT_GE(second.cached_tokens, GetParam() == Kind::AxesAndState ? 64 : turn);

  show(request, 3, 2, 2);
  EXPECT_EQ(engine->submit(request).take_all().usage.encoded_tiles, 1);
  request.owner = "another";
  EXPECT_EQ(engine->submit(request).take_all().usage.encoded_tiles, 2);
}

TEST_P(Images, ShareNothingWithAnotherOfTheSameSizeOrTheSamePixels) {
  const auto engine = start({.context = kContext, .prompt_rows = 64});
  std::vector<Update> updates;
  for (const auto& [rows, seed] : {std::pair{8, 1}, {8, 2}, {12, 1}}) {
    Request request = asking(5, 1);
    show(request, rows, 96 / rows, seed);
    const Update update = engine->submit(request).take_all();
    EXPECT_EQ(update.usage.encoded_tiles, 1);
    EXPECT_LE(update.usage.cached_tokens, 5);
    for (const Update& earlier : updates) EXPECT_NE(update.tokens, earlier.tokens);
    updates.push_back(update);
  }
}

TEST_P(Images, KeepTheirBitsThroughBatchesChunksPausesAndDrafts) {
  Dice dice(3);
  std::vector<Request> requests;
  std::vector<Update> expected;
  const auto plain = start({.context = kContext, .prompt_rows = kContext}, {.launch_ahead = false});
  for (int index = 0; index < 10; ++index) {
    Request request = index % 3 == 2 ? requests[index - 2] : asking(dice.below(40), 100 + dice.below(100));
    for (int more = 1 + dice.below(2); more > 0 && request.prompt.size() < 200; --more)
      show(request, 1 + dice.below(10), 1 + dice.below(10), dice.below(3), dice.below(4));
    requests.push_back(request);
    request.reuse_cache = false;
    expected.push_back(plain->submit(request).take_all());
    ASSERT_EQ(expected.back().error, "");
  }
  for (const int prompt_rows : {7, 64, 150}) {
    const auto engine = start({.context = kContext, .parallel = 4, .prompt_rows = prompt_rows},
                              {.draft = {DraftOptions::Source::Lookup, 3, 3}});
    std::vector<Generation> generations = engine->submit(requests);
    for (size_t index = 0; index < requests.size(); ++index)
      EXPECT_EQ(generations[index].take_all().tokens, expected[index].tokens) << index << " at " << prompt_rows;
    EXPECT_GT(engine->metrics().pauses, 0);
    EXPECT_GT(engine->metrics().drafted_tokens, 0);
  }
}

TEST_P(Images, AreRefusedIfTheyDoNotFitTheirPlaces) {
  const auto engine = start({.context = kContext, .prompt_rows = 64});
  Request request = asking(5, 1);
  show(request, 11, 10, 1);
  EXPECT_THROW(engine->submit(request), Error);
  request = asking(5, 1);
  show(request, 2, 2, 1);
  EXPECT_THROW(Rig().engine.submit(request), Error) << "the model takes no images";
  --request.media.front().count;
  EXPECT_THROW(engine->submit(request), Error);
}

INSTANTIATE_TEST_SUITE_P(, Images, testing::Values(Kind::Axes, Kind::AxesAndState, Kind::Bidirectional));

}  // namespace
}  // namespace sluice::testing_engine
