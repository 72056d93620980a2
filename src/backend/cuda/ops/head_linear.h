#pragma once

// A product for each head. For a prompt it is a product by expert, in which every token chooses every head once, with a
// kernel before and after it. A head's lines are then whole blocks, with a row for each token.

#include "backend/cuda/device/runtime.h"
#include "backend/cuda/ops/view.h"
#include "backend/cuda/weights/matrix.h"

namespace sluice::cuda {

struct HeadLines {
  View in;
  int tokens = 0;
  int heads = 0;
  int columns = 0;  // that the matrix takes; the rest of a head passes through
  int rows = 0;     // of the matrix
  int lines_per_head = 0;

  const float* head_scales = nullptr;  // of each matrix; null: all are 1

  Operand inputs;
  float* scales = nullptr;
  float* block_heads = nullptr;
  int32_t* block_tokens = nullptr;

  const float* products = nullptr;
  float* out = nullptr;

  constexpr int head_size() const { return in.width / heads; }
};
void split_heads(const Queue& queue, const HeadLines& args);
void join_heads(const Queue& queue, const HeadLines& args);

// For a few tokens, all in one kernel, which needs no lines. The matrix must be on the device.
constexpr int kMostHeadGemvColumns = 2048;
void head_gemv(const Queue& queue, const Matrix& matrix, const HeadLines& args);

}  // namespace sluice::cuda
