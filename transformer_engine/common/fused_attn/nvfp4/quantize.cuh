// The second kernel of the pre-pass reads Q, K and V once. A block makes one tile of one of them,
// and a thread one strip. The roundings are those of backends/reference/quantized_attention.
#pragma once

#include "cast/nvfp4.h"
#include "fused_attn/nvfp4/kernels.cuh"

namespace te::attn::nvfp4 {

template <class T, int kWidth>
struct QuantizeBlock {
  static constexpr int kStrips = kWidth / kStrip;  // in a row of Q or K, on neighbouring lanes
  static constexpr int kThreads = kTokens * kStrips;

  struct Shared {
    CodeTile<kWidth> tile;
    uint32_t amax[kThreads / 32];
  };

  const Arguments& arguments;
  Shared& shared;
  const Batch& batch = arguments.batch;
  const Operands& to = arguments.operands;
  const int line = threadIdx.x / kStrips, part = threadIdx.x % kStrips;
  int plane, sequence, head, row;  // of the tile
  Span span;

  // The grid has the tiles of Q, then of K, then of V.
  __device__ __forceinline__ void run() {
    const int kv_heads = arguments.kv_heads;
    const unsigned of_q = batch.queries.planes() * batch.queries.tiles(kTokens) * batch.heads;
    const unsigned of_k = batch.keys.planes() * batch.keys.tiles(kTokens) * kv_heads;
    if (blockIdx.x < of_q) {
      if (find_tile(batch.queries, batch.heads, blockIdx.x)) quantize_queries();
    } else if (find_tile(batch.keys, kv_heads, (blockIdx.x - of_q) % of_k)) {
      blockIdx.x - of_q < of_k ? quantize_keys() : quantize_values();
    }
  }

  // False if no product needs the tile. Neighbouring blocks take the heads of the same tokens.
  __device__ __forceinline__ bool find_tile(const Sequences& side, unsigned heads, unsigned index) {
    const unsigned tiles = side.tiles(kTokens);
    head = index % heads;
    plane = index / heads / tiles;
    const TilePlace place = side.locate(plane, index / heads % tiles, kTokens);
    sequence = place.sequence, row = place.row, span = side.span(sequence);
    return row < span.length && batch.queries.span(sequence).length > 0 &&
           batch.keys.span(sequence).length > 0;
  }

  __device__ __forceinline__ void quantize_queries() {
    const int kv_head = unsigned(head) / batch.group;
    const int64_t index = tile_index(batch.queries, sequence, batch.heads, head, row);
    Strip strip, mean, balance;
    load_row(arguments.q, strip);
    load_statistic(to.k_mean, arguments.kv_heads, kv_head, mean);
    store_product(strip, mean, to.query_terms + index * kTokens);
    load_statistic(to.q_mean, batch.heads, head, mean);
    centre(strip, mean);
    load_statistic(to.balance, arguments.kv_heads, kv_head, balance);
    TE_UNROLL
    for (int i = 0; i < kStrip; ++i) strip[i] = multiply(strip[i], balance[i]);
    rotate(strip);
    store_tile(strip, part / 4, line, part % 4, to.q, index);
  }

  __device__ __forceinline__ void quantize_keys() {
    Strip strip, mean, balance;
    load_row(arguments.k, strip);
    load_statistic(to.k_mean, arguments.kv_heads, head, mean);
    centre(strip, mean);
#pragma unroll 1
    for (int member = head * batch.group; member < (head + 1) * batch.group; ++member) {
      load_statistic(to.q_mean, batch.heads, member, mean);
      const int64_t index = tile_index(batch.keys, sequence, batch.heads, member, row);
      store_product(strip, mean, to.key_terms + index * kTokens);
    }
    load_statistic(to.inverse_balance, arguments.kv_heads, head, balance);
    TE_UNROLL
    for (int i = 0; i < kStrip; ++i) strip[i] = multiply(strip[i], balance[i]);
    rotate(strip);
    store_tile(strip, part / 4, line, part % 4, to.k, key_tile());
  }

  __device__ __forceinline__ void quantize_values() {
    const int channel = threadIdx.x % kWidth, quarter = threadIdx.x / kWidth;
    const int first = row + interleaved_token(quarter * kStrip);
    const int present = channel < arguments.v.width ? span.length - first : 0;
    const uint16_t* const from = arguments.v.at(plane, head, span.start + first) + channel;
    Strip strip;
    TE_UNROLL
    for (int i = 0; i < kStrip; ++i) {
      const int token = interleaved_token(i);
      strip[i] =
          token < present ? widen(T{__ldg(from + token * arguments.v.tensor.row_stride)}) : 0;
    }
    const float factor = store_tile(strip, channel / 64, channel % 64, quarter, to.v, key_tile());
    float* const largest = to.v_factor + int64_t{sequence} * arguments.kv_heads + head;
    if (threadIdx.x == 0) atomicMax(reinterpret_cast<uint32_t*>(largest), bits_of(factor));
  }

  __device__ int64_t key_tile() const {
    return tile_index(batch.keys, sequence, arguments.kv_heads, head, row);
  }

  __device__ __forceinline__ void load_row(const Rows& rows, Strip& strip) const {
    const Channels channels(rows, plane, head, span, row + line, part * kStrip);
    TE_UNROLL
    for (int i = 0; i < kStrip; i += 8) widen_words<T>(channels.eight(i), strip + i);
  }

  __device__ __forceinline__ void load_statistic(const float* all, int heads, int which,
                                                 Strip& strip) const {
    load_run(all + (int64_t{sequence} * heads + which) * kWidth + part * kStrip, strip);
  }

  // Rows past the sequence stay zero.
  __device__ __forceinline__ void centre(Strip& strip, const Strip& mean) const {
    TE_UNROLL
    for (int i = 0; i < kStrip; ++i) strip[i] = row + line < span.length ? strip[i] - mean[i] : 0;
  }

  // Writes the inner product of each row with a mean.
  __device__ __forceinline__ void store_product(const Strip& strip, const Strip& mean,
                                                float* terms) const {
    float sum = 0;
    TE_UNROLL
    for (int i = 0; i < kStrip; ++i) sum = fmaf(strip[i], mean[i], sum);
    TE_UNROLL
    for (int bit = 1; bit < kStrips; bit *= 2) sum += __shfl_xor_sync(kWholeWarp, sum, bit);
    if (part == 0) terms[line] = sum;
  }

  // Each row times Sylvester's Hadamard matrix over sqrt(kWidth).
  __device__ __forceinline__ void rotate(Strip& strip) const {
    TE_UNROLL
    for (int span = 1; span < kStrip; span *= 2) hadamard_detail::butterfly(strip);
    TE_UNROLL
    for (int bit = 1; bit < kStrips; bit *= 2) {
      const float sign = part & bit ? -1.f : 1.f;
      TE_UNROLL
      for (float& value : strip) value = fmaf(value, sign, __shfl_xor_sync(kWholeWarp, value, bit));
    }
    scale_strip(strip, kWidth == 64 ? 0.125f : 0.08838834764831845f);
  }

  // Returns the tile's factor, which is not finite if any of its values is not.
  __device__ __forceinline__ float store_tile(Strip& strip, int panel, int tile_line, int quarter,
                                              void* tiles, int64_t index) const {
    const float amax = amax_of<true>(strip);
    const uint32_t of_warp = __reduce_max_sync(kWholeWarp, bits_of(amax));
    if (lane_index() == 0) shared.amax[threadIdx.x / 32] = of_warp;
    __syncthreads();
    const uint32_t of_tile =
        __reduce_max_sync(kWholeWarp, shared.amax[lane_index() % (kThreads / 32)]);
    const float unclamped = multiply(float_of(of_tile), 1 / kNvfp4Max);
    const float factor = unclamped < 0x1p-126f ? 0x1p-126f : unclamped, inverse = 1.f / factor;

    const uint8_t scale = encode_fp8<E4M3>(multiply(multiply(amax, inverse), 1 / kE2M1Max));
    scale_strip(strip, inverse);
    scale_strip(strip, at_most(1.f / widen(E4M3{scale}), kFloatMax));
    Panel& own = shared.tile.panels[panel];
    Pack<uint32_t, 2>{{encode_e2m1(strip), encode_e2m1(strip + 8)}}.store(
        &own.codes[quarter / 2][tile_line][quarter % 2 * 2]);
    own.scales[tile_line][quarter] = scale;
    if (threadIdx.x == 0) Pack<float, 4>{{factor}}.store(&shared.tile.factor);
    __syncthreads();

    constexpr int kPieces = sizeof(shared.tile) / 16;
    static_assert(kPieces <= kThreads);
    if (threadIdx.x < kPieces) {
      static_cast<uint4*>(tiles)[index * kPieces + threadIdx.x] =
          reinterpret_cast<const uint4*>(&shared.tile)[threadIdx.x];
    }
    return factor;
  }
};

template <class T, int kWidth>
__global__ void __launch_bounds__(kTokens* kWidth / kStrip, 256 / kWidth)
    quantize_tiles_kernel(const __grid_constant__ Arguments arguments) {
  __shared__ typename QuantizeBlock<T, kWidth>::Shared shared;
  QuantizeBlock<T, kWidth>{arguments, shared}.run();
}

}  // namespace te::attn::nvfp4
