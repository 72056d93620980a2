// RopeAndStore and Attention, with the cache between them.

#include <fmt/core.h>

#include <algorithm>
#include <limits>

#include "backend/harness.h"

namespace sluice::test {
namespace {

using enum Format;

// One layer's attention, on queries, keys and values that come straight from the embedding table.
struct Layer {
  Heads heads{.queries = 4, .kv = 2, .size = 64};
  Format keys = F16;
  Format values = F16;
  int window = 0;
  AttentionOptions options;
  std::optional<Rope> rope;  // by default the whole head turns
  bool norms = false;
  // Scores this uneven let a single key that is wrongly seen, or missed, show.
  float query_deviation = 2;
  float value_mean = 0;
  bool show_queries = false;

  int width() const { return (heads.queries + 2 * heads.kv) * heads.size; }
  std::string describe() const {
    return fmt::format("{}/{} heads of {}, {} keys, {} values, window {}", heads.queries, heads.kv, heads.size,
                       traits(keys).name, traits(values).name, window);
  }
};

// The token after the first `tokens` is all NaN.
Plan layer_plan(reference::RandomWeights& random, const Layer& layer, int tokens) {
  const auto [queries, kv, size] = layer.heads;
  std::vector<float> table;
  const auto append = [&](const std::vector<float>& more) { table.insert(table.end(), more.begin(), more.end()); };
  for (int token = 0; token < tokens; ++token) {
    append(random.values(int64_t{queries} * size, layer.query_deviation));
    append(random.values(int64_t{kv} * size));
    append(random.values(int64_t{kv} * size, 1, layer.value_mean));
  }
  append(std::vector(layer.width(), std::numeric_limits<float>::quiet_NaN()));

  PlanBuilder plan(layer.keys, layer.values);
  const KvViews cache =
      plan.kv_cache(layer.heads, layer.window > 0 ? Retention{Retention::Rule::Window, layer.window} : Retention{});
  const Queries rotated = plan.rope_and_store(
      plan.embed(random.from_values(F32, layer.width(), table)), layer.heads, layer.rope.value_or(make_rope(size)),
      cache, layer.norms ? HeadNorms{random.norm(size), random.norm(size)} : HeadNorms{});
  const Value shown = layer.show_queries ? rotated.value
                                         : plan.linear({plan.attention(rotated, layer.options)},
                                                       {{random.identity(F16, int64_t{queries} * size)}});
  const Value logits = plan.select_rows(shown);
  return std::move(plan).finish(logits);
}

// The first and last rows, and some between: the reference is too slow for all.
std::vector<Logits> some_of(const std::vector<Logits>& rows) {
  std::vector<Logits> some;
  for (size_t row = 0; row + 1 < rows.size(); row += rows.size() / 6 + 1) some.push_back(rows[row]);
  some.push_back(rows.back());
  return some;
}

constexpr int kRaggedTokens = 300 + 140 + 20;

// Prompts and generation of three sequences, across page boundaries, in pages that held NaN before.
void check_ragged_steps(Driver&& driver) {
  driver.fill_pages(kRaggedTokens);
  EXPECT_TRUE(driver.right(driver.run(Role::Generated, {{2, 1}}))) << "generating at position 0";
  EXPECT_TRUE(driver.right(some_of(driver.run(Role::Prompt, {{0, 70}})))) << "a first chunk";
  EXPECT_TRUE(driver.right(some_of(driver.run(Role::Prompt, {{1, 126}, {0, 184}, {2, 1}})))) << "a ragged prompt step";
  for (int step = 0; step < 3; ++step) {
    EXPECT_TRUE(driver.right(driver.run(Role::Generated, {{0, 1}, {1, 1}, {2, 1}}))) << "generated step " << step;
  }
  EXPECT_TRUE(driver.right(some_of(driver.run(Role::Generated, {{2, 5}, {0, 9}, {1, 2}})))) << "generated runs";
  EXPECT_TRUE(driver.right(driver.run(Role::Prompt, {{0, 3}}))) << "a prompt after generated tokens";
}

void check_layers(const std::vector<Layer>& layers, Backend& backend, const Variant& variant) {
  for (const Layer& layer : layers) {
    SCOPED_TRACE(layer.describe());
    reference::RandomWeights random;
    const Plan plan = layer_plan(random, layer, kRaggedTokens);
    check_ragged_steps(Driver(backend, variant.rounding, plan, distinct_texts({300, 140, 20})));
  }
}

std::vector<Layer> rope_layers(bool show_queries) {
  Rope scaled = make_rope(64, Rope::Pairing::Adjacent);
  scaled.magnitude = 1.2F;
  std::vector<Layer> layers = {{.rope = make_rope(64, Rope::Pairing::Adjacent)},
                               {.rope = make_rope(16)},
                               {.rope = make_rope(24, Rope::Pairing::Adjacent), .norms = true},
                               {.rope = scaled},
                               {.heads = {3, 1, 40}, .norms = true},
                               {.heads = {2, 1, 128}, .norms = true}};
  for (Layer& layer : layers) layer.show_queries = show_queries;
  return layers;
}

TEST_P(Ops, RotatesQueries) { check_layers(rope_layers(true), backend(), GetParam()); }

TEST_P(Ops, RotatesKeys) { check_layers(rope_layers(false), backend(), GetParam()); }

TEST_P(Ops, AttendsWithEveryHeadSize) {
  check_layers({{.heads = {2, 1, 8}},
                {.heads = {4, 2, 40}},
                {.heads = {4, 2, 64}},
                {.heads = {2, 1, 80}},
                {.heads = {2, 2, 96}},
                {.heads = {4, 1, 128}},
                {.heads = {2, 1, 256}}},
               backend(), GetParam());
}

TEST_P(Ops, AttendsWithEveryGroupSize) {
  check_layers({{.heads = {3, 3, 64}},
                {.heads = {9, 3, 64}},
                {.heads = {8, 2, 32}},
                {.heads = {6, 1, 64}},
                {.heads = {7, 1, 64}},
                {.heads = {8, 1, 64}},
                {.heads = {16, 1, 32}},
                {.heads = {20, 1, 16}},
                {.heads = {64, 1, 8}}},
               backend(), GetParam());
}

TEST_P(Ops, AttendsWithinWindows) {
  check_layers({{.window = 1},
                {.window = 8},
                {.window = 64},
                {.window = 65},
                {.heads = {2, 1, 128}, .window = 100},
                {.window = 4096}},
               backend(), GetParam());
}

TEST_P(Ops, ScalesAndCapsScores) {
  check_layers({{.options = {.scale = 1}},
                {.options = {.softcap = 2}},
                {.window = 30, .options = {.scale = 0.5F, .softcap = 30}}},
               backend(), GetParam());
}

TEST_P(Ops, CachesInBf16) {
  check_layers({{.keys = BF16, .values = BF16}, {.heads = {2, 1, 40}, .keys = BF16, .values = BF16, .window = 50}},
               backend(), GetParam());
}

TEST_P(Ops, CachesInQ8) {
  check_layers({{.keys = Q8_0, .values = Q8_0},
                {.heads = {2, 1, 128}, .keys = Q8_0, .values = Q8_0, .window = 50},
                {.heads = {2, 2, 96}, .keys = Q8_0, .values = Q8_0}},
               backend(), GetParam());
}

TEST_P(Ops, CachesKeysAndValuesInDifferentFormats) {
  std::vector<Layer> layers;
  for (const Format keys : {F16, BF16, Q8_0}) {
    for (const Format values : {F16, BF16, Q8_0}) {
      if (keys == values) continue;
      const Layer layer{.heads = {2, 1, 64}, .keys = keys, .values = values};
      // Tensor cores take one type for both products, so on CUDA BF16 pairs only with itself.
      if (GetParam().device.starts_with("cuda") && (keys == BF16 || values == BF16)) {
        const Limits limits{.positions = 1, .prompt_rows = 1, .pages = {1}};
        const std::vector<std::string> refusals = backend().assess(layer_plan(random, layer, 1), limits).refusals;
        ASSERT_EQ(refusals.size(), 1);
        EXPECT_NE(refusals.front().find("or bf16 for both"), std::string::npos) << "it lists the pairs that work";
      } else {
        layers.push_back(layer);
      }
    }
  }
  check_layers(layers, backend(), GetParam());
}

TEST_P(Ops, MasksTheSameAtEveryChunkSize) {
  const Plan plan = layer_plan(random, {.window = 8}, 40);
  Driver driver = drive(plan, distinct_texts({40}));
  const std::vector<Logits> whole = driver.prompt(0, 40, Keep::All);
  EXPECT_TRUE(driver.right(whole));
  for (const int chunk : {1, 7, 8, 9}) {
    driver.fill_pages(40);
    EXPECT_TRUE(same_bits(driver.prompt(0, 40, Keep::All, chunk), whole)) << "chunks of " << chunk;
  }
}

TEST_P(Ops, AttendsOverLongContexts) {
  for (const Layer& layer : {Layer{.heads = {4, 1, 128}}, Layer{.heads = {2, 2, 32}, .window = 700}}) {
    SCOPED_TRACE(layer.describe());
    const Plan plan = layer_plan(random, layer, 3100 + 1040 + 8);
    Driver driver = drive(plan, distinct_texts({3100, 1040, 8}));
    EXPECT_TRUE(driver.right(driver.prompt(0, 3070, Keep::Last)));
    driver.prompt(1, 1022);
    for (int step = 0; step < 3; ++step) EXPECT_TRUE(driver.right(driver.run(Role::Generated, {{0, 1}})));
    EXPECT_TRUE(driver.right(driver.run(Role::Generated, {{1, 4}})));
    const std::vector<Logits> together = driver.run(Role::Generated, {{2, 1}, {0, 8}, {1, 1}});
    EXPECT_TRUE(driver.right(together));
    driver.seek(0, 3073);
    for (int step = 0; step < 8; ++step) EXPECT_TRUE(same_bits(driver.run(Role::Generated, {{0, 1}}), together));
  }
}

// Before its division, the sum of these values is far beyond F16.
TEST_P(Ops, AveragesLargeValuesOverALongContext) {
  const Plan plan = layer_plan(random, {.heads = {2, 1, 64}, .query_deviation = 0, .value_mean = 200}, 4096);
  Driver driver = drive(plan, distinct_texts({4096}), {.prompt_rows = 512});
  driver.prompt(0, 4096);
  for (const int rows : {1, 8, 63, 64, 512}) {
    driver.seek(0, 4096 - rows);
    EXPECT_TRUE(driver.right(driver.run(rows > 64 ? Role::Prompt : Role::Generated, {{0, rows}}, Keep::Last)))
        << rows << " rows";
  }
}

TEST_P(Ops, GeneratesForManySequences) {
  std::vector<int> lengths(70);
  std::ranges::generate(lengths, [length = 0]() mutable { return 12 + (length += 37) % 131; });
  const Texts texts = distinct_texts(lengths);
  const Plan plan = layer_plan(random, {.heads = {2, 1, 32}}, texts.back().back() + 1);
  Driver driver = drive(plan, texts);
  for (int sequence = 0; sequence < 70; ++sequence) driver.prompt(sequence, lengths[sequence] - 9);
  for (const int count : {1, 2, 3, 8, 9, 17, 33, 64, 70}) {
    std::vector<Feed> feeds(count);
    std::ranges::generate(feeds, [sequence = 70]() mutable { return Feed{--sequence, 1}; });
    EXPECT_TRUE(driver.right(driver.run(Role::Generated, feeds))) << count << " sequences";
  }
}

// With this many heads, a GPU's jobs take several segments of keys each. Some runs are drafts that cross into a
// segment.
TEST_P(Ops, AttendsWithTheSameBitsInALargeBatch) {
  constexpr int kSequences = 12;
  constexpr int kNew = 3;
  std::vector<int> lengths(kSequences);
  std::ranges::generate(lengths, [length = 112]() mutable { return 130 + (length += 145) % 600; });
  const Texts texts = distinct_texts(lengths);
  for (const int window : {0, 400}) {
    const Plan plan = layer_plan(random, {.heads = {32, 32, 8}, .window = window}, texts.back().back() + 1);
    Driver driver = drive(plan, texts);
    std::vector<Logits> alone;
    for (int sequence = 0; sequence < kSequences; ++sequence) {
      driver.prompt(sequence, lengths[sequence] - kNew);
      for (int i = 0; i < kNew; ++i) alone.push_back(driver.run(Role::Generated, {{sequence, 1}}).front());
    }
    for (const auto& [sequences, count] : {std::pair{5, 1}, {kSequences, 1}, {kSequences, kNew}}) {
      std::vector<Feed> feeds;
      for (int sequence = 0; sequence < sequences; ++sequence) {
        driver.seek(sequence, lengths[sequence] - kNew);
        feeds.push_back({sequence, count});
      }
      EXPECT_TRUE(same_bits(driver.run(Role::Generated, feeds), alone)) << sequences << " by " << count;
    }
  }
}

TEST_P(Ops, ReachesPagesBeyond32BitOffsets) {
  const Layer layer{.heads = {4, 4, 128}};
  const int first_page = static_cast<int>((int64_t{1} << 31) / (int64_t{kPageTokens} * 4 * 128)) + 1;
  if (backend().device().free_bytes < int64_t{10} << 30) GTEST_SKIP() << "needs 10 GiB free";
  const Plan plan = layer_plan(random, layer, 80);
  Driver driver = drive(plan, distinct_texts({80}), {.first_page = first_page});
  EXPECT_TRUE(driver.right(some_of(driver.prompt(0, 79, Keep::All))));
  // An offset that wrapped would land in the first pages.
  for (PageId page = 1; page < 4; ++page) driver.program().copy_page(0, 0, page);
  EXPECT_TRUE(driver.right(driver.run(Role::Generated, {{0, 1}})));
}

}  // namespace
}  // namespace sluice::test
