#pragma once

// Sparse attention: the blocks' keys, the choice among them, and attention to those chosen.

#include "backend/cuda/ops/attention.h"

namespace sluice::cuda {

// Of the indexer's heads and of attention's. The first are a multiple of 8, and the others of 32.
constexpr int kMaxSparseHeadSize = 256;

struct BlockKeyArgs {
  struct HeadNorm {
    const float* weight = nullptr;
    float epsilon = 0;
  };
  Sequences sequences;
  Indexer indexer;
  HeadCache keys;
  const float* in = nullptr;
  HeadNorm query_norm;
  HeadNorm key_norm;
  const float* frequencies = nullptr;
  int pairs = 0;
  bool adjacent = false;
  float magnitude = 1;
  // As in Rotation, but with either both arrays or no turns.
  const float* axes = nullptr;
  const int32_t* turns = nullptr;
  int rows = 0;
  Operand queries;
};
void store_block_keys(const Queue& queue, const BlockKeyArgs& args);

struct SelectArgs {
  Sequences sequences;
  const int32_t* positions = nullptr;  // of each row
  int rows = 0;
  Indexer indexer;
  HeadCache keys;
  Operand queries;
  int wanted = 0;
  float* out = nullptr;
  // Room for some rows' scores of every block. A step with more rows takes several turns.
  float* scores = nullptr;
  int score_rows = 0;
  int score_pitch = 0;  // a multiple of 4
};
void select_blocks(const Queue& queue, const SelectArgs& args);

struct BlockChoice {
  const float* numbers = nullptr;
  int count = 0;
  int block = 0;
  float* partials = nullptr;  // for generated tokens

  // The most keys that a token sees. Those at lower positions see all.
  constexpr int most_keys() const { return (count + 1) * block - 1; }
  int64_t partial_bytes(const Heads& heads, int tokens) const;
};
void sparse_prompt_attention(const Queue& queue, const AttentionArgs& args, const BlockChoice& choice);
// One new token a sequence.
void sparse_decode_attention(const Queue& queue, const AttentionArgs& args, const BlockChoice& choice);

}  // namespace sluice::cuda
