#pragma once

// The inner loops. simd/ writes each once and compiles it for every instruction set; the ops call them through here.

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "backend/cpu/layout.h"
#include "backend/options.h"
#include "plan/activation.h"
#include "plan/retention.h"

namespace sluice::cpu {

// A core reads memory faster from several places at once than from one.
constexpr int kStreams = 4;

// Rows of floats, `stride` floats apart.
template <class T>
struct Strided {
  T* data = nullptr;
  int64_t stride = 0;

  T* operator[](int64_t row) const { return data + row * stride; }
  operator Strided<const T>() const { return {data, stride}; }
};
using Rows = Strided<float>;
using ConstRows = Strided<const float>;

enum class CacheLevel : uint8_t { L1, L2 };

// Panels that are multiplied side by side.
struct PanelSet {
  const std::byte* first = nullptr;
  int64_t stride = 0;  // in bytes
  int count = 1;
  // How far beyond the tile in use lies one that will be needed soon. The hardware looks ahead only within a page.
  int64_t prefetch = 0;
  CacheLevel prefetch_into = CacheLevel::L1;
};

// out[r][16 * p + i] (+)= the sum over k < depth, in order, of in[r][k] * lane i of tile k of panel p
struct FloatProduct {
  ConstRows in;
  int rows = 0;
  PanelSet panels;
  int depth = 0;
  Rows out;
  bool accumulate = false;
};

// out[t][16 * p + i] = row i of panel p < kStreams times token t, whose span s is in[s][t]
struct IntProduct {
  Strided<const QuantizedSpan> in;
  int tokens = 0;
  PanelSet panels;
  int depth = 0;
  Rows out;
};

// A format has one of the two products.
struct FormatKernels {
  void (*float_product)(const FloatProduct&) = nullptr;
  void (*int_product)(const IntProduct&) = nullptr;
  // The exact weights of one row of a panel.
  void (*decode_row)(const std::byte* panel, int row, int columns, float* out) = nullptr;
};

// The softmax of one query over the keys seen so far: their weights are exp(score - max), and add up to `sum`.
struct RunningSoftmax {
  float max;
  float sum;
};

// One token's inputs to one head of a recurrence. For SelectiveScan the query is C, the key B, and the strength dt.
struct RecurrentStep {
  const float* query;
  const float* key;
  const float* value;
  int key_size;
  int value_size;
  float decay;
  float strength;
};

struct Kernels {
  std::string_view name;
  FormatKernels (*for_format)(Format format);

  // `out` may be `in`.
  void (*rms_norm)(const float* in, const float* weight, float epsilon, int count, float* out);
  // Writes span s to out[s * stride].
  void (*quantize)(const float* in, int spans, QuantizedSpan* out, int stride);
  // x = activation(x), for a multiple of 16 elements.
  void (*activate)(Activation activation, float* x, int count);
  // gate = gated(gate, up), for a multiple of 16 elements.
  void (*apply_gate)(const Gating& gating, float* gate, const float* up, int count);
  // One token of GatedDelta for one head, whose state has a row for each key element. The value size is a multiple
  // of 16.
  void (*delta_rule)(const RecurrentStep& step, float* state, float* out);
  // The same for SelectiveScan, without its skip.
  void (*scan)(const RecurrentStep& step, float* state, float* out);
  // For a multiple of 16 elements.
  void (*narrow_to_f16)(const float* in, int count, uint16_t* out);
  // Sets out[i] to the low nibble of in[i] and out[count + i] to the high one, each less 8, for a multiple of 64 bytes.
  void (*unpack_nibbles)(const std::byte* in, int count, int8_t* out);
  // The product with tiles of plain bytes, which a Q8_0 cache has.
  void (*byte_product)(const FloatProduct&);
  // out[r][p] (+)= in[r][p] * scales[p], for each position of a page.
  void (*scale_page)(ConstRows in, int rows, const uint16_t* scales, Rows out, bool accumulate);
  // Turns a page's scores into weights, zero outside [begin, end), and adds them to the softmax. Returns the factor by
  // which the weights of earlier pages shrink.
  float (*weigh_page)(float* scores, int begin, int end, float softcap, RunningSoftmax& softmax);
  // Reads a multiple of 64 * kStreams bytes as fast as memory delivers them.
  uint32_t (*checksum)(const std::byte* bytes, int64_t count);
};

// The widest set that this processor runs and the options allow.
const Kernels& best_kernels(const BackendOptions& options);

const Kernels& portable_kernels();
#if defined(__x86_64__)
const Kernels& avx2_kernels();
const Kernels& avx_vnni_kernels();
const Kernels& avx512_kernels();
const Kernels& amx_kernels();
#elif defined(__aarch64__)
const Kernels& neon_kernels();
#endif

}  // namespace sluice::cpu
