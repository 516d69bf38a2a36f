// A checked request to quantize, and what the host loops and the CUDA kernels share.
//
// Both cut the input into 128x128 tiles and each line of a tile into strips of 16 values. A format
// (mxfp8.h, nvfp4.h, folded.h) is a struct built once per copy, with:
//   kBlock                     elements per scale, or 0 for one scale per line
//   kReduce                    what a first pass over the input must find
//   block_scale(amax)          if kBlock > 0
//   encode(strip, line, index) the codes of a strip that is already scaled
#pragma once

#include "runtime/gpu.h"
#include "runtime/tensor.h"

namespace te {

constexpr int kTile = 128;
constexpr int kStrip = 16;
constexpr int kStripsPerLine = kTile / kStrip;
using Strip = float[kStrip];

enum class Reduce { kNothing, kTensorAmax, kLineScales };

struct BlockScale {
  uint8_t code;
  float multiplier;  // takes the block's values to the element format's range
};

struct CastJob {
  Matrix input;
  Copy row, col;
  bool square_blocks, floor_scales, keep_nonfinite;
  const uint64_t* seed;

  TE_HOST_DEVICE const Copy& copy(bool columnwise) const { return columnwise ? col : row; }
  int64_t tiles_down() const { return ceil_div(input.rows, kTile); }
  int64_t tiles_across() const { return ceil_div(input.cols, kTile); }
};

TE_HOST_DEVICE void scale_strip(Strip& strip, float multiplier) {
  TE_UNROLL
  for (int i = 0; i < kStrip; ++i) strip[i] = multiply(strip[i], multiplier);
}

// Writes the `index`th run of codes of a stored row, or the part of it that the copy has.
template <int kWords>
TE_HOST_DEVICE void store_codes(const Copy& copy, uint32_t row, uint32_t index,
                                const Pack<uint32_t, kWords>& codes) {
  const uint32_t offset = index * sizeof(codes);
  const auto pitch = static_cast<uint32_t>(copy.pitch);
  if (row >= static_cast<uint32_t>(copy.stored_rows) || offset >= pitch) return;
  uint8_t* to = copy.data + (uint64_t{row} * pitch + offset);
  if (copy.vectorized) return codes.store(to);
  TE_UNROLL
  for (int i = 0; i < 4 * kWords; ++i) {
    if (offset + i < pitch) to[i] = static_cast<uint8_t>(codes.at[i / 4] >> 8 * (i % 4));
  }
}

void reset_maxima(const CastJob& job, const Queue& queue);
void quantize_on_host(const CastJob& job);
void quantize_on_gpu(const CastJob& job, const Queue& queue);

}  // namespace te
