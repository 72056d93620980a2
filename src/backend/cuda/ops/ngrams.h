#pragma once

// The device's part of an NgramEmbed op: it tells the host each token's n-gram, and takes the rows that the host reads.

#include "backend/common/ngram_table.h"
#include "backend/cuda/device/runtime.h"
#include "backend/cuda/ops/kv.h"

namespace sluice::cuda {

// In pinned memory.
struct NgramExchange {
  struct Flags {
    uint32_t pending = 0;  // the device sets it, and the host clears it once the rows are there
    int32_t rows = 0;
  };
  Flags* flags = nullptr;
  Ngram* ngrams = nullptr;
  float* rows = nullptr;
};

struct NgramArgs {
  NgramExchange exchange;
  Sequences sequences;
  const Token* tokens = nullptr;
  int rows = 0;
  int order = 0;
  HeadCache history;
  int width = 0;
  float* out = nullptr;
};
void ask_for_ngram_rows(const Queue& queue, const NgramArgs& args);
void take_ngram_rows(const Queue& queue, const NgramArgs& args);

}  // namespace sluice::cuda
