// One wrapper per arithmetic or conversion instruction. Empty outside device code.
#pragma once

#include <cstdint>

#ifdef __CUDA_ARCH__

#define TE_HAS_FP8_CVT (__CUDA_ARCH__ >= 890)

// E2M1 and E8M0 conversions need a Blackwell target with the `a` or `f` suffix. CUDA 12.8 has only
// the per-chip macros.
#if __CUDA_ARCH__ >= 1000 &&                                                          \
    (defined(__CUDA_ARCH_FAMILY_SPECIFIC__) || defined(__CUDA_ARCH_FEAT_SM100_ALL) || \
     defined(__CUDA_ARCH_FEAT_SM101_ALL) || defined(__CUDA_ARCH_FEAT_SM120_ALL))
#define TE_HAS_FP4_CVT 1
#else
#define TE_HAS_FP4_CVT 0
#endif

namespace te::ptx {

__device__ __forceinline__ float max_nan(float a, float b) {
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

__device__ __forceinline__ float exp2_approx(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

__device__ __forceinline__ float reciprocal_approx(float x) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// Each pair conversion puts `low` in the low bits.

__device__ __forceinline__ uint32_t to_bf16x2(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
}

__device__ __forceinline__ uint32_t to_f16x2(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
}

__device__ __forceinline__ float from_f16(uint16_t half) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
  return value;
}

#if TE_HAS_FP8_CVT
__device__ __forceinline__ uint16_t to_e4m3x2(float low, float high) {
  uint16_t pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(low), "f"(high));
  return pair;
}

__device__ __forceinline__ uint16_t to_e5m2x2(float low, float high) {
  uint16_t pair;
  asm("cvt.rn.satfinite.e5m2x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(low), "f"(high));
  return pair;
}

__device__ __forceinline__ uint32_t e4m3x2_to_f16x2(uint16_t codes) {
  uint32_t pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(codes));
  return pair;
}
#endif

#if TE_HAS_FP4_CVT
// Eight values to one word, values[0] in the lowest nibble.
__device__ __forceinline__ uint32_t to_e2m1x8(const float* values) {
  uint32_t word;
  asm("{\n"
      ".reg .b8 b0, b1, b2, b3;\n"
      "cvt.rn.satfinite.e2m1x2.f32 b0, %2, %1;\n"
      "cvt.rn.satfinite.e2m1x2.f32 b1, %4, %3;\n"
      "cvt.rn.satfinite.e2m1x2.f32 b2, %6, %5;\n"
      "cvt.rn.satfinite.e2m1x2.f32 b3, %8, %7;\n"
      "mov.b32 %0, {b0, b1, b2, b3};\n"
      "}"
      : "=r"(word)
      : "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]), "f"(values[4]),
        "f"(values[5]), "f"(values[6]), "f"(values[7]));
  return word;
}

__device__ __forceinline__ uint8_t to_e8m0_up(float value) {
  uint16_t pair;
  asm("cvt.rp.satfinite.ue8m0x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(value));
  return static_cast<uint8_t>(pair);
}
#endif

}  // namespace te::ptx

#else
#define TE_HAS_FP8_CVT 0
#define TE_HAS_FP4_CVT 0
#endif
