#pragma once

// What the CPU computes for a GPU, in the arithmetic of common/int8_arithmetic.h. It reads weights as their file stores
// them, so they need no copy of its own, and may lie in the page cache.

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>

#include "checkpoint/format.h"
#include "plan/activation.h"

namespace sluice {

// Rows follow one another in runs of this many. Between two runs there may be those of another matrix.
constexpr int kRunRows = 8;

// Where a row lies, in rows, if runs start `pitch` rows apart.
constexpr int64_t place_of_row(int64_t row, int pitch) { return row / kRunRows * pitch + row % kRunRows; }

// A row's result is fma(its product, scale, bias[row]).
struct StoredMatrix {
  const std::byte* data = nullptr;
  Format format = Format::F32;
  int rows = 0;
  int columns = 0;
  int pitch = kRunRows;
  float f16_scale = 1;  // multiplies an unquantized weight before it is rounded to F16
  float scale = 1;
  const float* bias = nullptr;
};

class HostProducts {
 public:
  struct Expert {
    StoredMatrix gate;  // without rows if there is none
    StoredMatrix up;
    StoredMatrix down;
  };
  // out = down(gated(gate(in), up(in))), where `in` is the token's row
  struct Visit {
    const Expert* expert = nullptr;
    int token = 0;
    float* out = nullptr;
  };
  // The results of rows from `first_row` on, which starts a run, go to out[token * stride + place_of_row(row, pitch)].
  struct Rows {
    StoredMatrix matrix;
    int first_row = 0;
    float* out = nullptr;
    int64_t stride = 0;
    int pitch = kRunRows;
  };

  virtual ~HostProducts() = default;

  // `in` has a row for each token, after any norm. All experts have one shape, and neighbouring visits to one share its
  // reading. No result depends on the other visits, the threads or the instruction set.
  virtual void run_experts(const float* in, int tokens, const Gating& gating, std::span<const Visit> visits) = 0;
  virtual void multiply(const float* in, int tokens, std::span<const Rows> products) = 0;
};

using HostProductsMaker = std::function<std::unique_ptr<HostProducts>()>;

}  // namespace sluice
