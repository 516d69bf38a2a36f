// A warp's block-scaled MMAs, and the quantization of its probabilities to NVFP4.
#pragma once

#include "cast/nvfp4.h"
#include "fused_attn/nvfp4/tiles.h"
#include "fused_attn/softmax.cuh"
#include "ptx/block_scaled_mma.cuh"
#include "ptx/sync.cuh"

namespace te::attn::nvfp4 {

constexpr int kWarpRows = 32;

// With integer bases, a block scale rounds the same way in any order of the tiles. A short lag
// leaves most of E4M3's range for the scales of small probabilities.
using Softmax = OnlineSoftmax<kWarpRows, 1, true>;
constexpr float kUnitScale = E4M3::kMax / 2;  // of a strip whose largest probability is 1

// The codes and scales of 16 lines of operand A (left) or B (right), for one instruction's K.
struct LeftCodes {
  Matrices codes;
  uint32_t scales;
};

struct RightCodes {
  Matrices codes;
  uint32_t scales[2];
};

__device__ __forceinline__ Matrices load_codes(const Panel& panel, int first, LanePlace place) {
  return ptx::ldmatrix(ptx::shared_address(panel.codes[place.half][first + place.line]));
}

__device__ __forceinline__ uint32_t load_scales(const Panel& panel, int first, LanePlace place) {
  return *reinterpret_cast<const uint32_t*>(panel.scales[first + place.scale_line]);
}

__device__ __forceinline__ LeftCodes load_left(const Panel& panel, int first) {
  const LanePlace place = left_place(lane_index());
  return {load_codes(panel, first, place), load_scales(panel, first, place)};
}

__device__ __forceinline__ RightCodes load_right(const Panel& panel, int first) {
  const LanePlace place = right_place(lane_index());
  return {load_codes(panel, first, place),
          {load_scales(panel, first, place), load_scales(panel, first + 8, place)}};
}

// Adds left right^T to the 16x16 block at (row, col).
template <int kRows, int kCols>
__device__ __forceinline__ void add_block(Accumulator<kRows, kCols>& accumulator, int row, int col,
                                          const LeftCodes& left, const RightCodes& right) {
  TE_UNROLL
  for (int n = 0; n < 2; ++n) {
    ptx::mma_nvfp4(accumulator.blocks[row / 16][col / 8 + n], left.codes, right.codes.r[2 * n],
                   right.codes.r[2 * n + 1], left.scales, right.scales[n]);
  }
}

// 16 rows of P in NVFP4. A row has four strips. Lanes 0 and 1 of a quad hold the largest
// probabilities of strips 0 and 2, each for one of the quad's two rows. Lanes 2 and 3 hold those of
// strips 1 and 3.
struct QuantizedProbs {
  Matrices codes;
  float largest[2];

  // Adds the block scales: each strip's largest probability times `unit`.
  __device__ __forceinline__ LeftCodes scaled(float unit) const {
    const float scales[4] = {largest[0] * unit, largest[1] * unit};
    const uint32_t own = encode_fp8<E4M3>(scales).at[0];
    return {codes, __byte_perm(own, __shfl_xor_sync(kWholeWarp, own, 2), 0x5140)};
  }
};

// PingPong a tile's scores into NVFP4 probabilities. Each half of a lane's row is half of a strip
// of 16, whose other half is in the neighbouring lane.
class ProbQuantizer {
 public:
  using Scores = Accumulator<kWarpRows, kTokens>;
  static constexpr int kLaneRows = Scores::kLaneRows;

  __device__ __forceinline__ explicit ProbQuantizer(Scores& scores) : scores_(scores) {
    scores.for_each([&](float score, int i, int j) {
      maxima_[i][j / 8] = j % 8 ? fmaxf(maxima_[i][j / 8], score) : score;
    });
  }

  template <int kWidth>
  __device__ __forceinline__ void rebase(Softmax& softmax,
                                         Accumulator<kWarpRows, kWidth>& out) const {
    float maximum[kLaneRows];
    TE_UNROLL
    for (int i = 0; i < kLaneRows; ++i) maximum[i] = fmaxf(maxima_[i][0], maxima_[i][1]);
    softmax.rebase(maximum, out);
  }

  // Quantizes the 16 rows from `row`. The exponents are offset so that each strip's largest value
  // is 6, E2M1's maximum, which saves scaling the values. The softmax sums the unrounded
  // probabilities.
  __device__ __forceinline__ QuantizedProbs to_probs(int row, Softmax& softmax) const {
    constexpr float kLog2Of6 = 2.58496250072f;
    QuantizedProbs probs;
    TE_UNROLL
    for (int i = row / 8; i < row / 8 + 2; ++i) {
      float mass = 0;
      TE_UNROLL
      for (int half = 0; half < 2; ++half) {
        const float maximum =
            fmaxf(maxima_[i][half], __shfl_xor_sync(kWholeWarp, maxima_[i][half], 1));
        // Finite, so that a hidden strip gives no NaN.
        const float offset = fminf(fmaf(maximum, -softmax.scale(), kLog2Of6), kFloatMax);
        float values[8], sum = 0;
        TE_UNROLL
        for (int e = 0; e < 8; ++e) {
          values[e] = exp2_fast(fmaf(scores_(i, 8 * half + e), softmax.scale(), offset));
          sum = e ? sum + values[e] : values[e];
        }
        probs.codes.r[i % 2 + 2 * half] = encode_e2m1(values);
        const float largest = softmax.prob(i, maximum);
        if (i % 2 == 0 || lane_index() % 2) probs.largest[half] = largest;
        mass = fmaf(largest, sum, mass);
      }
      softmax.add(i, mass * (1 / kE2M1Max));
    }
    return probs;
  }

 private:
  Scores& scores_;
  float maxima_[kLaneRows][2];
};

}  // namespace te::attn::nvfp4
