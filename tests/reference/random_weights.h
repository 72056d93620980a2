#pragma once

#include <deque>
#include <random>
#include <span>
#include <vector>

#include "base/token.h"
#include "plan/ops.h"

namespace sluice::reference {

// Gives a quantized block about this scale. `second` scales the offsets, in formats that have them.
void set_scales(Format format, std::byte* block, float scale, float second);

// Seeded inputs for small plans. It owns the bytes of the weights that it makes, and leaves them unaligned.
class RandomWeights {
 public:
  // Roughly normal.
  std::vector<float> values(int64_t count, float deviation = 1, float mean = 0);
  std::vector<Token> tokens(int count, int vocabulary);
  Norm norm(int width) { return {values(width, 0.3F, 1), 1e-5F}; }

  // Any valid blocks, scaled so that an input of deviation 1 gives an output of about `gain`.
  Weight matrix(Format format, int64_t rows, int64_t columns, float gain = 1);
  // `format` is F32, F16, BF16 or F8_E4M3.
  Weight from_values(Format format, int64_t columns, std::span<const float> values);
  Weight table(int64_t rows, int64_t columns, float deviation = 1);
  Weight identity(Format format, int64_t size);

  std::mt19937_64& engine() { return engine_; }

 private:
  std::span<std::byte> allocate(Weight& weight);

  std::mt19937_64 engine_;
  std::deque<std::vector<std::byte>> storage_;
};

}  // namespace sluice::reference
