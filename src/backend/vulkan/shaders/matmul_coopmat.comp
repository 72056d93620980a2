#version 460
// The prompt's product on cooperative matrices. The subgroups share out the block as a grid of patches.

#include "common.glsl"
#include "coopmat.glsl"
#include "matmul.glsl"

layout(constant_id = 20) const uint kPatchLines = 16;
layout(constant_id = 21) const uint kPatchRows = 16;

const uint kDown = kPatchLines / kM;
const uint kAcross = kPatchRows / kN;
const uint kPitch = kLinePieces + 1;  // odd, to spread the rows over the banks
const uint kWeightsStart = kBlockLines * kPitch;
const uint kStagedPieces = (kBlockLines + kBlockRows) * kPitch;
const uint kSumPieces = kM * kN / 4;
const uint kAllSumPieces = kThreads / kSubgroupSize * kSumPieces;

// The lines and the weights, and in the end a matrix of sums for each subgroup.
shared uvec4 stage[kStagedPieces > kAllSumPieces ? kStagedPieces : kAllSumPieces];

// Codes go into the mantissas of 1024, or of 64 if they lie four bits higher. That takes a third of F32's instructions.
uint scaled_pair(uint placed, float power, f16vec2 scale) {
  precise f16vec2 levels = unpackFloat2x16(placed) - float16_t(power + float(kZero));
  precise f16vec2 weights = has_offsets() ? fma(levels, scale.xx, scale.yy) : levels * scale.xx;
  return packFloat2x16(weights);
}

// Eight weights as F16. Here and in the operand, the middle two of each four are crossed, since a word's even bytes
// and its odd ones make the pairs.
uvec4 crossed_halves(Unit unit, vec4 scales, uint eight) {
  const f16vec2 scale = f16vec2(eight < 2 ? scales.xz : scales.yw);
  uvec4 pairs;
  if (kCodes == kF16) {
    const uvec4 plain = unit.quads[eight];
    pairs.xz = plain.xz & 0xffff | plain.yw << 16;
    pairs.yw = plain.xz >> 16 | plain.yw & 0xffff0000u;
  } else if (kCodes == kEven && kBits == 4) {
    [[unroll]] for (uint odd = 0; odd < 2; ++odd) {
      const uint codes = unit.quads[0][eight] >> 8 * odd;
      pairs[odd] = scaled_pair(codes & 0x000f000fu | 0x64006400u, 1024, scale);
      pairs[2 + odd] = scaled_pair(codes & 0x00f000f0u | 0x54005400u, 64, scale);
    }
  } else if (kCodes == kEven || kCodes == kTrits) {
    [[unroll]] for (uint i = 0; i < 4; ++i)
      pairs[i] =
          scaled_pair(codes_of(unit, THREAD, 2 * eight + i / 2) >> i % 2 * 8 & 0x00ff00ffu | 0x64006400u, 1024, scale);
  } else {
    pairs =
        packed_halves(weights_of(unit, scales, THREAD, 2 * eight).xzyw, weights_of(unit, scales, THREAD, 2 * eight + 1).xzyw);
  }
  return pairs;
}

void stage_round() {
  [[unroll]] for (uint r = 0; r < kOwnUnits; ++r) {
    if (!decodes()) continue;
    const Unit unit = loaded_units[r];
    const vec4 scales = scales_of(unit, THREAD);
    const uint index = r * kThreads + THREAD;
    const uint first = kWeightsStart + index % kBlockRows * kPitch + index / kBlockRows * kUnitPieces;
    [[unroll]] for (uint i = 0; i < 4; ++i) stage[first + i] = crossed_halves(unit, scales, i);
  }
  [[unroll]] for (uint i = 0; i < kOwnPieces; ++i) {
    const uint piece = i * kThreads + THREAD;
    if (kPieces % kThreads == 0 || piece < kPieces)
      stage[piece / kLinePieces * kPitch + piece % kLinePieces] = loaded_pieces[i];
  }
}

Sums sums[kDown * kAcross];

void multiply_round(uint first_line, uint first_row) {
  [[unroll]] for (uint piece = 0; piece < kLinePieces; piece += kK / 8) {
    Right weights[kAcross];
    [[unroll]] for (uint j = 0; j < kAcross; ++j)
      coopMatLoad(weights[j], stage, kWeightsStart + (first_row + j * kN) * kPitch + piece, kPitch, BY_COLUMNS);
    [[unroll]] for (uint i = 0; i < kDown; ++i) {
      Left lines;
      coopMatLoad(lines, stage, (first_line + i * kM) * kPitch + piece, kPitch, BY_ROWS);
      [[unroll]] for (uint j = 0; j < kAcross; ++j)
        sums[i * kAcross + j] = coopMatMulAdd(lines, weights[j], sums[i * kAcross + j]);
    }
  }
}

void main() {
  load_table(args.table);
  if (!begin_block()) return;
  const uint first_line = gl_SubgroupID / (kBlockRows / kPatchRows) * kPatchLines;
  const uint first_row = gl_SubgroupID % (kBlockRows / kPatchRows) * kPatchRows;
  [[unroll]] for (uint i = 0; i < kDown * kAcross; ++i) sums[i] = Sums(0);

  load_round(0);
  // Unrolled, the rounds whose weights were loaded together take them where they lie.
  [[dont_unroll]] for (uint turn = 0; turn * kUnitsAhead < rounds(); ++turn) {
    [[unroll]] for (uint i = 0; i < kUnitsAhead; ++i) {
      const uint round = turn * kUnitsAhead + i;
      if (rounds() % kUnitsAhead != 0 && round >= rounds()) continue;
      stage_round();
      barrier();
      load_round(round + 1);
      multiply_round(first_line, first_row);
      barrier();
    }
  }

  const uint own = gl_SubgroupID * kSumPieces;
  [[unroll]] for (uint i = 0; i < kDown * kAcross; ++i) {
    coopMatStore(sums[i], stage, own, kN / 4, BY_ROWS);
    subgroupBarrier();
    [[dont_unroll]] for (uint piece = gl_SubgroupInvocationID; piece < kSumPieces; piece += kSubgroupSize) {
      const uint line = first_line + i / kAcross * kM + piece / (kN / 4);
      emit_in_block(line, first_row + i % kAcross * kN + piece % (kN / 4) * 4, uintBitsToFloat(stage[own + piece]));
    }
    subgroupBarrier();
  }
}
