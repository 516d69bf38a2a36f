// What the launching code and the FP8 kernels know of each other.
#pragma once

#include "fused_attn/pre_pass.cuh"
#include "fused_attn/tile.cuh"

namespace te::attn::fp8 {

constexpr int kTokens = 128;  // in a tile

// Tiles of E4M3 codes, with two codes as one 16-bit value. They are the same bytes in the workspace
// and in shared memory. wgmma sums 8-bit operands only along their rows, so V is transposed.
template <int kWidth>
using RowTile = Tile<kTokens, kWidth / 2>;
template <int kWidth>
using ValueTile = Tile<kWidth, kTokens / 2>;

// The token at a place among 16 in a row of V. Four consecutive weights of the product's left
// operand are then scores that the lane already holds.
TE_HOST_DEVICE constexpr int token_at(int place) {
  return (place & 1) | (place & 2) << 2 | (place & 12) >> 1;
}

struct alignas(16) QueryScales {
  float scales[kTokens];
  float terms[kTokens];  // what the mean of K adds to a row's scores
};

struct alignas(16) KeyScales {
  float k, v;
};

struct Operands {
  uint8_t *q, *k, *v;  // [plane, head, tile]
  QueryScales* query_scales;
  KeyScales* key_scales;
  float* k_mean;  // [sequence, KV head, width]
};

struct Arguments {
  Batch batch;
  Rows q, k, v, out;
  float* lse;
  Operands operands;
};

struct Kernels {
  NVTEDType dtype;
  int width;
  void (*average)(Arguments);   // a warp for every kSampleChannels of k_mean, in blocks of one
  void (*quantize)(Arguments);  // 2 x width threads for each tile
  Kernel<Arguments> forward;
};

// Defined in one generated file for each row of the table in fused_attn/CMakeLists.txt.
template <NVTEDType kDType, int kWidth>
Kernels built_kernels();

}  // namespace te::attn::fp8
