#include "checkpoint/format.h"

#include <gtest/gtest.h>

#include <cmath>
#include <limits>

#include "base/half.h"
#include "checkpoint/files.h"

namespace sluice {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// A 16-bit format, with its values from IEEE 754's definition.
struct HalfKind {
  int mantissa_bits;
  float (*widen)(uint16_t);
  uint16_t (*narrow)(float);

  int infinity() const { return 0x7fff >> mantissa_bits << mantissa_bits; }

  // Taken as a finite number, even where the bits stand for infinity.
  double magnitude(int bits) const {
    const int exponent = bits >> mantissa_bits;
    const int mantissa = bits & ((1 << mantissa_bits) - 1);
    const int bias = infinity() >> mantissa_bits >> 1;
    return std::ldexp(mantissa + (exponent > 0 ? 1 << mantissa_bits : 0), std::max(exponent, 1) - bias - mantissa_bits);
  }
};

class Half : public ::testing::TestWithParam<HalfKind> {};

TEST_P(Half, WidensEveryValueExactlyAndNarrowsItBack) {
  const HalfKind& kind = GetParam();
  for (int bits = 0; bits <= 0xffff; ++bits) {
    const int unsigned_bits = bits & 0x7fff;
    const float value = kind.widen(bits);
    ASSERT_EQ(std::signbit(value), bits >= 0x8000) << bits;
    if (unsigned_bits > kind.infinity()) {
      ASSERT_TRUE(std::isnan(value) && std::isnan(kind.widen(kind.narrow(value)))) << bits;
      continue;
    }
    ASSERT_EQ(std::abs(value), unsigned_bits == kind.infinity() ? kInfinity : kind.magnitude(unsigned_bits)) << bits;
    ASSERT_EQ(kind.narrow(value), bits);
  }
}

TEST_P(Half, RoundsToNearestEvenAtEveryBoundary) {
  const HalfKind& kind = GetParam();
  for (int below = 0; below < kind.infinity(); ++below) {
    const auto middle = static_cast<float>((kind.magnitude(below) + kind.magnitude(below + 1)) / 2);
    for (const int sign : {0, 0x8000}) {
      const float direction = sign == 0 ? 1 : -1;
      ASSERT_EQ(kind.narrow(direction * std::nextafter(middle, 0.0F)), sign | below);
      ASSERT_EQ(kind.narrow(direction * middle), sign | (below + below % 2));
      ASSERT_EQ(kind.narrow(direction * std::nextafter(middle, kInfinity)), sign | (below + 1));
    }
  }
  EXPECT_EQ(kind.narrow(std::numeric_limits<float>::max()), kind.infinity());
  EXPECT_TRUE(std::isnan(kind.widen(kind.narrow(std::bit_cast<float>(0x7f800001U)))));
}

INSTANTIATE_TEST_SUITE_P(F16, Half, ::testing::Values(HalfKind{10, f16_to_float, float_to_f16}));
INSTANTIATE_TEST_SUITE_P(BF16, Half, ::testing::Values(HalfKind{7, bf16_to_float, float_to_bf16}));

TEST(Format, TraitsFollowTheEnumeration) {
  for (const FormatTraits& each : all_formats()) EXPECT_EQ(traits(each.format).name, each.name);
  EXPECT_EQ(stored_bytes(Format::Q4_K, 4096), 2304);
  EXPECT_EQ(stored_bytes(Format::F32, int64_t{1} << 40), int64_t{1} << 42);
}

TEST(Format, DecodesFromUnalignedBytes) {
  const std::array<uint8_t, 5> bytes = {0xff, 0x00, 0x3c, 0x00, 0xc0};
  std::array<float, 2> values{};
  decode(Format::F16, reinterpret_cast<const std::byte*>(bytes.data() + 1), values);
  EXPECT_EQ(values, (std::array<float, 2>{1, -2}));
}

std::vector<float> decoded(const Weight& weight) {
  std::vector<float> values(weight.rows * weight.columns);
  decode(weight.format, weight.data, values);
  return values;
}

class ReferenceBlocks : public ::testing::Test {
 protected:
  static constexpr const char* kPath = "../shared/oracle/quants.gguf";
  static constexpr uint32_t kLastType = 40;  // that the file has

  void SetUp() override {
    if (!std::filesystem::exists(kPath)) GTEST_SKIP() << kPath << " is absent";
  }
};

TEST_F(ReferenceBlocks, DecodeExactly) {
  const Checkpoint file = Checkpoint::open(kPath);
  for (const FormatTraits& format : all_formats()) {
    if (format.format == Format::F32 || format.format == Format::F16 || format.gguf_type > kLastType) continue;
    const std::string name(format.name);
    EXPECT_EQ(testing::weight_of(file, name + ".q").format, format.format);
    EXPECT_EQ(decoded(testing::weight_of(file, name + ".q")), decoded(testing::weight_of(file, name + ".f32"))) << name;
  }
}

// That the file opens shows that every block size is right, since tensors must follow each other exactly.
TEST_F(ReferenceBlocks, AllHaveTheirNames) {
  const Checkpoint file = Checkpoint::open(kPath);
  int types = 0;
  for (const auto& [name, tensor] : file.tensors()) {
    if (!name.ends_with(".q")) continue;
    EXPECT_EQ(tensor.type + ".q", name);
    ++types;
  }
  EXPECT_EQ(types, 24);
}

}  // namespace
}  // namespace sluice
