// E2M1: codes 0 to 7 are 0, 0.5, 1, 1.5, 2, 3, 4 and 6; bit 3 is the sign. Eight codes fill a word,
// the first in the lowest nibble. Encoding saturates and turns NaN into +6.
//
// As a function of the magnitude a, the code is three ramps: slope 2 up to 2, slope 1 up to 4 and
// slope 1/2 up to 6. Each ramp is one exact operation, at most one is partway, and adding them to a
// large anchor does the rounding. On a GPU these are multiply-adds with a free clamp, which run at
// twice the rate of minima and of integer operations.
#pragma once

#include <algorithm>

#include "formats/high_precision.h"

namespace te {

constexpr float kE2M1Max = 6.f;

// Clamps to [0, 1]; NaN gives 0.
TE_HOST_DEVICE float saturate(float value) {
#ifdef __CUDA_ARCH__
  return __saturatef(value);
#else
  return at_most(value > 0.f ? value : 0.f, 1.f);
#endif
}

// Computes 2 * value + addend as one FMA. From plain C++, nvcc makes two additions.
TE_HOST_DEVICE float twice_plus(float value, float addend) {
#ifdef __CUDA_ARCH__
  return __fmaf_rn(value, 2.f, addend);
#else
  return value * 2.f + addend;
#endif
}

// Only the sign bits of eight codes.
TE_HOST_DEVICE uint32_t e2m1_signs(const float* values) {
  uint32_t signs = 0;
#ifdef __CUDA_ARCH__
  // A NaN has no sign to strip here: the values come from multiplications, whose NaNs are positive
  // on a GPU.
  TE_UNROLL
  for (int i = 7; i >= 0; --i) signs = __funnelshift_l(bits_of(values[i]), signs, 4);
#else
  TE_EACH_LANE
  for (int i = 0; i < 8; ++i) {
    signs |= (values[i] != values[i] ? 0 : bits_of(values[i]) >> 28) << 4 * i;
  }
#endif
  return signs & 0x88888888u;
}

// Nearest, ties to even.
TE_HOST_DEVICE uint32_t encode_e2m1(const float* values) {
#if TE_HAS_FP4_CVT
  return ptx::to_e2m1x8(values);
#else
  constexpr float kAnchor = 0x1p23f + 4.f;  // even, for ties; beside it, FP32's last place is 1
  uint32_t word = 0;
  TE_EACH_LANE
  for (int i = 0; i < 8; ++i) {
    // The upper ramps count down, so that NaN ends at the top. The last is a step after 5.
    const float a = fabsf(values[i]);
    float sum = twice_plus(at_most(a, 2.f), kAnchor);
    sum = twice_plus(-saturate(2.f - a * 0.5f), sum);
    sum -= saturate((5.f * 0x1p21f + 1.f) - a * 0x1p21f);
    word += bits_of(sum) << 4 * i;
  }
  return (word - bits_of(kAnchor - 3.f) * 0x11111111u) | e2m1_signs(values);
#endif
}

// Rounds value i up with the probability of its distance from the code below, to within 1/256,
// using byte i of `random`.
TE_HOST_DEVICE uint32_t encode_e2m1_stochastic(const float* values, const uint32_t* random) {
  // Each sum holds the code in bits 8 to 10 and its fraction below.
#ifdef __CUDA_ARCH__
  constexpr float kAnchor = 0x1p15f + 3.f;  // beside it, FP32's last place is 1/256
  uint32_t sums[8];
  TE_UNROLL
  for (int i = 0; i < 8; ++i) {
    const float a = fabsf(values[i]);
    float sum = __fmaf_rz(at_most(a, 2.f), 2.f, kAnchor);
    sum = __fmaf_rz(saturate(2.f - a * 0.5f), -2.f, sum);
    sum = __fsub_rz(sum, saturate(3.f - a * 0.5f));
    sums[i] = __dp4a(random[i / 4], 1u << 8 * (i % 4), bits_of(sum));
  }
  const auto second_bytes = [&](int first) {
    return __byte_perm(__byte_perm(sums[first], sums[first + 2], 0x51),
                       __byte_perm(sums[first + 4], sums[first + 6], 0x51), 0x5410);
  };
  const uint32_t word = second_bytes(0) + 16 * second_bytes(1);
#else
  int32_t bytes[8];
  for (int i = 0; i < 8; ++i) bytes[i] = reinterpret_cast<const uint8_t*>(random)[i];
  uint32_t word = 0;
  TE_EACH_LANE
  for (int i = 0; i < 8; ++i) {
    const int32_t fixed = static_cast<int32_t>(at_most(fabsf(values[i]), kE2M1Max) * 512.f);
    const int32_t code = std::min(fixed, std::min((fixed >> 1) + 512, (fixed >> 2) + 1024));
    word |= static_cast<uint32_t>(code + bytes[i]) >> 8 << 4 * i;
  }
#endif
  return word | e2m1_signs(values);
}

// The first N codes of a word.
template <int N>
TE_HOST_DEVICE void decode_e2m1(uint32_t word, float* values) {
#ifdef __CUDA_ARCH__
  // Moved to the top of FP32's mantissa and the bottom of its exponent, a code is its value times
  // 2^-126, subnormal included. A CPU would take a slow path here.
  TE_UNROLL
  for (int i = 0; i < N; ++i) {
    const int32_t spread = static_cast<int32_t>(word << (28 - 4 * i)) >> 6;
    values[i] = multiply(float_of(spread & 0x81C00000u), 0x1p126f);
  }
#else
  static constexpr float kValues[16] = {0.f,  0.5f,  1.f,  1.5f,  2.f,  3.f,  4.f,  6.f,
                                        -0.f, -0.5f, -1.f, -1.5f, -2.f, -3.f, -4.f, -6.f};
  for (int i = 0; i < N; ++i) values[i] = kValues[word >> 4 * i & 15];
#endif
}

}  // namespace te
