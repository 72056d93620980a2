#pragma once

// Latent attention has a product by head on either side. For generated tokens, each takes in the small kernel between.

#include "backend/cuda/ops/attention.h"
#include "backend/cuda/ops/head_linear.h"

namespace sluice::cuda {

// head_gemv(), and rope_and_store() of a latent whose turning columns are those that pass through the product.
bool head_gemv_can_turn(const RopeArgs& rope);
void head_gemv_and_rope(const Queue& queue, const Matrix& matrix, const HeadLines& lines, const RopeArgs& rope);

// For one token: decode_attention() where splits_head(), and head_gemv() of the whole of each head's result.
void attention_and_head_gemv(const Queue& queue, const AttentionArgs& attention, const DecodeWorkspace& workspace,
                             const Matrix& matrix, const HeadLines& lines);

}  // namespace sluice::cuda
