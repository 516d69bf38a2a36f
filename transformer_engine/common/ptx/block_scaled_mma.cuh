// SM120's block-scaled MMA, and a software twin with the same operands for other GPUs.
//
// With g = lane / 4 and t = lane % 4, nibble e of register r holds, of
//   a: row g + 8 (r % 2), at k = 32 (r / 2) + 8t + e
//   b: column g, at k = 32r + 8t + e
// Byte j of a scale register applies to k from 16j to 16j + 15. The scales of row g + 8t are read
// from the lanes with t < 2, and those of column g from the lane with t = 0.
#pragma once

#include "ptx/math.h"
#include "ptx/mma.cuh"

namespace te::ptx {

#if TE_HAS_FP4_CVT && __CUDA_ARCH__ / 100 == 12

// d[16, 8] += a[16, 64] b[64, 8], of E2M1 values with E4M3 scales.
__device__ __forceinline__ void mma_nvfp4(float (&d)[4], const Matrices& a, uint32_t b0,
                                          uint32_t b1, uint32_t a_scales, uint32_t b_scales) {
  asm("mma.sync.aligned.m16n8k64.row.col.kind::mxf4nvf4.block_scale.scale_vec::4X"
      ".f32.e2m1.e2m1.f32.ue4m3"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3}, %10, {0, 0}, %11, {0, 0};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a.r[0]), "r"(a.r[1]), "r"(a.r[2]), "r"(a.r[3]), "r"(b0), "r"(b1), "r"(a_scales),
        "r"(b_scales));
}

#else

namespace twin {

__device__ __forceinline__ uint32_t multiply_f16x2(uint32_t a, uint32_t b) {
  uint32_t product;
  asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(product) : "r"(a), "r"(b));
  return product;
}

// Returns nibbles e and e + 4, each times byte `block` of `scales`, as two exact FP16 values.
__device__ __forceinline__ uint32_t decode(uint32_t codes, int e, uint32_t scales, int block) {
  const uint32_t pair = codes >> 4 * e;
  // At the bottom of FP16's exponent, a code is its value times 2^-14.
  const uint32_t small = (pair & 0x00070007u) << 9 | (pair & 0x00080008u) << 12;
  uint32_t scale = 0;
#if TE_HAS_FP8_CVT
  scale = e4m3x2_to_f16x2((scales >> 8 * block & 0x7Fu) * 0x0101u);
#endif
  return multiply_f16x2(multiply_f16x2(small, 0x74007400u), scale);
}

// Not inlined: a kernel holds 64 of these, and each is over 100 instructions.
inline __device__ __noinline__ float4 multiply_add(float4 c, Matrices a, uint32_t b0, uint32_t b1,
                                                   uint32_t a_scales, uint32_t b_scales) {
  const int lane = read_lane(), quad = lane & ~3;
  const uint32_t upper = __shfl_sync(~0u, a_scales, quad);
  const uint32_t lower = __shfl_sync(~0u, a_scales, quad + 1);
  const uint32_t column = __shfl_sync(~0u, b_scales, quad);
  float d[4] = {c.x, c.y, c.z, c.w};
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int block = 2 * half + lane % 4 / 2;
    const uint32_t top = a.r[2 * half], bottom = a.r[2 * half + 1], b = half ? b1 : b0;
#pragma unroll
    for (int e = 0; e < 4; e += 2) {
      const Matrices left{decode(top, e, upper, block), decode(bottom, e, lower, block),
                          decode(top, e + 1, upper, block), decode(bottom, e + 1, lower, block)};
      mma_f16(d, left, decode(b, e, column, block), decode(b, e + 1, column, block));
    }
  }
  return {d[0], d[1], d[2], d[3]};
}

}  // namespace twin

__device__ __forceinline__ void mma_nvfp4(float (&d)[4], const Matrices& a, uint32_t b0,
                                          uint32_t b1, uint32_t a_scales, uint32_t b_scales) {
  const float4 sums = twin::multiply_add({d[0], d[1], d[2], d[3]}, a, b0, b1, a_scales, b_scales);
  d[0] = sums.x, d[1] = sums.y, d[2] = sums.z, d[3] = sums.w;
}

#endif

}  // namespace te::ptx
