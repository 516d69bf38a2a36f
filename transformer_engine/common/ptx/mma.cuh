// The warp-level 16-bit MMA (mma.sync), and the moves between its fragments and shared memory.
#pragma once

#include <cstdint>

namespace te::ptx {

// Reads the lane index at this point of the program. Unlike with threadIdx, the compiler cannot
// hoist what is computed from it out of a loop, where it would occupy registers.
__device__ __forceinline__ int read_lane() {
  int lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  __builtin_assume(lane >= 0 && lane < 32);
  return lane;
}

// Four 8x8 matrices of 16-bit values. Of each, lane 4g + t holds row g, columns 2t and 2t + 1.
struct Matrices {
  uint32_t r[4];
};

// d[16, 8] += a[16, 16] b[16, 8]
__device__ __forceinline__ void mma_bf16(float (&d)[4], const Matrices& a, uint32_t b0,
                                         uint32_t b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a.r[0]), "r"(a.r[1]), "r"(a.r[2]), "r"(a.r[3]), "r"(b0), "r"(b1));
}

__device__ __forceinline__ void mma_f16(float (&d)[4], const Matrices& a, uint32_t b0,
                                        uint32_t b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a.r[0]), "r"(a.r[1]), "r"(a.r[2]), "r"(a.r[3]), "r"(b0), "r"(b1));
}

// Converts two values to FP16, with negative values as 0. `low` goes into the low half.
__device__ __forceinline__ uint32_t to_positive_f16x2(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.relu.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
}

// In ldmatrix and stmatrix, lane 8i + j gives the shared address of row j of matrix i.

__device__ __forceinline__ Matrices ldmatrix(uint32_t row) {
  Matrices m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m.r[0]), "=r"(m.r[1]), "=r"(m.r[2]), "=r"(m.r[3])
               : "r"(row));
  return m;
}

__device__ __forceinline__ Matrices ldmatrix_transposed(uint32_t row) {
  Matrices m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m.r[0]), "=r"(m.r[1]), "=r"(m.r[2]), "=r"(m.r[3])
               : "r"(row));
  return m;
}

__device__ __forceinline__ uint32_t movmatrix(uint32_t matrix) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(matrix));
  return matrix;
}

// SM90 and later.
__device__ __forceinline__ void stmatrix(uint32_t row, const Matrices& m) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
               "r"(m.r[0]), "r"(m.r[1]), "r"(m.r[2]), "r"(m.r[3])
               : "memory");
}

}  // namespace te::ptx
