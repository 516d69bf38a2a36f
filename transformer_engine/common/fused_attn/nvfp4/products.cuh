// A warp's block-scaled products, and the rounding of its weights.
#pragma once

#include "cast/nvfp4.h"
#include "fused_attn/nvfp4/tiles.h"
#include "fused_attn/softmax.cuh"
#include "ptx/block_scaled_mma.cuh"
#include "ptx/sync.cuh"

namespace te::attn::nvfp4 {

constexpr int kWarpRows = 32;

// With whole bases, a scale rounds alike whatever the order of the tiles. A short lag leaves E4M3's
// range to the small weights.
using Softmax = OnlineSoftmax<kWarpRows, 1, true>;
constexpr float kUnitScale = E4M3::kMax / 2;  // of a strip of weights whose largest is 1

// 16 lines of an operand, for one depth of the instruction.
struct LeftCodes {
  Matrices codes;
  uint32_t scales;
};

struct RightCodes {
  Matrices codes;
  uint32_t scales[2];
};

__device__ __forceinline__ Matrices load_codes(const Panel& panel, int first, LanePlace place) {
  return ptx::load_matrices(ptx::shared_address(panel.codes[place.half][first + place.line]));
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
__device__ __forceinline__ void add_block(Sums<kRows, kCols>& sums, int row, int col,
                                          const LeftCodes& left, const RightCodes& right) {
  TE_UNROLL
  for (int n = 0; n < 2; ++n) {
    ptx::mma_nvfp4(sums.blocks[row / 16][col / 8 + n], left.codes, right.codes.r[2 * n],
                   right.codes.r[2 * n + 1], left.scales, right.scales[n]);
  }
}

// 16 rows of P. Lanes 0 and 1 of a quad know the strips 0 and 2 of its two rows, a row each, and
// lanes 2 and 3 the other strips.
struct Weights {
  Matrices codes;
  float largest[2];

  // A strip's scale is its largest weight times `unit`.
  __device__ __forceinline__ LeftCodes scaled(float unit) const {
    const float scales[4] = {largest[0] * unit, largest[1] * unit};
    const uint32_t own = encode_fp8<E4M3>(scales).at[0];
    return {codes, __byte_perm(own, __shfl_xor_sync(kWholeWarp, own, 2), 0x5140)};
  }
};

// Turns a tile's scores into weights in NVFP4. Each half of a lane's row is half of a strip, whose
// other half is in the next lane.
class WeightRounding {
 public:
  using Scores = Sums<kWarpRows, kTokens>;
  static constexpr int kLaneRows = Scores::kLaneRows;

  __device__ __forceinline__ explicit WeightRounding(Scores& scores) : scores_(scores) {
    scores.for_each([&](float score, int i, int j) {
      tops_[i][j / 8] = j % 8 ? fmaxf(tops_[i][j / 8], score) : score;
    });
  }

  template <int kWidth>
  __device__ __forceinline__ void rebase(Softmax& softmax, Sums<kWarpRows, kWidth>& out) const {
    float top[kLaneRows];
    TE_UNROLL
    for (int i = 0; i < kLaneRows; ++i) top[i] = fmaxf(tops_[i][0], tops_[i][1]);
    softmax.rebase(top, out);
  }

  // The 16 rows from `row`. The exponentials come out as E2M1 wants them, with each strip's largest
  // at 6, so no value needs scaling. The softmax's sums take the unrounded weights.
  __device__ __forceinline__ Weights weigh(int row, Softmax& softmax) const {
    constexpr float kLog2Of6 = 2.58496250072f;
    Weights weights;
    TE_UNROLL
    for (int i = row / 8; i < row / 8 + 2; ++i) {
      float mass = 0;
      TE_UNROLL
      for (int half = 0; half < 2; ++half) {
        const float top = fmaxf(tops_[i][half], __shfl_xor_sync(kWholeWarp, tops_[i][half], 1));
        // Finite, so that a hidden strip gives no NaN.
        const float offset = fminf(fmaf(top, -softmax.scale(), kLog2Of6), kFloatMax);
        float values[8], sum = 0;
        TE_UNROLL
        for (int e = 0; e < 8; ++e) {
          values[e] = exp2_fast(fmaf(scores_(i, 8 * half + e), softmax.scale(), offset));
          sum = e ? sum + values[e] : values[e];
        }
        weights.codes.r[i % 2 + 2 * half] = encode_e2m1(values);
        const float largest = softmax.weight(i, top);
        if (i % 2 == 0 || lane_index() % 2) weights.largest[half] = largest;
        mass = fmaf(largest, sum, mass);
      }
      softmax.add(i, mass * (1 / kE2M1Max));
    }
    return weights;
  }

 private:
  Scores& scores_;
  float tops_[kLaneRows][2];
};

}  // namespace te::attn::nvfp4
