#pragma once

#include <array>
#include <bit>

#include "backend/cuda/device/operand.h"
#include "backend/cuda/device/runtime.h"
#include "backend/cuda/ops/kv.h"
#include "plan/ops.h"

namespace sluice::cuda {

// The query, key or value heads of each token, and their norm if they have one.
struct HeadSource {
  const void* rows = nullptr;
  int64_t pitch = 0;  // in elements
  const void* norm = nullptr;
  float epsilon = 0;
  int norm_size = 0;  // the first elements, which the norm covers
};

struct Rotation {
  int pairs = 0;
  int first_column = 0;  // a multiple of 8
  bool adjacent = false;
  // Angles are position * frequency, or else come from tables of [position][pairs].
  const float* frequencies = nullptr;
  float magnitude = 1;
  const void* cos = nullptr;
  const void* sin = nullptr;
  const int64_t* positions = nullptr;  // of each row; null: its place in the cache
  // In a step with images: the position of each row along each axis, and each pair's Rope::Axis, as a float, if it has
  // one.
  const int32_t* turns = nullptr;  // [axis, rows]
  int rows = 0;
  const float* axes = nullptr;
};

struct RopeArgs {
  Sequences sequences;
  Heads heads;
  bool float_sources = false;  // or else sources, norms and tables have the cache's element type
  std::array<HeadSource, 3> sources;
  int stored = 2;  // how many of keys and values there are
  Rotation rotation;
  KvCache cache;
  Operand queries;
  // Attention writes nothing for padding. If this is set, padding rows of it become zeros.
  Operand padded_output;

  // As in plan/ops.h, and only for float sources.
  float query_gain = 0;
  int query_period = 0;
  int key_hadamard = 0;
  int value_hadamard = 0;

  // Only the fused kernel does these.
  bool transforms() const { return query_period > 0 || key_hadamard > 0 || value_hadamard > 0; }
  // The usual case, in which a warp holds whole heads, and stores them as they are.
  bool is_plain() const {
    return std::has_single_bit(static_cast<unsigned>(heads.size)) && heads.size <= kMaxWholeHeadSize &&
           rotation.first_column == 0 && rotation.pairs % 8 == 0 && !transforms() && !cache.keys.quantized &&
           !cache.values.quantized;
  }
};

// Unpacks, normalises, rotates and appends in one kernel.
void rope_and_store(const Queue& queue, const RopeArgs& args);
// The same with a thread an element, and a kernel each for queries, keys and values.
void rope_and_store_unfused(const Queue& queue, const RopeArgs& args);

// Copies each sequence's past into another contiguous cache, and zeros the rest of that.
struct CopyPastArgs {
  Sequences sequences;
  int kv_heads = 0;
  int past_capacity = 0;
  HeadCache from;
  HeadCache to;
};
void copy_past(const Queue& queue, const CopyPastArgs& args);

}  // namespace sluice::cuda
