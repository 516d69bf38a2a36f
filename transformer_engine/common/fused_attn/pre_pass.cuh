// What the FP8 and NVFP4 pre-passes share as they quantize Q, K and V. The order of the sums is
// part of the formats, and matches pytorch/attention/backends/reference/quantized.
#pragma once

#include "cast/job.h"
#include "formats/hadamard.h"
#include "fused_attn/kernels.cuh"

namespace te::attn {

// The index of the tile of kTokens that holds a sequence's row, among those of `heads` heads.
template <int kTokens>
TE_HOST_DEVICE int64_t tile_index(const Sequences& side, int sequence, int heads, int head,
                                  unsigned row) {
  const int64_t plane = side.packed ? 0 : sequence;
  return (plane * heads + head) * side.tiles(kTokens) + side.first_tile(sequence, kTokens) +
         row / kTokens;
}

template <int kTokens>
TE_HOST_DEVICE int64_t count_tiles(const Sequences& side, int64_t heads) {
  return side.planes() * heads * side.tiles(kTokens);
}

// The tile that this thread block quantizes. The grid covers the tiles of Q, then K, then V.
template <int kTokens>
struct InputTile {
  enum { kQueries, kKeys, kValues } tensor;
  int plane, sequence, head, row;
  Span span;
  bool needed;  // whether attention will read it

  __device__ __forceinline__ explicit InputTile(const Batch& batch) {
    const unsigned of_q = count_tiles<kTokens>(batch.queries, batch.heads);
    const unsigned of_k = count_tiles<kTokens>(batch.keys, batch.kv_heads());
    tensor = blockIdx.x < of_q ? kQueries : blockIdx.x - of_q < of_k ? kKeys : kValues;
    const Sequences& side = tensor == kQueries ? batch.queries : batch.keys;
    const unsigned heads = tensor == kQueries ? batch.heads : batch.kv_heads();
    const unsigned index = tensor == kQueries ? blockIdx.x : (blockIdx.x - of_q) % of_k;
    // Neighbouring blocks take the heads of the same tokens.
    const unsigned tiles = side.tiles(kTokens);
    head = index % heads;
    plane = index / heads / tiles;
    const TilePlace place = side.locate(plane, index / heads % tiles, kTokens);
    sequence = place.sequence, row = place.row, span = side.span(sequence);
    needed = row < span.length && batch.queries.span(sequence).length > 0 &&
             batch.keys.span(sequence).length > 0;
  }
};

// Loads kCount channels from `col` of one token and head. Outside the sequence or head they are
// zero.
template <int kCount = 8>
__device__ __forceinline__ Pack<uint32_t, kCount / 2> load_channels(const Rows& rows, int plane,
                                                                    int head, Span span, int row,
                                                                    int col) {
  if (unsigned(row) >= unsigned(span.length) || col >= rows.width) return {};
  using Words = std::conditional_t<kCount == 8, uint4, uint2>;
  const auto* from = reinterpret_cast<const Words*>(rows.at(plane, head, span.start + row) + col);
  return bit_cast<Pack<uint32_t, kCount / 2>>(__ldg(from));
}

constexpr int kSampleRows = 256, kSampleChannels = 8;
// A value is an outlier if it is this many mean absolute deviations from the mean.
constexpr float kOutlierDeviations = 16;

// Accumulator a warp's kSampleRows values, pairwise in a fixed order.
__device__ __forceinline__ float sum_of_sample(float (&values)[kSampleRows / 32]) {
  TE_UNROLL
  for (int half = kSampleRows / 64; half > 0; half /= 2) {
    TE_UNROLL
    for (int i = 0; i < half; ++i) values[i] += values[i + half];
  }
  TE_UNROLL
  for (int half = 16; half > 0; half /= 2) {
    values[0] += __shfl_xor_sync(kWholeWarp, values[0], half);
  }
  return values[0];
}

// One warp estimates the moments of kSampleChannels channels from evenly spaced rows. It leaves out
// outliers: one massive token would move the mean, and so coarsen the rounding of all the others.
// `variances` may be null.
template <class T>
__device__ __forceinline__ void estimate(const Rows& rows, int plane, int head, Span span, int col,
                                         float* means, float* variances) {
  constexpr int kEach = kSampleRows / 32;
  const int step = (span.length + kSampleRows - 1) / kSampleRows;
  const int count = (span.length + step - 1) / step;
  const float share = 1.f / count;
  float sample[kEach][kSampleChannels];
  uint32_t sampled = 0;  // a bit for each of the lane's rows that is within the sequence
  TE_UNROLL
  for (int i = 0; i < kEach; ++i) {
    const int row = (32 * i + lane_index()) * step;
    widen_words<T>(load_channels(rows, plane, head, span, row, col), sample[i]);
    sampled |= uint32_t{32 * i + lane_index() < count} << i;
  }
  TE_UNROLL
  for (int channel = 0; channel < kSampleChannels; ++channel) {
    const auto value = [&](int i) { return sample[i][channel]; };
    // The sum of term(i) over the rows whose bit i is set, times `factor`.
    const auto mean_of = [&](uint32_t chosen, float factor, const auto& term) {
      float terms[kEach];
      TE_UNROLL
      for (int i = 0; i < kEach; ++i) terms[i] = chosen >> i & 1 ? term(i) : 0.f;
      return multiply(sum_of_sample(terms), factor);
    };
    const float rough_mean = mean_of(sampled, share, value);
    const auto deviation = [&](int i) { return fabsf(value(i) - rough_mean); };
    const float limit = multiply(mean_of(sampled, share, deviation), kOutlierDeviations);
    uint32_t kept = sampled;
    TE_UNROLL
    for (int i = 0; i < kEach; ++i) kept &= ~(uint32_t{deviation(i) > limit} << i);

    const float kept_share = 1.f / __reduce_add_sync(kWholeWarp, __popc(kept));
    const float mean = mean_of(kept, kept_share, value);
    if (lane_index() == 0) means[channel] = mean;
    if (!variances) continue;
    const float variance = mean_of(
        kept, kept_share, [&](int i) { return multiply(value(i) - mean, value(i) - mean); });
    if (lane_index() == 0) variances[channel] = variance;
  }
}

// In the next two functions, neighbouring lanes hold the strips of one row of kWidth.

template <int kWidth>
__device__ __forceinline__ float inner_product(const Strip& a, const Strip& b) {
  float sum = 0;
  TE_UNROLL
  for (int i = 0; i < kStrip; ++i) sum = fmaf(a[i], b[i], sum);
  TE_UNROLL
  for (int bit = 1; bit < kWidth / kStrip; bit *= 2) sum += __shfl_xor_sync(kWholeWarp, sum, bit);
  return sum;
}

// Multiplies each row by Sylvester's Hadamard matrix, divided by sqrt(kWidth).
template <int kWidth>
__device__ __forceinline__ void rotate(Strip& strip) {
  static_assert(kWidth == 64 || kWidth == 128);
  TE_UNROLL
  for (int span = 1; span < kStrip; span *= 2) hadamard_detail::butterfly(strip);
  TE_UNROLL
  for (int bit = 1; bit < kWidth / kStrip; bit *= 2) {
    const float sign = lane_index() & bit ? -1.f : 1.f;
    TE_UNROLL
    for (float& value : strip) value = fmaf(value, sign, __shfl_xor_sync(kWholeWarp, value, bit));
  }
  scale_strip(strip, kWidth == 64 ? 0.125f : 0.08838834764831845f);
}

// Returns the largest amax in the block, which is not finite if any is not. Every thread must call
// this, and only once.
template <int kWarps>
__device__ __forceinline__ float amax_of_block(float amax, uint32_t (&shared)[kWarps]) {
  const uint32_t of_warp = __reduce_max_sync(kWholeWarp, bits_of(amax));
  if (lane_index() == 0) shared[threadIdx.x / 32] = of_warp;
  __syncthreads();
  return float_of(__reduce_max_sync(kWholeWarp, shared[lane_index() % kWarps]));
}

// The same as fmaxf(scale, the least normal number), but NaN stays.
__device__ __forceinline__ float at_least_normal(float scale) {
  return scale < 0x1p-126f ? 0x1p-126f : scale;
}

}  // namespace te::attn
