// The tile layouts and arguments of the FP8 attention kernels.
#pragma once

#include "formats/fp8.h"
#include "fused_attn/pre_pass.cuh"
#include "tile/shared_tile.cuh"

namespace te::attn::fp8 {

constexpr int kTokens = 128;  // in a tile

// These tiles are the same bytes in the workspace and in shared memory. FP8 operands of wgmma must
// be K-major, so V is stored transposed.
template <int kWidth>
using RowTile = SharedTile<E4M3, kTokens, kWidth>;
template <int kWidth>
using ValueTile = SharedTile<E4M3, kWidth, kTokens>;

// The token at each of 16 places in a row of transposed V. With this order, the four consecutive
// probabilities that a lane supplies to P V come from scores that it already holds.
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
