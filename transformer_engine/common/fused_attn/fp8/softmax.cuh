// The online softmax of a warp's 16 rows, for scores and values that come in scaled tiles.
#pragma once

#include "formats/fp8.h"
#include "fused_attn/fp8/kernels.cuh"
#include "fused_attn/softmax.cuh"

namespace te::attn::fp8 {

using Scores = Sums<16, kTokens>;

// E4M3 has no range to spare, so the weights follow the running maximum at once: they are
// 256 exp2(score - maximum). The output counts in units of the latest scale of V.
class ScaledSoftmax {
 public:
  static constexpr int kLaneRows = 2;

  // What the earlier tiles' output must be multiplied by, after `weigh`.
  float factors[2];

  __device__ __forceinline__ void restart(const QueryScales& queries, int row, float scale_log2) {
    TE_UNROLL
    for (int i = 0; i < 2; ++i) {
      scales_[i] = queries.scales[row + Scores::row(i)] * scale_log2;
      terms_[i] = queries.terms[row + Scores::row(i)] * scale_log2;
      tops_[i] = -kFloatMax;
      sums_[i] = 0;
    }
    unit_ = least_unit_ = 0;
  }

  __device__ __forceinline__ void weigh(Scores& scores, KeyScales keys) {
    // A tile of zeros has a unit in which the output would overflow.
    const float unit = keys.v < least_unit_ ? least_unit_ : keys.v;
    const float change = unit_ * inverse_of(unit);
    unit_ = unit;
    least_unit_ = fmaxf(least_unit_, unit * 0x1p-40f);

    float scales[2], offsets[2];
    find_tops(scores, offsets);
    TE_UNROLL
    for (int i = 0; i < 2; ++i) {
      scales[i] = at_least_normal(scales_[i] * keys.k);
      const float top = fmaxf(tops_[i], quad_max(offsets[i]) * scales[i]);
      const float fall = exp2_fast(tops_[i] - top);
      sums_[i] *= fall;
      factors[i] = fall * change;
      tops_[i] = top;
      offsets[i] = kHeadroom - top;
    }
    scores.for_each([&](float& score, int i, int) {
      score = exp2_fast(fmaf(score, scales[i], offsets[i]));
      sums_[i] += score;
    });
  }

  // As in OnlineSoftmax.
  __device__ __forceinline__ void finish() {
    TE_UNROLL
    for (float& sum : sums_) sum = quad_sum(sum);
  }
  __device__ float normalizer(int i) const { return sums_[i] == 0 ? 0 : __fdividef(unit_, sums_[i]); }
  __device__ float log_sum_exp(int i) const {
    return (tops_[i] + (__log2f(sums_[i]) - kHeadroom) + terms_[i]) * kLn2;
  }

 private:
  static constexpr float kHeadroom = 8;

  // Exact for a normal power of two below 2^127.
  __device__ static float inverse_of(float power) { return float_of(0x7F000000u - bits_of(power)); }

  float scales_[2], terms_[2], tops_[2], sums_[2];
  float unit_, least_unit_;
};

// The weights as the left operand of P V, in the order of token_at.
__device__ __forceinline__ Operand<16, kTokens / 2> encode(Scores& weights) {
  return Operand<16, kTokens / 2>([&](int, int pair) {
    Matrices block;
    TE_UNROLL
    for (int r = 0; r < 4; ++r) {
      const int i = r % 2, j = pair / 2 + r / 2 * 4;
      const float four[] = {weights(i, j), weights(i, j + 1), weights(i, j + 2), weights(i, j + 3)};
      block.r[r] = encode_fp8<E4M3>(four).at[0];
    }
    return block;
  });
}

}  // namespace te::attn::fp8
