// The online softmax of a warp's 16 rows, where each tile of K and of V has its own scale.
//
// It computes no exponentials, which would take as long as both MMAs. An E4M3 code is nearly eight
// times the logarithm of its value, so a probability's code is
//   round(126 - 8 (maximum - score)),   with scores in base 2, and not below 0.
// That adds an error of 1.8% to the 2.6% by which E4M3 rounds anyway. The row sums come from the
// tensor cores, so they are the sums of the rounded probabilities.
#pragma once

#include "formats/fp8.h"
#include "fused_attn/fp8/kernels.cuh"
#include "fused_attn/softmax.cuh"

namespace te::attn::fp8 {

using Scores = Accumulator<16, kTokens>;

// A lane's E4M3 probabilities, each in the low byte of a 16-bit half.
struct UnpackedCodes {
  uint32_t pairs[Scores::kLaneRows][Scores::kLaneCols / 2];

  // Packs the codes as operand A of P V, in the order of token_at.
  __device__ __forceinline__ RegisterTile<E4M3, 16, kTokens> packed() const {
    return RegisterTile<E4M3, 16, kTokens>([&](int, int col) {
      Matrices block;
      TE_UNROLL
      for (int r = 0; r < 4; ++r) {
        const uint32_t* const two = &pairs[r % 2][col / 8 + r / 2 * 2];
        block.r[r] = __byte_perm(two[0], two[1], 0x6420);
      }
      return block;
    });
  }
};

// The output accumulator is kept in units of the latest V tile's scale.
class ScaledSoftmax {
 public:
  static constexpr int kLaneRows = Scores::kLaneRows;

  __device__ __forceinline__ void restart(const QueryScales& queries, int row, float scale_log2) {
    TE_UNROLL
    for (int i = 0; i < kLaneRows; ++i) {
      scales_[i] = queries.scales[row + Scores::row(i)] * (scale_log2 * kOctave);
      terms_[i] = queries.terms[row + Scores::row(i)] * scale_log2;
      maxima_[i] = -kFloatMax;
      sums_[i] = 0;
    }
    unit_ = least_unit_ = 0;
  }

  __device__ __forceinline__ UnpackedCodes to_probs(Scores& scores, KeyScales keys) {
    // A V tile of zeros has a tiny scale, in units of which the output would overflow.
    const float unit = keys.v < least_unit_ ? least_unit_ : keys.v;
    unit_change_ = unit_ * inverse_of_power(unit);
    unit_ = unit;
    least_unit_ = fmaxf(least_unit_, unit * 0x1p-40f);

    UnpackedCodes codes;
    TE_UNROLL
    for (int i = 0; i < kLaneRows; ++i) {
      // Rounding these two away from the scores keeps every code below 127, which is NaN.
      const float scale = at_least_normal(scales_[i] * keys.k);
      const float maximum = fmaxf(maxima_[i], __fmul_ru(quad_max(max_of(scores, i)), scale));
      const float offset = __fsub_rd(kMaxCode * kCode, maximum);
      decays_[i] = exp2_fast((maxima_[i] - maximum) * (1 / kOctave));
      maxima_[i] = maximum;
      TE_UNROLL
      for (int j = 0; j < Scores::kLaneCols; j += 2) {
        codes.pairs[i][j / 2] = ptx::to_positive_f16x2(fmaf(scores(i, j), scale, offset),
                                                       fmaf(scores(i, j + 1), scale, offset));
      }
    }
    return codes;
  }

  // After to_probs: the factor that rescales row i of the output so far.
  __device__ float factor(int i) const { return decays_[i] * unit_change_; }

  // These add a tile's row sum: that of the tile before the latest to_probs, or that of the last
  // tile.
  __device__ void add_earlier(int i, float sum) { sums_[i] = (sums_[i] + sum) * decays_[i]; }
  __device__ void add_last(int i, float sum) { sums_[i] += sum; }

  // As in OnlineSoftmax.
  __device__ float normalizer(int i) const {
    return sums_[i] == 0 ? 0 : __fdividef(unit_, sums_[i]);
  }
  __device__ float log_sum_exp(int i) const {
    return (maxima_[i] * (1 / kOctave) + __log2f(sums_[i] * (1 / E4M3::kMax)) + terms_[i]) * kLn2;
  }

 private:
  // Scores are scaled so that one code is FP16's smallest subnormal. Converting a score to FP16
  // then rounds it to a code.
  static constexpr float kCode = 0x1p-24f, kOctave = 8 * kCode, kMaxCode = 126;

  __device__ static float inverse_of_power(float power) {
    return float_of(0x7F000000u - bits_of(power));
  }

  // The maximum of the lane's row i. Four independent chains hide the latency, which the only other
  // warp on the scheduler could not.
  __device__ __forceinline__ static float max_of(Scores& scores, int i) {
    float maxima[4];
    TE_UNROLL
    for (int j = 0; j < Scores::kLaneCols; ++j) {
      maxima[j % 4] = j < 4 ? scores(i, j) : fmaxf(maxima[j % 4], scores(i, j));
    }
    return fmaxf(fmaxf(maxima[0], maxima[1]), fmaxf(maxima[2], maxima[3]));
  }

  float scales_[kLaneRows], terms_[kLaneRows];
  float maxima_[kLaneRows], decays_[kLaneRows], sums_[kLaneRows];
  float unit_, unit_change_, least_unit_;
};

}  // namespace te::attn::fp8
