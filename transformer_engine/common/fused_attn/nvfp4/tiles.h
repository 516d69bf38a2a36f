// Quantized tiles, which are the same bytes in the workspace and in shared memory, and the places
// in them from which each lane feeds the block-scaled instruction.
#pragma once

#include <cstdint>

#include "runtime/platform.h"

namespace te::attn::nvfp4 {

constexpr int kTokens = 64;  // in a tile
constexpr int kDepth = 64;   // of one instruction

// 64 lines of kDepth values. Eight lines of a half are contiguous, so ldmatrix has no conflicts.
struct alignas(16) Panel {
  uint32_t codes[2][64][4];  // [half of the depth, line]: E2M1, the first in the lowest nibble
  uint8_t scales[64][4];     // E4M3
};

// Panel p of Q or K has the tokens as lines, and the channels from 64p as its depth. That of V has
// those channels as lines, and the tokens, interleaved, as its depth. A value is code x scale x
// factor.
template <int kWidth>
struct CodeTile {
  Panel panels[kWidth / 64];
  float factor, unused[3];
};

// The token at a depth of V. A lane's eight consecutive depths of P are then the scores that it
// already holds, so the weights never change lanes.
TE_HOST_DEVICE constexpr int interleaved_token(int depth) {
  return (depth & 33) | (depth & 6) << 2 | (depth & 24) >> 2;
}

// Where a lane reads for 16 lines. It gives ldmatrix the codes of (half, line).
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
