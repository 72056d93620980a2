#include <gmock/gmock.h>

#include <random>

#include "base/error.h"
#include "plan/buffers.h"
#include "plan/builder.h"
#include "plan/properties.h"

namespace sluice {
namespace {

using ::testing::ElementsAre;

auto fails_with(const std::string& part) { return ::testing::ThrowsMessage<Error>(::testing::HasSubstr(part)); }

Weight matrix(int64_t rows, int64_t columns, std::string name = "w") {
  return {.name = std::move(name), .rows = rows, .columns = columns};
}

constexpr int kWidth = 64;
constexpr Heads kHeads = {.queries = 4, .kv = 2, .size = 32};
constexpr int kQkvWidth = (4 + 2 + 2) * 32;

Plan finish(PlanBuilder& plan, Value x) {
  const Value logits = plan.linear({plan.select_rows(x)}, {{matrix(100, kWidth)}});
  return std::move(plan).finish(logits);
}

Plan transformer(const std::vector<Retention>& layers) {
  PlanBuilder plan(Format::Q8_0, Format::BF16);
  Value x = plan.embed(matrix(100, kWidth));
  for (const Retention retention : layers) {
    const Value qkv = plan.linear({x}, {{matrix(kQkvWidth, kWidth)}});
    const Value mixed = plan.attention(plan.rope_and_store(qkv, kHeads, {}, plan.kv_cache(kHeads, retention)));
    x = plan.linear({mixed}, {{matrix(kWidth, 128)}}, {.residual = x});
    x = plan.linear({plan.gated_linear({x}, matrix(96, kWidth), matrix(96, kWidth))}, {{matrix(kWidth, 96)}},
                    {.residual = x});
  }
  return finish(plan, x);
}

PackedBuffers pack_rows(const Plan& plan, int64_t piece = INT64_MAX) {
  std::vector<int64_t> sizes(plan.buffers);
  for (const ValueInfo& value : plan.values) sizes[value.buffer] = value.width;
  return pack_buffers(plan, sizes, piece);
}

// Follows what each element of the memory holds, and checks that every op finds its inputs intact.
void expect_sound_buffers(const Plan& plan, int64_t piece = INT64_MAX) {
  const PackedBuffers packed = pack_rows(plan, piece);
  std::vector<Value> memory(packed.size);
  const auto place_of = [&](Value value) {
    const int64_t offset = packed.offsets.at(plan[value].buffer);
    EXPECT_EQ(offset / piece, (offset + plan[value].width - 1) / piece);
    return std::span(memory).subspan(offset, plan[value].width);
  };
  for (const Op& each : plan.ops) {
    const OpProperties op = properties(each);
    // An op may write before it has read everything, but for its residual.
    if (op.result.value && !op.result.residual) std::ranges::fill(place_of(*op.result.value), *op.result.value);
    for (const Value read : op.reads) ASSERT_EQ(std::ranges::count(place_of(read), read), plan[read].width);
    if (op.result.value) std::ranges::fill(place_of(*op.result.value), *op.result.value);
  }
}

TEST(Buffers, DoNotGrowWithDepth) {
  const Plan deep = transformer(std::vector<Retention>(32));
  expect_sound_buffers(deep);
  // The most that is live at once: the stream, QKV, the queries and the result of an attention that may do their RoPE.
  EXPECT_EQ(pack_rows(deep).size, kWidth + kQkvWidth + 2 * 128);
  EXPECT_EQ(deep.vocabulary(), 100);
}

TEST(Buffers, NeverOverwriteALiveValueInRandomPlans) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 200; ++trial) {
    PlanBuilder plan;
    std::vector<std::pair<Value, int>> readable = {{plan.embed(matrix(100, kWidth)), kWidth}};
    for (int step = 0; step < 30; ++step) {
      const auto [in, columns] = readable[random() % readable.size()];
      auto& [other, other_width] = readable[random() % readable.size()];
      if (random() % 3 == 0 && other != in) {
        other = plan.linear({in}, {{matrix(other_width, columns)}}, {.residual = other});
      } else {
        const int rows = random() % 2 == 0 ? kWidth : 2 * kWidth;
        readable.emplace_back(plan.linear({in}, {{matrix(rows, columns)}}), rows);
      }
    }
    expect_sound_buffers(finish(plan, readable.front().first), trial % 2 == 0 ? INT64_MAX : 300);
  }
}

TEST(Buffers, RefuseAResidualThatIsStillNeeded) {
  for (const bool is_own_input : {false, true}) {
    PlanBuilder plan;
    const Value x = plan.embed(matrix(100, kWidth));
    const Value in = is_own_input ? x : plan.linear({x}, {{matrix(kWidth, kWidth)}});
    const Value sum = plan.linear({in}, {{matrix(kWidth, kWidth)}}, {.residual = x});
    EXPECT_THAT([&] { finish(plan, is_own_input ? sum : x); }, fails_with("residual"));
  }
}

ExpertWeights experts(int count, int64_t rows, int64_t columns) { return {std::vector(count, matrix(rows, columns))}; }

TEST(Buffers, LetSharedAndRoutedExpertsReadTheStreamBeforeEitherAddsToIt) {
  PlanBuilder plan;
  const Value x = plan.embed(matrix(100, kWidth));
  const Value routes = plan.route(plan.linear({x}, {{matrix(8, kWidth)}}), {.used = 2});
  const Value shared = plan.gated_linear({x}, matrix(kWidth, kWidth), matrix(kWidth, kWidth));
  const Value routed = plan.experts({x}, routes, experts(8, 96, kWidth), experts(8, 96, kWidth), experts(8, kWidth, 96),
                                    {.residual = x});
  const Value sum = plan.linear({shared}, {{matrix(kWidth, kWidth)}}, {.residual = routed});
  const Plan done = finish(plan, sum);
  expect_sound_buffers(done);
  EXPECT_EQ(done[sum].buffer, done[x].buffer);
}

TEST(Builder, RefusesImpossibleExperts) {
  PlanBuilder plan;
  const Value x = plan.embed(matrix(100, kWidth));
  const Value logits = plan.linear({x}, {{matrix(8, kWidth)}});
  const auto routing = [&](const Routing& settings) { return [=, &plan] { plan.route(logits, settings); }; };
  EXPECT_THAT(routing({.used = 9}), fails_with("cannot choose 9 of 8 experts"));
  EXPECT_THAT(routing({.used = 0}), fails_with("cannot choose 0 of 8 experts"));
  EXPECT_THAT(routing({.used = 3, .groups = 4}), fails_with("cannot choose 3 of 2 experts"));
  EXPECT_THAT(routing({.used = 1, .groups = 3}), fails_with("1 of 3 equal groups of 8 experts"));
  EXPECT_THAT(routing({.used = 1, .groups = 8, .group_best = 2}), fails_with("a group of 1 experts by its best 2"));
  EXPECT_THAT(routing({.used = 1, .selection_bias = {0}}), fails_with("its selection bias has 1"));

  const Value routes = plan.route(logits, {.used = 2});
  const auto with_down = [&](const ExpertWeights& down) {
    return [=, &plan] {
      plan.experts({x}, routes, experts(8, 96, kWidth), experts(8, 96, kWidth), down, {.residual = x});
    };
  };
  ExpertWeights mixed = experts(8, kWidth, 96);
  mixed.matrices[5].format = Format::F16;
  EXPECT_THAT(with_down(mixed), fails_with("must share a format"));
  EXPECT_THAT(with_down(experts(7, kWidth, 96)), fails_with("7 experts, but its router scores 8"));
  EXPECT_THAT(with_down(experts(8, kWidth, 64)), fails_with("its layer needs 64 x 96"));
  EXPECT_THAT(with_down(experts(8, 32, 96)), fails_with("the residual stream has 64"));
  EXPECT_THAT(with_down({experts(8, kWidth, 96).matrices, {1}}), fails_with("512 rows in all, but their bias has 1"));
}

TEST(Builder, GroupsSlotsIntoPoolsByRetention) {
  const Retention window{Retention::Rule::Window, 8};
  const Plan plan = transformer({window, {}, window});
  EXPECT_THAT(plan.pools, ElementsAre(window, Retention{}));
  std::vector<int> windows;
  for (const Op& op : plan.ops) {
    const auto* attention = std::get_if<Attention>(&op);
    if (attention == nullptr) continue;
    windows.push_back(attention->window);
    EXPECT_FLOAT_EQ(attention->scale, 0.1767767F);
    EXPECT_EQ(plan.slots[attention->keys.slot].format, Format::Q8_0);
    EXPECT_EQ(plan.slots[attention->values.slot].format, Format::BF16);
  }
  EXPECT_THAT(windows, ElementsAre(8, 0, 8));
  EXPECT_EQ(plan.slots.size(), 6);
}

TEST(Builder, NamesTheWeightThatDoesNotFit) {
  PlanBuilder plan;
  const Value x = plan.embed(matrix(100, kWidth));
  const Weight fitting = matrix(8, kWidth, "fitting");
  EXPECT_THAT([&] { plan.linear({x}, {{fitting}, {matrix(8, 63, "narrow")}}); }, fails_with("narrow has 63 columns"));
  EXPECT_THAT([&] { plan.linear({x}, {{fitting, {1, 2}}}); }, fails_with("fitting has 8 rows, but its bias has 2"));
  EXPECT_THAT([&] { plan.linear({x}, {{fitting}}, {.residual = x}); }, fails_with("the residual stream has 64"));
  EXPECT_THAT([&] { plan.gated_linear({x}, fitting, matrix(9, kWidth, "up")); }, fails_with("up has 9"));
  EXPECT_THAT([&] { plan.norm(x, {{1, 1}, 0}); }, fails_with("a norm has 2 weights"));
  EXPECT_THAT([&] { plan.linear({x}, {{matrix(int64_t{1} << 32, kWidth)}}); }, fails_with("width 4294967296"));
  EXPECT_THAT([&] { std::move(plan).finish(x); }, fails_with("must select its output rows"));
}

TEST(Builder, KeepsTokensAndOutputsApart) {
  PlanBuilder mixing;
  const Value x = mixing.embed(matrix(100, kWidth));
  const Value selected = mixing.select_rows(x);
  EXPECT_EQ(mixing.select_rows(selected), selected);
  const Value sum = mixing.combine(selected, {.residual = x});
  EXPECT_THAT([&] { finish(mixing, sum); }, fails_with("mixes the rows"));

  PlanBuilder storing;
  const Value qkv = storing.select_rows(storing.embed(matrix(100, kQkvWidth)));
  const Value queries = storing.rope_and_store(qkv, kHeads, {}, storing.kv_cache(kHeads)).value;
  EXPECT_THAT([&] { std::move(storing).finish(queries); }, fails_with("from its outputs alone"));
}

// Each property must be given.
static_assert(!std::is_default_constructible_v<OpProperties::Matrices>);
static_assert(!std::is_constructible_v<OpProperties, OpProperties::Values, OpProperties::Result, OpProperties::Reach>);

TEST(Builder, RecordsLayersAndPasses) {
  PlanBuilder plan;
  Value x = plan.embed(matrix(100, kWidth));
  plan.begin_layer();
  x = plan.linear({x}, {{matrix(kWidth, kWidth, "v.blk.3.weight")}});
  plan.end_layer();
  const int port = plan.port(kWidth);
  const Value selected = plan.select_rows(x);
  plan.emit(selected, port);
  plan.begin_draft_pass(plan.linear({selected}, {{matrix(100, kWidth)}}));
  PlanBuilder leaking = plan;
  EXPECT_THAT([&] { finish(leaking, x); }, fails_with("a value of another"));

  const Plan done = finish(plan, plan.feed(port));
  EXPECT_EQ(done.text().ops, (OpRange{0, 6}));
  EXPECT_EQ(done.find(Pass::Kind::Draft)->ops, (OpRange{6, 10}));
  EXPECT_THAT((std::array{done.layer_of(0), done.layer_of(1), done.layer_of(2)}), ElementsAre(-1, 0, -1));
}

TEST(Builder, RefusesImpossibleHeads) {
  PlanBuilder plan(Format::Q8_0);
  const Value x = plan.embed(matrix(100, kQkvWidth));
  const Value narrow = plan.embed(matrix(100, kWidth));
  const KvViews cache = plan.kv_cache(kHeads);
  EXPECT_THAT([&] { plan.kv_cache({4, 3, 32}); }, fails_with("cannot share 3 KV heads"));
  EXPECT_THAT([&] { plan.kv_cache({4, 0, 32}); }, fails_with("cannot share 0 KV heads"));
  EXPECT_THAT(
      [&] {
        plan.kv_cache({4, 2, 48});
      },
      fails_with("a Q8_0 cache needs a head size that is a multiple of 32"));
  EXPECT_THAT([&] { plan.rope_and_store(narrow, kHeads, {}, cache); }, fails_with("have 64 rows in all"));
  EXPECT_THAT([&] { plan.rope_and_store(x, kHeads, {std::vector<float>(17)}, cache); },
              fails_with("turns 34 elements"));
  EXPECT_THAT([&] { plan.rope_and_store(x, kHeads, {}, cache, {.key = Norm{{1}}}); }, fails_with("the head size, 32"));
}

}  // namespace
}  // namespace sluice
