// Attention's tensors in global memory, and how a warp writes an accumulator to their rows.
#pragma once

#include <transformer_engine/fused_attn.h>

#include "fused_attn/schedule.h"
#include "tile/fragments.cuh"

namespace te::attn {

using namespace tile;
using tile::uniform;

__device__ __forceinline__ Range uniform(Range range) {
  return {uniform(range.begin), uniform(range.end)};
}

// A [plane, head, row, width] tensor of 16-bit elements in global memory.
struct Rows {
  NVTEAttnTensor tensor;
  int width;

  __device__ uint16_t* at(int plane, int head, int row) const {
    return static_cast<uint16_t*>(tensor.data) + plane * tensor.batch_stride +
           head * tensor.head_stride + row * tensor.row_stride;
  }
};

// Writes accumulator(i, j) * scale(i) to a sequence's rows from `first`, 16 bytes per lane. Rows
// past the sequence's length become zero, and rows past its extent are not written.
template <class T, int kRows, int kCols, class Scale>
__device__ __forceinline__ void store_rows(Accumulator<kRows, kCols>& accumulator,
                                           const Scale& scale, const Rows& to, int plane, int head,
                                           Span span, int first) {
  static_assert(kCols % 32 == 0);
  // Reading the lane here keeps the addresses from being computed before the main loop, and
  // spilling.
  const int lane = ptx::read_lane(), lane_col = lane % 4 * 8;
  TE_UNROLL
  for (int i = 0; i < kRows / 8; ++i) {
    const int row = first + 8 * i + lane / 4;
    const float factor = scale(i);
    uint16_t* const line = to.at(plane, head, span.start + row) + lane_col;
    TE_UNROLL
    for (int col = 0; col < kCols; col += 32) {
      uint32_t words[4];
      TE_UNROLL
      for (int w = 0; w < 4; ++w) {
        const int j = col / 4 + 2 * w;
        words[w] = row < span.length
                       ? pack<T>(accumulator(i, j) * factor, accumulator(i, j + 1) * factor)
                       : 0;
      }
      quad_transpose(words);
      if (row < span.extent && col + lane_col < to.width) {
        *reinterpret_cast<uint4*>(line + col) = {words[0], words[1], words[2], words[3]};
      }
    }
  }
}

}  // namespace te::attn
