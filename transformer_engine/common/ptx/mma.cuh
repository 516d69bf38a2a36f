// The warp-wide 16-bit matrix product, and the moves between its registers and shared memory.
#pragma once

#include <cstdint>

namespace te::ptx {

// Unlike threadIdx, this is read where it stands: what follows from it is not hoisted out of loops.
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

// A pair for a left operand, with negative values as 0. `low` is in the low bits.
__device__ __forceinline__ uint32_t to_positive_f16x2(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.relu.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
}

// In these, lane 8i + j gives the shared address of row j of matrix i.

__device__ __forceinline__ Matrices load_matrices(uint32_t row) {
  Matrices m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m.r[0]), "=r"(m.r[1]), "=r"(m.r[2]), "=r"(m.r[3])
               : "r"(row));
  return m;
}

__device__ __forceinline__ Matrices load_matrices_transposed(uint32_t row) {
  Matrices m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m.r[0]), "=r"(m.r[1]), "=r"(m.r[2]), "=r"(m.r[3])
               : "r"(row));
  return m;
}

__device__ __forceinline__ uint32_t transpose_matrix(uint32_t matrix) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(matrix));
  return matrix;
}

// SM90 and later.
__device__ __forceinline__ void store_matrices(uint32_t row, const Matrices& m) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
               "r"(m.r[0]), "r"(m.r[1]), "r"(m.r[2]), "r"(m.r[3])
               : "memory");
}

}  // namespace te::ptx
