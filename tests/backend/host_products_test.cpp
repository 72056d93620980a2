// What the CPU computes for a GPU, and how the work is divided.

#include <gmock/gmock.h>

#include <cmath>
#include <cstring>
#include <limits>
#include <optional>
#include <vector>

#include "backend/common/host_worker.h"
#include "backend/common/int8_arithmetic.h"
#include "backend/cpu/backend.h"
#include "backend/cpu/settings.h"
#include "base/arithmetic.h"
#include "reference/random_weights.h"

namespace sluice::test {
namespace {

using testing::ElementsAre;

std::unique_ptr<HostProducts> make_products(int threads, std::optional<cpu::Feature> without = {}) {
  BackendOptions options{.threads = threads};
  if (without) options.disable(*without);
  return cpu::products_maker(options)();
}

StoredMatrix in_file(const Weight& weight) {
  return {weight.data, weight.format, static_cast<int>(weight.rows), static_cast<int>(weight.columns)};
}

std::vector<float> multiply(HostProducts& products, const StoredMatrix& matrix, std::span<const float> in) {
  const int tokens = static_cast<int>(in.size()) / matrix.columns;
  std::vector<float> out(static_cast<size_t>(tokens) * matrix.rows, NAN);
  products.multiply(in.data(), tokens, std::array{HostProducts::Rows{matrix, 0, out.data(), matrix.rows}});
  return out;
}

// Each span's largest is 127 of its steps, so that rounding changes nothing.
std::vector<float> whole_steps(reference::RandomWeights& random, int tokens, int columns) {
  std::vector<float> values = random.values(int64_t{tokens} * columns, 40);
  for (int at = 0; at < std::ssize(values); ++at) {
    const int column = at % columns;
    const float steps = column % 32 == 0 ? -127 : std::clamp(std::round(values[at]), -127.0F, 127.0F);
    values[at] = std::ldexp(steps, -6 - column / 32 % 3);
  }
  return values;
}

TEST(HostProducts, MultiplyByWhatEveryFormatDecodesTo) {
  constexpr int kRows = 19, kTokens = 5;
  reference::RandomWeights random;
  const auto best = make_products(2);
  const auto narrow = make_products(1, cpu::Feature::Avx512);
  const auto portable = make_products(1, cpu::Feature::IntDot);
  for (const FormatTraits& format : all_formats()) {
    // Rows that end within a strip, and rows with several strips in a chain.
    for (const int least : {70, 1400}) {
      const int columns = round_up(least, format.block_weights);
      SCOPED_TRACE(std::string(format.name) + " x " + std::to_string(columns));
      const Weight weight = random.matrix(format.format, kRows, columns);
      const std::vector<float> in = whole_steps(random, kTokens, columns);
      const std::vector<float> got = multiply(*best, in_file(weight), in);
      EXPECT_EQ(got, multiply(*narrow, in_file(weight), in));
      EXPECT_EQ(got, multiply(*portable, in_file(weight), in));
      EXPECT_EQ(std::vector(got.end() - kRows, got.end()),
                multiply(*best, in_file(weight), std::span(in).last(columns)));

      std::vector<float> row(columns);
      for (int at = 0; at < kRows * kTokens; ++at) {
        decode(weight.format, weight.row(at % kRows), row);
        double sum = 0;
        double size = 0;
        for (int column = 0; column < columns; ++column) {
          const double term = double{row[column]} * in[at / kRows * columns + column];
          sum += term;
          size += std::abs(term);
        }
        ASSERT_NEAR(got[at], sum, size * (format.block_weights == 1 ? 0x1p-11 : 0x1p-20));
      }
    }
  }
}

TEST(HostProducts, PassOnWhatIsNotFinite) {
  reference::RandomWeights random;
  const Weight weight = random.matrix(Format::Q4_K, 1, 256);
  for (const float bad : {NAN, INFINITY}) {
    std::vector<float> in = random.values(256);
    in[77] = bad;
    EXPECT_TRUE(std::isnan(multiply(*make_products(1), in_file(weight), in).front()));
  }
}

TEST(Int8Arithmetic, ActivationsMatchTheirDefinitions) {
  for (int step = -1600; step <= 1600; ++step) {
    const float x = static_cast<float>(step) / 16;
    const auto expect = [&](Activation activation, double exact) {
      EXPECT_NEAR(int8::activated(activation, x), exact, 1e-6 * std::max(1.0, std::abs(exact))) << x;
    };
    expect(Activation::Silu, x / (1 + std::exp(-double{x})));
    expect(Activation::Sigmoid, 1 / (1 + std::exp(-double{x})));
    expect(Activation::Gelu, x * (1 + std::tanh(std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x))) / 2);
    expect(Activation::GeluErf, x * (1 + std::erf(x / std::sqrt(2.0))) / 2);
    expect(Activation::Tanh, std::tanh(double{x}));
  }
}

// Two experts, whose gate and up rows alternate, with padding.
class TwoExperts : public testing::Test {
 protected:
  static constexpr int kWidth = 96, kHidden = 44, kTokens = 6;

  TwoExperts() {
    for (std::vector<Weight>* matrices : {&gates, &ups, &downs}) {
      const bool down = matrices == &downs;
      for (int expert = 0; expert < 2; ++expert)
        matrices->push_back(down ? random.matrix(Format::F16, kWidth, kHidden)
                                 : random.matrix(Format::Q8_0, kHidden, kWidth));
    }
    part = {.rows = 128, .row_bytes = gates[0].row_bytes()};
    part.add_source(gates, 0, 16, 1);
    part.add_source(ups, 8, 16, 1);
    copy.resize(2 * part.expert_bytes(), std::byte{1});
    for (int expert = 0; expert < 2; ++expert) {
      for (const int first : {0, 64})
        part.gather(expert, first, 64, &copy[(expert * part.rows + first) * part.row_bytes]);
    }
  }

  HostProducts::Expert expert(int index) const {
    return {part.matrix(0, index, index), part.matrix(1, index, index), in_file(downs[index])};
  }

  // Asks as a device does.
  void ask(HostSubject subject, HostQuestion question) {
    float cost = 0;
    HostWorker worker(make_products(2), {std::move(subject)},
                      {&question, &cost, in.data(), experts.data(), results.data(), handed.data()});
    worker.begin_step();
    const std::atomic_ref pending(question.pending);
    for (pending = 1; pending != 0;) std::this_thread::yield();
    worker.end_step();
  }

  reference::RandomWeights random;
  std::vector<Weight> gates, ups, downs;
  StoredPart part;
  std::vector<std::byte> copy;
  std::vector<float> in = random.values(kTokens * kWidth);
  std::vector<int32_t> experts{1, 1, 0, 1, 1, 1};
  std::vector<float> results = std::vector<float>(kTokens * 128, NAN);
  std::vector<std::byte> handed = std::vector<std::byte>(128 * 102);
};

TEST_F(TwoExperts, GiveTheSameFromTheFileAndFromACopy) {
  const auto products = make_products(1, cpu::Feature::IntDot);
  std::vector<float> expected;
  for (int token = 0; token < kTokens; ++token) {
    const HostProducts::Expert own = expert(experts[token]);
    const auto row = std::span(in).subspan(token * kWidth, kWidth);
    const std::vector<float> gate = multiply(*products, own.gate, row);
    std::vector<float> hidden = multiply(*products, own.up, row);
    for (int i = 0; i < kHidden; ++i) hidden[i] = int8::gated({}, gate[i], hidden[i]);
    for (const float value : multiply(*products, own.down, hidden)) expected.push_back(value);
  }
  for (const std::byte* place : {static_cast<std::byte*>(nullptr), copy.data()}) {
    part.copy = place;
    ask({.parts = {&part}, .experts = {expert(0), expert(1)}, .used = 1}, {.tokens = kTokens, .wanted = 1});
    EXPECT_EQ(std::vector(results.begin(), results.begin() + std::ssize(expected)), expected);
    EXPECT_TRUE(std::equal(handed.begin(), handed.end(), copy.begin() + part.expert_bytes()));
  }
}

TEST_F(TwoExperts, ADenseMatrixIsComputedFromWhereTheDevicesShareEnds) {
  const std::vector<float> all = multiply(*make_products(1), {copy.data(), Format::Q8_0, 128, kWidth}, in);
  ask({.parts = {&part}, .tile_rows = 16}, {.tokens = kTokens, .share = 0.4F});
  for (size_t at = 0; at < all.size(); ++at) EXPECT_EQ(results[at], at % 128 < 48 ? 0 : all[at]) << at;
}

TEST(ExpertPolicy, BothSidesEndTogether) {
  const auto one_each = [](int /*expert*/) { return 1; };
  EXPECT_EQ(experts_for_bus({.bus = 2e-3F, .cpu = 1e-3F}, 9, one_each), 3);
  EXPECT_EQ(experts_for_bus({.bus = 2e-3F, .cpu = 1e-3F}, 1, one_each), 0);
  EXPECT_EQ(experts_for_bus({.bus = 2e-3F, .cpu = 1e-3F}, 9, [](int /*expert*/) { return 100; }), 9);
  EXPECT_EQ(experts_for_bus({.bus = 1e-7F, .cpu = 1e-8F}, 9, one_each), 9);
  EXPECT_EQ(experts_for_bus({.bus = 1e6F, .cpu = 1}, 9, one_each), 0);
  EXPECT_NEAR(share_for_bus({.bus = 3, .cpu = 1}, 1), 0.25, 1e-4);
  EXPECT_EQ(share_for_bus({.bus = 1e-7F, .cpu = 1e-8F}, 1), 1);
}

TEST(ExpertHomes, RamHasTheLeastUsedOfThoseOnTheDeviceToo) {
  Offload offload{.experts = {{7, {2}}}};
  EXPECT_THAT(homes_of_experts(offload, 7, 6, 2).in_host, ElementsAre(2));
  offload.adapts = true;
  EXPECT_THAT(homes_of_experts(offload, 7, 6, 2).in_host, ElementsAre(2, 3, 4, 5));
  offload.profile[7] = {1, 2, 0, 9, 3, 8};
  const ExpertHomes homes = homes_of_experts(offload, 7, 6, 2);
  EXPECT_THAT(homes.on_device, ElementsAre(0, 1, 3, 4, 5));
  EXPECT_THAT(homes.in_host, ElementsAre(0, 1, 2, 4));
  EXPECT_GT(homes.demand[3], homes.demand[5]);
}

}  // namespace
}  // namespace sluice::test
