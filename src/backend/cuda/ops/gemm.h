#pragma once

// The GEMM, the product for prefill. Each sum runs through the columns in order, whatever the number of tokens, so that
// number can choose the shape of the tiles without changing a bit.

#include "backend/cuda/ops/linear.h"

namespace sluice::cuda {

// An operand's blocks have kGemmBlockRows rows, or for experts with few tokens this many.
constexpr int kPieceRows = 32;

// F16 products with F32 sums, on wgmma or on mma.
void hopper_gemm(const Queue& queue, const ProductArgs& args);
void gemm(const Queue& queue, const ProductArgs& args);

// GeForce cards run the next two at four times and twice that rate. Each first rewrites the activations into
// `workspace`, which must have that many bytes.

// On the int8 tensor cores, for a matrix of quantized parts. The activations are rounded to 8 bits, with a scale for
// every 32, and staged 2 or 4 slabs ahead, which changes no bit.
int64_t int8_operand_bytes(int64_t rows, int columns);
void int8_gemm(const Queue& queue, const ProductArgs& args, std::byte* workspace, int stages);

// For a matrix of F16 parts. Each slab is summed in F16, and the slabs in F32.
int64_t half_sums_operand_bytes(int64_t rows, int columns);
void half_sums_gemm(const Queue& queue, const ProductArgs& args, std::byte* workspace);

}  // namespace sluice::cuda
