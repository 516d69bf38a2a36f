// The FP8 pre-pass. One kernel estimates the mean of K, and another quantizes Q, K and V in a
// single read. They round as pytorch/attention/backends/reference/quantized/fp8.py does.
#pragma once

#include "formats/e8m0.h"
#include "formats/fp8.h"
#include "fused_attn/fp8/kernels.cuh"

namespace te::attn::fp8 {

template <class T, int kWidth>
__global__ void __launch_bounds__(32) average_kernel(const __grid_constant__ Arguments arguments) {
  constexpr unsigned kParts = kWidth / kSampleChannels;
  const Batch& batch = arguments.batch;
  const unsigned entry = blockIdx.x / kParts, sequence = entry / batch.kv_heads();
  const Span keys = batch.keys.span(sequence);
  if (keys.length == 0) return;
  estimate<T>(arguments.k, batch.keys.packed ? 0 : sequence, entry % batch.kv_heads(), keys,
              blockIdx.x % kParts * kSampleChannels,
              arguments.operands.k_mean + size_t{blockIdx.x} * kSampleChannels, nullptr);
}

// A block quantizes one tile, and each thread kEach strips of 16 elements.
template <class T, int kWidth>
struct QuantizeBlock {
  static constexpr int kEach = 4, kThreads = kTokens * kWidth / kStrip / kEach;
  static constexpr int kStrips = kWidth / kStrip;  // in a row of Q or K

  const Arguments& arguments;
  uint32_t (&amaxes)[kThreads / 32];
  const Batch& batch = arguments.batch;
  const Operands& to = arguments.operands;
  const InputTile<kTokens> tile{batch};
  const int part = threadIdx.x % kStrips;
  Strip strips[kEach];

  __device__ __forceinline__ void run() {
    if (!tile.needed) return;
    if (tile.tensor == tile.kQueries) return quantize_queries();
    tile.tensor == tile.kKeys ? quantize_keys() : quantize_values();
  }

  __device__ static int line(int i) { return threadIdx.x / kStrips + i * (kTokens / kEach); }

  __device__ __forceinline__ void quantize_queries() {
    const int64_t index =
        tile_index<kTokens>(batch.queries, tile.sequence, batch.heads, tile.head, tile.row);
    Strip mean;
    load_rows(arguments.q);
    load_mean(unsigned(tile.head) / batch.group, mean);
    TE_UNROLL
    for (int i = 0; i < kEach; ++i) {
      const float term = inner_product<kWidth>(strips[i], mean);
      rotate<kWidth>(strips[i]);
      uint32_t amax = bits_of(amax_of<true>(strips[i]));
      TE_UNROLL
      for (int bit = 1; bit < kStrips; bit *= 2) {
        amax = max(amax, __shfl_xor_sync(kWholeWarp, amax, bit));
      }
      const float scale = scale_for(float_of(amax));
      store<RowTile<kWidth>>(strips[i], scale, to.q, index, line(i), part);
      if (part != 0) continue;
      to.query_scales[index].scales[line(i)] = scale;
      to.query_scales[index].terms[line(i)] = term;
    }
  }

  __device__ __forceinline__ void quantize_keys() {
    Strip mean;
    load_rows(arguments.k);
    load_mean(tile.head, mean);
    TE_UNROLL
    for (int i = 0; i < kEach; ++i) {
      if (tile.row + line(i) < tile.span.length) {
        TE_UNROLL
        for (int j = 0; j < kStrip; ++j) strips[i][j] -= mean[j];
      }
      rotate<kWidth>(strips[i]);
    }
    const float scale = scale_for(tile_amax());
    TE_UNROLL
    for (int i = 0; i < kEach; ++i) {
      store<RowTile<kWidth>>(strips[i], scale, to.k, key_tile(), line(i), part);
    }
    if (threadIdx.x == 0) to.key_scales[key_tile()].k = scale;
  }

  // A strip is 16 tokens of one channel. A warp reads and writes runs of 64 bytes.
  __device__ __forceinline__ void quantize_values() {
    const int warp = threadIdx.x / 32;
    const int chunk = warp % 2 * 4 + lane_index() / 8;
    const int channel = (warp / 2 * 8 + lane_index() % 8) * kEach;
    Pack<uint32_t, kEach / 2> words[kStrip];
    TE_UNROLL
    for (int j = 0; j < kStrip; ++j) {
      const int row = tile.row + chunk * kStrip + token_at(j);
      words[j] = load_channels<kEach>(arguments.v, tile.plane, tile.head, tile.span, row, channel);
    }
    TE_UNROLL
    for (int j = 0; j < kStrip; ++j) {
      float values[kEach];
      widen_words<T>(words[j], values);
      TE_UNROLL
      for (int i = 0; i < kEach; ++i) strips[i][j] = values[i];
    }
    const float least = scale_for(tile_amax());
    const float scale = least <= kFloatMax ? decode_e8m0(encode_e8m0_up(least)) : least * 0;
    TE_UNROLL
    for (int i = 0; i < kEach; ++i) {
      store<ValueTile<kWidth>>(strips[i], scale, to.v, key_tile(), channel + i, chunk);
    }
    if (threadIdx.x == 0) to.key_scales[key_tile()].v = scale;
  }

  __device__ int64_t key_tile() const {
    return tile_index<kTokens>(batch.keys, tile.sequence, batch.kv_heads(), tile.head, tile.row);
  }

  __device__ __forceinline__ void load_rows(const Rows& rows) {
    Pack<uint32_t, 4> words[kEach][2];
    TE_UNROLL
    for (int i = 0; i < 2 * kEach; ++i) {
      words[i / 2][i % 2] = load_channels(rows, tile.plane, tile.head, tile.span,
                                          tile.row + line(i / 2), part * kStrip + i % 2 * 8);
    }
    TE_UNROLL
    for (int i = 0; i < 2 * kEach; ++i)
      widen_words<T>(words[i / 2][i % 2], strips[i / 2] + i % 2 * 8);
  }

  __device__ __forceinline__ void load_mean(int head, Strip& mean) const {
    const int64_t entry = int64_t{tile.sequence} * batch.kv_heads() + head;
    load_run(to.k_mean + entry * kWidth + part * kStrip, mean);
  }

  __device__ __forceinline__ float tile_amax() const {
    uint32_t amax = 0;
    TE_UNROLL
    for (const Strip& strip : strips) amax = max(amax, bits_of(amax_of<true>(strip)));
    return amax_of_block(float_of(amax), amaxes);
  }

  __device__ static float scale_for(float amax) {
    return at_least_normal(multiply(amax, 1 / E4M3::kMax));
  }

  template <class Codes>
  __device__ __forceinline__ static void store(Strip& strip, float scale, uint8_t* tiles,
                                               int64_t index, int row, int chunk) {
    scale_strip(strip, 1.f / scale);
    encode_fp8<E4M3>(strip).store(tiles + index * Codes::kBytes + Codes::offset(row, chunk));
  }
};

template <class T, int kWidth>
__global__ void __launch_bounds__(2 * kWidth, 256 / kWidth)
    quantize_tiles_kernel(const __grid_constant__ Arguments arguments) {
  __shared__ uint32_t amaxes[2 * kWidth / 32];
  QuantizeBlock<T, kWidth>{arguments, amaxes}.run();
}

}  // namespace te::attn::fp8
