// NVFP4's 16-point random Hadamard transform: T[i][j] = d[i] * (-1)^popcount(i & j) / 4.
// Sums follow one fixed butterfly, so that every device rounds them alike.
#pragma once

#include "formats/high_precision.h"

namespace te {
namespace hadamard_detail {

TE_HOST_DEVICE void apply_signs_and_scale(float (&v)[16]) {
  constexpr uint32_t kNegative = 0xD7E8;  // bit i is set where d[i] = -1
  TE_UNROLL
  for (int i = 0; i < 16; ++i) v[i] = multiply(v[i], kNegative >> i & 1 ? -0.25f : 0.25f);
}

// Sums and differences of neighbours. Four of these are the butterflies of spans 1, 2, 4 and 8, and
// leave the results in order; each is the same shuffle, which vectorizes.
TE_HOST_DEVICE void butterfly(float (&v)[16]) {
  float next[16];
  TE_EACH_LANE
  for (int i = 0; i < 8; ++i) {
    next[i] = v[2 * i] + v[2 * i + 1];
    next[i + 8] = v[2 * i] - v[2 * i + 1];
  }
  TE_UNROLL
  for (int i = 0; i < 16; ++i) v[i] = next[i];
}

TE_HOST_DEVICE void butterflies(float (&v)[16]) {
#ifdef __CUDA_ARCH__
  v[0] += 0.f;  // every sum starts from v[0], so none can end as -0
#else
  for (float& value : v) value += 0.f;  // the same, without a scalar store among the vectors
#endif
  TE_UNROLL
  for (int stage = 0; stage < 4; ++stage) butterfly(v);
}

}  // namespace hadamard_detail

// v T, in FP32.
TE_HOST_DEVICE void hadamard_unrounded(float (&v)[16]) {
  hadamard_detail::apply_signs_and_scale(v);
  hadamard_detail::butterflies(v);
}

// v T, rounded to BF16 as the format requires.
TE_HOST_DEVICE void hadamard(float (&v)[16]) {
  hadamard_unrounded(v);
  widen_words<BF16>(narrow_words<BF16>(v), v);
}

TE_HOST_DEVICE void inverse_hadamard(float (&v)[16]) {
  hadamard_detail::butterflies(v);
  hadamard_detail::apply_signs_and_scale(v);
}

}  // namespace te
