// Masking and the online softmax, in base 2, on a warp's scores.
#pragma once

#include "fused_attn/blocks.h"
#include "fused_attn/fragments.cuh"

namespace te::attn {

constexpr float kLog2E = 1.44269504089f, kLn2 = 0.69314718056f;

__device__ __forceinline__ float minus_infinity() { return -float_of(kInfinityBits); }

__device__ __forceinline__ float exp2_fast(float value) {
#ifdef __CUDA_ARCH__
  return ptx::exp2_approx(value);
#else
  return exp2f(value);
#endif
}

// Sets the hidden scores of the block at (row, col) to -infinity.
template <int kRows, int kCols>
__device__ __forceinline__ void apply_mask(Sums<kRows, kCols>& scores, const Mask& mask, int row,
                                           int col) {
  // Measured from the lane's first column, each column is a constant.
  const int origin = col + scores.col(0);
  TE_UNROLL
  for (int i = 0; i < scores.kLaneRows; ++i) {
    const Range seen = mask.seen_by_any(row + scores.row(i), 1);
    const int begin = seen.begin - origin, end = seen.end - origin;
    TE_UNROLL
    for (int j = 0; j < scores.kLaneCols; ++j) {
      const int offset = 8 * (j / 2) + j % 2;
      if (offset < begin || offset >= end) scores(i, j) = minus_infinity();
    }
  }
}

// Also hides what a pattern of BlockLists hides. (row, col) is the scores' place within it.
template <int kRows, int kCols>
__device__ __forceinline__ void apply_pattern(Sums<kRows, kCols>& scores, const Pattern& pattern,
                                              int row, int col) {
  static_assert(kCols % 32 == 0);
  TE_UNROLL
  for (int i = 0; i < scores.kLaneRows; ++i) {
    TE_UNROLL
    for (int word = 0; word < kCols / 32; ++word) {
      const uint32_t bits = pattern.rows[row + scores.row(i)][col / 32 + word] >> scores.col(0);
      TE_UNROLL
      for (int j = 0; j < 8; ++j) {
        if (!(bits >> (8 * (j / 2) + j % 2) & 1)) scores(i, 8 * word + j) = minus_infinity();
      }
    }
  }
}

// The largest of the lane's scores in each row.
template <int kRows, int kCols>
__device__ __forceinline__ void find_tops(Sums<kRows, kCols>& scores, float (&top)[kRows / 8]) {
  scores.for_each([&](float score, int i, int j) { top[i] = j ? fmaxf(top[i], score) : score; });
}

// The weights are exp2(score * scale - base). A row's base follows its maximum only once that is
// kLag ahead, so most tiles need neither shuffles nor a rescaling of the output. The usual lag
// allows weights up to 256, far inside FP16. If kWhole, the bases are whole numbers.
template <int kRows, int kLag = 8, bool kWhole = false>
class OnlineSoftmax {
 public:
  static constexpr int kLaneRows = kRows / 8;

  __device__ explicit OnlineSoftmax(float scale_log2) : scale_(scale_log2) {
    TE_UNROLL
    for (int i = 0; i < kLaneRows; ++i) {
      base_[i] = -kFloatMax;  // finite, so that a hidden row gives no NaN
      sum_[i] = 0;
    }
  }

  // Forgets the sums, and takes the bases from these scores.
  template <int kKeys>
  __device__ __forceinline__ void restart(Sums<kRows, kKeys>& scores) {
    float top[kLaneRows];
    find_tops(scores, top);
    TE_UNROLL
    for (int i = 0; i < kLaneRows; ++i) {
      base_[i] = fmaxf(quad_max(top[i]) * scale_, -kFloatMax);
      sum_[i] = 0;
    }
  }

  // Whether any of the warp's weights since `earlier` may be too large for T.
  template <class T>
  __device__ __forceinline__ bool outgrew(const OnlineSoftmax& earlier) const {
    constexpr float kLargest = std::is_same_v<T, F16> ? 0x1p15f : 0x1p30f;
    bool large = false;
    TE_UNROLL
    for (int i = 0; i < kLaneRows; ++i) large |= sum_[i] - earlier.sum_[i] > kLargest;
    return __any_sync(kWholeWarp, large);
  }

  // Raises the bases that these scores need raised, and keeps `out` on them.
  template <int kKeys, int kWidth>
  __device__ __forceinline__ void rebase(Sums<kRows, kKeys>& scores, Sums<kRows, kWidth>& out) {
    float top[kLaneRows];
    find_tops(scores, top);
    rebase(top, out);
  }

  // The same, given the largest of the lane's scores in each row.
  template <int kWidth>
  __device__ __forceinline__ void rebase(const float (&top)[kRows / 8], Sums<kRows, kWidth>& out) {
    bool behind = false;
    TE_UNROLL
    for (int i = 0; i < kLaneRows; ++i) behind |= is_behind(i, top[i]);

    if (__any_sync(kWholeWarp, behind)) {
      float factor[kLaneRows];
      TE_UNROLL
      for (int i = 0; i < kLaneRows; ++i) {
        // Each row decides alone, so its bits do not depend on the rows beside it.
        const float row_top = quad_max(top[i]);
        const float raised = kWhole ? ceilf(row_top * scale_) : row_top * scale_;
        const float base = is_behind(i, row_top) ? raised : base_[i];
        factor[i] = exp2_fast(base_[i] - base);
        sum_[i] *= factor[i];
        base_[i] = base;
      }
      out.for_each([&](float& value, int i, int) { value *= factor[i]; });
    }
  }

  // Then turns the scores into weights.
  template <int kKeys>
  __device__ __forceinline__ void weigh(Sums<kRows, kKeys>& scores) {
    scores.for_each([&](float& score, int i, int) {
      score = weight(i, score);
      add(i, score);
    });
  }

  __device__ float scale() const { return scale_; }
  __device__ float weight(int i, float score) const {
    return exp2_fast(fmaf(score, scale_, -base_[i]));
  }
  __device__ void add(int i, float weights) { sum_[i] += weights; }

  // As if all of row i's scores so far had been higher by `term`.
  __device__ void shift(int i, float term) { base_[i] = fmaf(term, scale_, base_[i]); }

  // Call this once after the last tile, and before the two below.
  __device__ __forceinline__ void finish() {
    TE_UNROLL
    for (int i = 0; i < kLaneRows; ++i) sum_[i] = quad_sum(sum_[i]);
  }

  __device__ float normalizer(int i) const { return sum_[i] == 0 ? 0 : __fdividef(1, sum_[i]); }
  __device__ float log_sum_exp(int i) const { return (base_[i] + __log2f(sum_[i])) * kLn2; }

 private:
  __device__ bool is_behind(int i, float top) const { return fmaf(top, scale_, -base_[i]) > kLag; }

  float scale_, base_[kLaneRows], sum_[kLaneRows];
};

}  // namespace te::attn
