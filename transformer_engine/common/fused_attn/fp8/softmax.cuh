// The online softmax of a warp's 16 rows, for scores and values that come in scaled tiles.
//
// It takes no exponentials, which would cost as much time as both products. An E4M3 code is nearly
// eight times the logarithm of its value, so a weight's code is
//   round(126 - 8 (maximum - score)),   with scores in base 2, and not below 0.
// That adds 1.8% to the 2.6% by which E4M3 rounds anyway. The sums of the weights come from the
// tensor cores, so they are those of the codes.
#pragma once

#include "formats/fp8.h"
#include "fused_attn/fp8/kernels.cuh"
#include "fused_attn/softmax.cuh"

namespace te::attn::fp8 {

using Scores = Sums<16, kTokens>;

// A lane's codes, as the low bytes of 16-bit pairs.
struct WideCodes {
  uint32_t pairs[Scores::kLaneRows][Scores::kLaneCols / 2];

  // The left operand of P V, in the order of token_at.
  __device__ __forceinline__ Operand<16, kTokens / 2> narrowed() const {
    return Operand<16, kTokens / 2>([&](int, int col) {
      Matrices block;
      TE_UNROLL
      for (int r = 0; r < 4; ++r) {
        const uint32_t* const two = &pairs[r % 2][col / 4 + r / 2 * 2];
        block.r[r] = __byte_perm(two[0], two[1], 0x6420);
      }
      return block;
    });
  }
};

// The output counts in units of the latest scale of V.
class ScaledSoftmax {
 public:
  static constexpr int kLaneRows = Scores::kLaneRows;

  __device__ __forceinline__ void restart(const QueryScales& queries, int row, float scale_log2) {
    TE_UNROLL
    for (int i = 0; i < kLaneRows; ++i) {
      scales_[i] = queries.scales[row + Scores::row(i)] * (scale_log2 * kOctave);
      terms_[i] = queries.terms[row + Scores::row(i)] * scale_log2;
      tops_[i] = -kFloatMax;
      sums_[i] = 0;
    }
    unit_ = least_unit_ = 0;
  }

  __device__ __forceinline__ WideCodes weigh(Scores& scores, KeyScales keys) {
    // A tile of zeros has a unit in which the output would overflow.
    const float unit = keys.v < least_unit_ ? least_unit_ : keys.v;
    unit_change_ = unit_ * inverse_of_power(unit);
    unit_ = unit;
    least_unit_ = fmaxf(least_unit_, unit * 0x1p-40f);

    WideCodes codes;
    TE_UNROLL
    for (int i = 0; i < kLaneRows; ++i) {
      // Rounding these two away from the scores keeps every code below 127, which is NaN.
      const float scale = at_least_normal(scales_[i] * keys.k);
      const float top = fmaxf(tops_[i], __fmul_ru(quad_max(top_of(scores, i)), scale));
      const float offset = __fsub_rd(kTopCode * kCode, top);
      falls_[i] = exp2_fast((tops_[i] - top) * (1 / kOctave));
      tops_[i] = top;
      TE_UNROLL
      for (int j = 0; j < Scores::kLaneCols; j += 2) {
        codes.pairs[i][j / 2] = ptx::to_positive_f16x2(fmaf(scores(i, j), scale, offset),
                                                       fmaf(scores(i, j + 1), scale, offset));
      }
    }
    return codes;
  }

  // After `weigh`: what the output of the earlier tiles must be multiplied by.
  __device__ float factor(int i) const { return falls_[i] * unit_change_; }

  // Takes the sum of the weights of the tile before the one just weighed, or of the last.
  __device__ void add_earlier(int i, float sum) { sums_[i] = (sums_[i] + sum) * falls_[i]; }
  __device__ void add_last(int i, float sum) { sums_[i] += sum; }

  // As in OnlineSoftmax.
  __device__ float normalizer(int i) const {
    return sums_[i] == 0 ? 0 : __fdividef(unit_, sums_[i]);
  }
  __device__ float log_sum_exp(int i) const {
    return (tops_[i] * (1 / kOctave) + __log2f(sums_[i] * (1 / E4M3::kMax)) + terms_[i]) * kLn2;
  }

 private:
  // Scores count in FP16's smallest steps, so converting one to FP16 rounds it to a code.
  static constexpr float kCode = 0x1p-24f, kOctave = 8 * kCode, kTopCode = 126;

  __device__ static float inverse_of_power(float power) {
    return float_of(0x7F000000u - bits_of(power));
  }

  // As a tree, since a warp that waits for each result has only one other to fill the time.
  __device__ __forceinline__ static float top_of(Scores& scores, int i) {
    float tops[4];
    TE_UNROLL
    for (int j = 0; j < Scores::kLaneCols; ++j) {
      tops[j % 4] = j < 4 ? scores(i, j) : fmaxf(tops[j % 4], scores(i, j));
    }
    return fmaxf(fmaxf(tops[0], tops[1]), fmaxf(tops[2], tops[3]));
  }

  float scales_[kLaneRows], terms_[kLaneRows];
  float tops_[kLaneRows], falls_[kLaneRows], sums_[kLaneRows];
  float unit_, unit_change_, least_unit_;
};

}  // namespace te::attn::fp8
