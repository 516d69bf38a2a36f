// The second kernel of the pre-pass quantizes Q, K and V in a single read, one tile per block. It
// rounds as pytorch/attention/backends/reference/quantized/nvfp4_operands.py does.
#pragma once

#include "cast/nvfp4.h"
#include "fused_attn/nvfp4/kernels.cuh"

namespace te::attn::nvfp4 {

template <class T, int kWidth>
struct QuantizeBlock {
  static constexpr int kStrips = kWidth / kStrip;  // in a row of Q or K
  // A thread's strips share their channels, and with them their statistics and addresses.
  static constexpr int kEach = 4, kThreads = kTokens * kStrips / kEach;

  struct Shared {
    CodeTile<kWidth> tile;
    uint32_t amaxes[kThreads / 32];
  };

  const Arguments& arguments;
  Shared& shared;
  const Batch& batch = arguments.batch;
  const Operands& to = arguments.operands;
  const InputTile<kTokens> tile{batch};
  const int part = threadIdx.x % kStrips;
  Strip strips[kEach];

  __device__ __forceinline__ void run() {
    if (!tile.needed) return;
    if (tile.tensor == tile.kValues) {
      load_values();
    } else {
      tile.tensor == tile.kQueries ? smooth_queries() : smooth_keys();
      TE_UNROLL
      for (Strip& strip : strips) rotate<kWidth>(strip);
    }
    encode();
    __syncthreads();
    store();
  }

  // The row of Q or K that holds the thread's strip i. In V, a thread holds one whole channel
  // instead.
  __device__ static int line(int i) { return threadIdx.x / kStrips + i * (kTokens / kEach); }

  __device__ int64_t index_among(const Sequences& side, int heads, int head) const {
    return tile_index<kTokens>(side, tile.sequence, heads, head, tile.row);
  }

  __device__ __forceinline__ void smooth_queries() {
    const int kv_head = unsigned(tile.head) / batch.group;
    load_rows(arguments.q);
    store_dot_products(
        statistic(to.k_mean, arguments.kv_heads, kv_head),
        to.query_terms + index_among(batch.queries, batch.heads, tile.head) * kTokens);
    centre(statistic(to.q_mean, batch.heads, tile.head));
    rescale(statistic(to.balance, arguments.kv_heads, kv_head));
  }

  __device__ __forceinline__ void smooth_keys() {
    load_rows(arguments.k);
    centre(statistic(to.k_mean, arguments.kv_heads, tile.head));
#pragma unroll 1
    for (int head = tile.head * batch.group; head < (tile.head + 1) * batch.group; ++head) {
      store_dot_products(statistic(to.q_mean, batch.heads, head),
                         to.key_terms + index_among(batch.keys, batch.heads, head) * kTokens);
    }
    rescale(statistic(to.inverse_balance, arguments.kv_heads, tile.head));
  }

  __device__ __forceinline__ void load_values() {
    const Rows& v = arguments.v;
    const int present = threadIdx.x < v.width ? tile.span.length - tile.row : 0;
    const uint16_t* from = v.at(tile.plane, tile.head, tile.span.start + tile.row) + threadIdx.x;
    TE_UNROLL
    for (int token = 0; token < kTokens; ++token, from += v.tensor.row_stride) {
      const int depth = interleaved_token(token);  // which is its own inverse
      strips[depth / kStrip][depth % kStrip] = widen(T{ptx::load_or_zero(from, token < present)});
    }
  }

  __device__ __forceinline__ void load_rows(const Rows& rows) {
    TE_UNROLL
    for (int i = 0; i < kEach; ++i) {
      const Channels row(rows, tile.plane, tile.head, tile.span, tile.row + line(i), part * kStrip);
      TE_UNROLL
      for (int col = 0; col < kStrip; col += 8) widen_words<T>(row.eight(col), strips[i] + col);
    }
  }

  using Statistic = Pack<float, kStrip>;

  __device__ Statistic statistic(const float* all, int heads, int head) const {
    return Statistic::load(all + (int64_t{tile.sequence} * heads + head) * kWidth + part * kStrip);
  }

  // Rows past the sequence stay zero.
  __device__ __forceinline__ void centre(const Statistic& mean) {
    TE_UNROLL
    for (int i = 0; i < kEach; ++i) {
      if (tile.row + line(i) >= tile.span.length) continue;
      TE_UNROLL
      for (int j = 0; j < kStrip; ++j) strips[i][j] -= mean.at[j];
    }
  }

  __device__ __forceinline__ void rescale(const Statistic& factors) {
    TE_UNROLL
    for (Strip& strip : strips) {
      TE_UNROLL
      for (int j = 0; j < kStrip; ++j) strip[j] = multiply(strip[j], factors.at[j]);
    }
  }

  __device__ __forceinline__ void store_dot_products(const Statistic& mean, float* terms) const {
    TE_UNROLL
    for (int i = 0; i < kEach; ++i) {
      const float term = inner_product<kWidth>(strips[i], mean.at);
      if (part == 0) terms[line(i)] = term;
    }
  }

  // The tile's factor is not finite if any of its values is not.
  __device__ __forceinline__ void encode() {
    float amaxes[kEach];
    TE_UNROLL
    for (int i = 0; i < kEach; ++i) amaxes[i] = amax_of<true>(strips[i]);
    const float of_tile = amax_of_block(amax_of<true>(amaxes), shared.amaxes);
    const float factor = at_least_normal(multiply(of_tile, 1 / kNvfp4Max)), inverse = 1.f / factor;
    if (threadIdx.x == 0) Pack<float, 4>{{factor}}.store(&shared.tile.factor);

    const bool transposed = tile.tensor == tile.kValues;
    Panel& panel = shared.tile.panels[transposed ? threadIdx.x / 64 : part / 4];
    TE_UNROLL
    for (int i = 0; i < kEach; ++i) {
      const uint8_t scale = encode_fp8<E4M3>(multiply(multiply(amaxes[i], inverse), 1 / kE2M1Max));
      scale_strip(strips[i], inverse);
      scale_strip(strips[i], at_most(1.f / widen(E4M3{scale}), kFloatMax));
      const Pack<uint32_t, 2> codes{{encode_e2m1(strips[i]), encode_e2m1(strips[i] + 8)}};
      const int own = transposed ? threadIdx.x % 64 : line(i), quarter = transposed ? i : part % 4;
      codes.store(&panel.codes[quarter / 2][own][quarter % 2 * 2]);
      panel.scales[own][quarter] = scale;
    }
  }

  __device__ __forceinline__ void store() const {
    const int64_t index = tile.tensor == tile.kQueries
                              ? index_among(batch.queries, batch.heads, tile.head)
                              : index_among(batch.keys, arguments.kv_heads, tile.head);
    void* const tiles = tile.tensor == tile.kQueries ? to.q
                        : tile.tensor == tile.kKeys  ? to.k
                                                     : to.v;
    constexpr int kChunks = sizeof(shared.tile) / 16;
    for (int i = threadIdx.x; i < kChunks; i += kThreads) {
      static_cast<uint4*>(tiles)[index * kChunks + i] = reinterpret_cast<uint4*>(&shared.tile)[i];
    }
    if (tile.tensor == tile.kValues && threadIdx.x == 0) {
      float* const largest = to.v_factor + int64_t{tile.sequence} * arguments.kv_heads + tile.head;
      atomicMax(reinterpret_cast<uint32_t*>(largest), bits_of(shared.tile.factor));
    }
  }
};

template <class T, int kWidth>
__global__ void __launch_bounds__(kWidth, 512 / kWidth)
    quantize_tiles_kernel(const __grid_constant__ Arguments arguments) {
  using Block = QuantizeBlock<T, kWidth>;
  static_assert(Block::kThreads == kWidth);
  __shared__ typename Block::Shared shared;
  Block{arguments, shared}.run();
}

}  // namespace te::attn::nvfp4
