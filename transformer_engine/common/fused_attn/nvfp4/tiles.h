// The layout of NVFP4 tiles, which is the same in the workspace and in shared memory, and where
// each lane reads its operands of the block-scaled MMA.
#pragma once

#include <cstdint>

#include "runtime/platform.h"

namespace te::attn::nvfp4 {

constexpr int kTokens = 64;  // in a tile
constexpr int kDepth = 64;   // the K of one MMA instruction

// 64 lines of kDepth elements along K. Eight lines of a half are contiguous, so ldmatrix has no
// bank conflicts.
struct alignas(16) Panel {
  uint32_t codes[2][64][4];  // [half of the depth, line]: E2M1, the first in the lowest nibble
  uint8_t scales[64][4];     // E4M3
};

// In Q and K, panel p has tokens as lines, and the channels from 64p along its depth. V is
// transposed: those channels are the lines, and the interleaved tokens the depth. A value is code x
// scale x factor.
template <int kWidth>
struct CodeTile {
  Panel panels[kWidth / 64];
  float factor, unused[3];
};

// The token at each depth of V. With this order, the eight consecutive probabilities that a lane
// supplies to P V come from scores that it already holds, so P needs no shuffles.
TE_HOST_DEVICE constexpr int interleaved_token(int depth) {
  return (depth & 33) | (depth & 6) << 2 | (depth & 24) >> 2;
}

// Where a lane reads within 16 lines of a panel. It gives ldmatrix the address of (half, line).
struct LanePlace {
  int half, line;
  int scale_line;  // for a right operand: of its first eight lines
};

TE_HOST_DEVICE constexpr LanePlace left_place(int lane) {
  return {lane / 16, lane % 16, lane / 4 + lane % 2 * 8};
}

TE_HOST_DEVICE constexpr LanePlace right_place(int lane) {
  return {lane / 8 % 2, lane % 8 + lane / 16 * 8, lane / 4};
}

}  // namespace te::attn::nvfp4
