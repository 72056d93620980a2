#pragma once

#include "backend/cuda/device/operand.h"
#include "backend/cuda/device/runtime.h"
#include "backend/cuda/ops/rope_and_store.h"
#include "plan/ops.h"

namespace sluice::cuda {

struct AttentionArgs {
  Sequences sequences;
  Heads heads;
  KvCache cache;
  Operand queries;
  Operand out;
  ElementType out_element = ElementType::F16;
  float scale = 1;  // positive
  float softcap = 0;
  int window = 0;
  int value_size = 0;  // the first elements of a row of values that count
  const float* sinks = nullptr;
  bool bidirectional = false;                   // a token sees all of its sequence's new tokens
  const int32_t* bidirectional_runs = nullptr;  // null, or the same for each sequence
};

// Such a cache has kernel instances of its own, so that the others pay nothing for it.
constexpr bool has_nibbles(const AttentionArgs& args) { return args.cache.keys.nibbles || args.cache.values.nibbles; }

// Whether the kernels for the widest heads run it. Only those take values that are shorter than keys.
constexpr bool splits_head(const AttentionArgs& args) {
  return args.heads.size > kMaxWholeHeadSize || args.value_size != args.heads.size;
}

// Prefill: any number of new tokens a sequence. Keys go in tiles at absolute positions, so the chunk size cannot change
// a bit.
void prompt_attention(const Queue& queue, const AttentionArgs& args);

// Decode: one new token a sequence. Its keys are split into segments (flash decoding) that depend on its position
// alone.
struct DecodeWorkspace {
  // Zero before the first use, and left so.
  std::byte* tickets = nullptr;
  std::byte* partials = nullptr;

  static int64_t ticket_bytes(const Heads& heads, int sequences);
  static int64_t partial_bytes(const Heads& heads, int sequences);
};
// With `gates`, a row for each token, each result is multiplied by the sigmoid of its own. With `rope`, for a step of
// one token, the queries and the token's key and value come from that.
void decode_attention(const Queue& queue, const AttentionArgs& args, const DecodeWorkspace& workspace,
                      const float* gates = nullptr, const RopeArgs* rope = nullptr);
bool decode_attention_can_turn(const RopeArgs& rope);

}  // namespace sluice::cuda
