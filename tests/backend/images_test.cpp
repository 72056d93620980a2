// What images need: rows that the host brings, RoPE's axes, tiles that see themselves, and the Image pass.

#include <algorithm>
#include <deque>

#include "backend/small_plans.h"

namespace sluice::test {
namespace {

// Owns what spans point to.
class Tiles {
 public:
  Tiles(reference::RandomWeights& random, int width) : random_(random), width_(width) {}

  Tiles& add(int first, int count) {
    spans_.push_back({first, count, rows_.emplace_back(random_.values(int64_t{count} * width_))});
    return *this;
  }

  // As in Qwen's models, the text goes on after the tile's longer side.
  Tiles& add_grid(int first, int rows, int columns) {
    const int shift = spans_.empty() ? 0 : spans_.back().rope_shift;
    add(first, rows * columns);
    std::vector<Cell>& cells = cells_.emplace_back();
    for (int index = 0; index < rows * columns; ++index) cells.push_back({index / columns, index % columns});
    spans_.back().cells = cells;
    spans_.back().rope_position = first + shift;
    spans_.back().rope_shift = shift + std::max(rows, columns) - rows * columns;
    return *this;
  }

  std::span<const Span> spans() const { return spans_; }

 private:
  reference::RandomWeights& random_;
  int width_;
  std::deque<std::vector<float>> rows_;
  std::deque<std::vector<Cell>> cells_;
  std::vector<Span> spans_;
};

// Ends a text pass that has `parts` splices of `width`, and adds the least Image pass.
Plan show_with_images(PlanBuilder& text, Value value, int width, int parts = 1, bool bidirectional = false) {
  PlanBuilder image = PlanBuilder::begin_image_pass(show(text, value));
  for (int part = 0; part < parts; ++part) image.deliver(image.patches(0, width), part);
  return std::move(image).finish_with_image(kPageTokens, bidirectional);
}

Rope rope_with_axes(int turned) {
  Rope rope = make_rope(turned);
  for (int pair = 0; pair < turned / 2; ++pair) rope.axes.push_back(static_cast<Rope::Axis>(pair % 3));
  return rope;
}

TEST_P(Ops, SplicesAnImagesRowsIntoAPrompt) {
  constexpr int kWidth = 72;
  PlanBuilder builder;
  const Value spliced = builder.splice(input(builder, random, kWidth));
  const Value deepened = builder.splice(builder.combine(spliced, {.scale = 3}), 1);
  const Plan plan = show_with_images(builder, deepened, kWidth, 2);
  Tiles tiles(random, 2 * kWidth);
  Driver driver = drive(plan, two_texts(random));
  driver.set_spans(0, tiles.add(1, 3).add(4, 31).add(60, 10).spans());
  check_texts(std::move(driver));
}

TEST_P(Ops, TurnsAnImageByItsAxesAndTheTextAfterItByTheShift) {
  constexpr Heads kHeads{2, 1, 64};
  constexpr int kWidth = 4 * kHeads.size;
  PlanBuilder builder;
  const Value qkv = builder.splice(input(builder, random, kWidth));
  const Value mixed =
      builder.attention(builder.rope_and_store(qkv, kHeads, rope_with_axes(48), builder.kv_cache(kHeads)));
  const Plan plan = show_with_images(builder, mixed, kWidth);
  Tiles tiles(random, kWidth);
  Driver driver = drive(plan, two_texts(random));
  driver.set_spans(0, tiles.add_grid(3, 5, 7).add_grid(44, 6, 3).spans());
  check_texts(std::move(driver));
}

TEST_P(Ops, LetsATileSeeItselfBesideACausalRun) {
  constexpr Heads kHeads{2, 1, 64};
  constexpr int kWidth = 4 * kHeads.size;
  for (const Retention& retention : {Retention{}, Retention{Retention::Rule::Window, 24}}) {
    SCOPED_TRACE(retention.window);
    PlanBuilder builder;
    const Value qkv = builder.splice(input(builder, random, kWidth));
    const Queries queries = builder.rope_and_store(qkv, kHeads, make_rope(64), builder.kv_cache(kHeads, retention));
    const Value mixed = builder.attention(queries, {.visibility = Visibility::Image});
    const Plan plan = show_with_images(builder, mixed, kWidth, 1, true);
    Tiles tiles(random, kWidth);
    Driver driver = drive(plan, two_texts(random, 90));
    driver.set_spans(0, tiles.add(30, 50).spans());
    EXPECT_TRUE(driver.right(driver.run(Role::Prompt, {{0, 30}})));
    const std::vector<Logits> beside = driver.run(Role::Prompt, {{1, 12}, {0, 50}});
    EXPECT_TRUE(driver.right(beside));
    EXPECT_TRUE(driver.right(driver.run(Role::Prompt, {{0, 10}})));
    driver.seek(0, 30);
    EXPECT_TRUE(same_bits(driver.run(Role::Prompt, {{0, 50}}), beside));
  }
}

// A tower of one layer, whose heads have the 72 columns of Qwen's and SigLIP's.
TEST_P(Ops, EncodesPatchesIntoRows) {
  constexpr Heads kHeads{2, 2, 72};
  constexpr int kWidth = 3 * kHeads.kv * kHeads.size;
  constexpr int kTextWidth = 4 * kHeads.queries * kHeads.size;
  constexpr int kExtra = 20;
  PlanBuilder text;
  PlanBuilder image =
      PlanBuilder::begin_image_pass(show(text, text.splice(text.splice(input(text, random, kTextWidth)), 1)));
  Value x = image.add_embedding(image.patches(0, kWidth), random.table(10, kWidth), Embed::Index::Row);
  x = image.add_embedding(x, random.table(14, kWidth), Embed::Index::Column);
  const Queries queries = image.rope_and_store(x, kHeads, rope_with_axes(72), image.tile_cache(kHeads));
  const Value mixed = image.attention(queries, {.visibility = Visibility::Run});
  image.deliver(image.merge(image.clamp(mixed, {-0.5F, 0.75F}), 4));
  const Value joined = image.join({{image.patches(kWidth, kExtra), {.lowest = 0}}, {image.patches(5, 124), {}}});
  image.deliver(image.activate(image.merge(joined, 4), Activation::Tanh), 1);
  const Plan plan = std::move(image).finish_with_image(35, false);

  Tiles large(random, kWidth + kExtra);
  Tiles small(random, kWidth + kExtra);
  Driver driver = drive(plan, {std::vector<Token>(140), std::vector<Token>(4)});
  driver.set_spans(0, large.add_grid(0, 10, 14).spans());
  driver.set_spans(1, small.add_grid(0, 2, 2).spans());
  const std::vector<Logits> rows = driver.encode(0);
  ASSERT_EQ(rows.size(), 35);
  EXPECT_TRUE(driver.right(rows));
  EXPECT_TRUE(driver.right(driver.encode(1)));
  EXPECT_TRUE(same_bits(driver.encode(0), rows));
}

}  // namespace
}  // namespace sluice::test
