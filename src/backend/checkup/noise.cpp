#include "backend/checkup/noise.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace sluice::checkup {
namespace {

constexpr int kBlocks = 251;  // a prime, so that no two near rows are alike
constexpr float kLargestRms = 1.0F / 16;

}  // namespace

uint32_t Noise::next() {
  state_ = state_ * 6364136223846793005 + 1442695040888963407;
  return state_ >> 32;
}

std::vector<float> Noise::values(int64_t count, float scale, float middle) {
  std::vector<float> all(count);
  for (float& value : all) value = middle + scale * (std::ldexp(static_cast<float>(next() >> 8), -23) - 1);
  return all;
}

Weight Noise::table(PlanBuilder& plan, int rows, int columns, float scale) {
  const std::vector<float> all = values(int64_t{rows} * columns, scale);
  const auto bytes = std::as_bytes(std::span(all));
  return plan.own({.name = "table", .rows = rows, .columns = columns}, {bytes.begin(), bytes.end()});
}

// Random bytes whose values turn out to be of the right size, so that no format's layout needs to be known here.
const std::vector<std::byte>& Noise::blocks_of(Format format) {
  std::vector<std::byte>& blocks = blocks_[format];
  std::vector<std::byte> block(traits(format).block_bytes);
  std::vector<float> decoded(traits(format).block_weights);
  while (blocks.size() < kBlocks * block.size()) {
    for (std::byte& byte : block) byte = static_cast<std::byte>(next());
    decode(format, block.data(), decoded);
    const float squares = std::inner_product(decoded.begin(), decoded.end(), decoded.begin(), 0.0F);
    const float rms = std::sqrt(squares / static_cast<float>(decoded.size()));
    if (rms > kLargestRms / 4 && rms < kLargestRms) blocks.insert(blocks.end(), block.begin(), block.end());
  }
  return blocks;
}

Weight Noise::matrix(PlanBuilder& plan, Format format, int64_t rows, int64_t columns) {
  const std::vector<std::byte>& blocks = blocks_of(format);
  const int64_t size = traits(format).block_bytes;
  const Weight weight{.name = "matrix", .format = format, .rows = rows, .columns = columns};
  std::vector<std::byte> bytes(weight.bytes());
  for (auto at = bytes.begin(); at != bytes.end(); at += size)
    std::copy_n(blocks.begin() + next() % kBlocks * size, size, at);
  return plan.own(weight, std::move(bytes));
}

}  // namespace sluice::checkup
