// The workspace and arguments of the NVFP4 attention kernels.
#pragma once

#include "fused_attn/nvfp4/tiles.h"
#include "fused_attn/pre_pass.cuh"
#include "ptx/global.cuh"

namespace te::attn::nvfp4 {

// What the pre-pass leaves in the workspace. With k' = k - k_mean, a score is
//   q k_mean + q_mean k' + ((q - q_mean) balance) (k' / balance),
// of which only the last product is quantized. The first is the same for a whole row.
struct Operands {
  void *q, *k, *v;             // CodeTile [plane, head, tile]; v is null if P V stays in 16 bits
  float* query_terms;          // [plane, query head, tile of queries, kTokens]: q k_mean
  float* key_terms;            // [plane, query head, tile of keys, kTokens]: q_mean k'
  float *q_mean, *q_variance;  // [sequence, query head, width]
  float *k_mean, *balance, *inverse_balance;  // [sequence, KV head, width]
  float* v_factor;                            // [sequence, KV head]: the largest of the tiles'
};

struct Arguments {
  TensorMap v_map;  // if P V stays in 16 bits
  Batch batch;
  Rows q, k, v, out;
  float* lse;
  int kv_heads;
  Operands operands;
};

// Reads the channels of one token and head from a column on, with zeros outside the sequence or
// head.
class Channels {
 public:
  Channels() = default;
  __device__ Channels(const Rows& rows, int plane, int head, Span span, int row, int col)
      : first_(rows.at(plane, head, span.start + row) + col),
        count_(unsigned(row) < unsigned(span.length) ? rows.width - col : 0) {}

  __device__ Pack<uint32_t, 4> eight(int from) const {
    return bit_cast<Pack<uint32_t, 4>>(ptx::load_or_zeros(first_ + from, from < count_));
  }

 private:
  const uint16_t* first_;
  int count_;
};

constexpr int kSmoothingThreads = 256;  // of a block

struct Kernels {
  NVTEDType dtype;
  int width, tile_bytes;
  void (*smooth)(Arguments);
  void (*quantize)(Arguments);
  Kernel<Arguments> forward[2];  // by whether P V is quantized
};

// Defined in one generated file for each row of the table in fused_attn/CMakeLists.txt.
template <NVTEDType kDType, int kWidth>
Kernels built_kernels();

}  // namespace te::attn::nvfp4
