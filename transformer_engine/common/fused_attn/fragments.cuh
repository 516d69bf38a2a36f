// Matrices that are spread over a warp's registers.
#pragma once

#include <transformer_engine/fused_attn.h>

#include "formats/wide.h"
#include "fused_attn/schedule.h"
#include "ptx/mma.cuh"

namespace te::attn {

using ptx::Matrices;

constexpr unsigned kWholeWarp = 0xFFFFFFFFu;

__device__ __forceinline__ int lane_index() { return threadIdx.x % 32; }

// The shuffle tells the compiler that all lanes agree, so it can use the uniform registers.
__device__ __forceinline__ int uniform(int value) { return __shfl_sync(kWholeWarp, value, 0); }
__device__ __forceinline__ Range uniform(Range range) {
  return {uniform(range.begin), uniform(range.end)};
}

// The four lanes of a quad hold the same rows.
__device__ __forceinline__ float quad_max(float value) {
  value = fmaxf(value, __shfl_xor_sync(kWholeWarp, value, 1));
  return fmaxf(value, __shfl_xor_sync(kWholeWarp, value, 2));
}

__device__ __forceinline__ float quad_sum(float value) {
  value += __shfl_xor_sync(kWholeWarp, value, 1);
  return value + __shfl_xor_sync(kWholeWarp, value, 2);
}

// Word j of lane t becomes word t of lane j.
__device__ __forceinline__ void quad_transpose(uint32_t (&words)[4]) {
  TE_UNROLL
  for (int bit = 1; bit <= 2; ++bit) {
    const bool upper = lane_index() & bit;
    TE_UNROLL
    for (int j = 0; j < 4; ++j) {
      if (j & bit) continue;
      const uint32_t got = __shfl_xor_sync(kWholeWarp, upper ? words[j] : words[j | bit], bit);
      words[j] = upper ? got : words[j];
      words[j | bit] = upper ? words[j | bit] : got;
    }
  }
}

template <class T>
__device__ __forceinline__ uint32_t pack(float low, float high) {
#ifdef __CUDA_ARCH__
  return std::is_same_v<T, BF16> ? ptx::to_bf16x2(low, high) : ptx::to_f16x2(low, high);
#else
  return narrow<T>(low).bits | uint32_t{narrow<T>(high).bits} << 16;
#endif
}

template <class T>
__device__ __forceinline__ float2 unpack(uint32_t pair) {
  if (std::is_same_v<T, BF16>) return {float_of(pair << 16), float_of(pair & 0xFFFF0000u)};
  return {widen(T{static_cast<uint16_t>(pair)}), widen(T{static_cast<uint16_t>(pair >> 16)})};
}

template <class T>
__device__ __forceinline__ void mma(float (&d)[4], const Matrices& a, uint32_t b0, uint32_t b1) {
  std::is_same_v<T, BF16> ? ptx::mma_bf16(d, a, b0, b1) : ptx::mma_f16(d, a, b0, b1);
}

// FP32 results of the matrix instruction. Lane 4g + t holds the rows 8i + g and the columns
// 8(j / 2) + 2t + j % 2, as (i, j).
template <int kRows, int kCols>
struct Sums {
  static_assert(kRows % 16 == 0 && kCols % 16 == 0);
  static constexpr int kLaneRows = kRows / 8, kLaneCols = kCols / 4;

  float blocks[kRows / 16][kCols / 8][4];

  __device__ float& operator()(int i, int j) { return blocks[i / 2][j / 2][i % 2 * 2 + j % 2]; }
  __device__ static int row(int i) { return 8 * i + lane_index() / 4; }
  __device__ static int col(int j) { return 8 * (j / 2) + j % 2 + lane_index() % 4 * 2; }

  template <class Body>
  __device__ __forceinline__ void for_each(const Body& body) {
    TE_UNROLL
    for (int j = 0; j < kLaneCols; ++j) {
      TE_UNROLL
      for (int i = 0; i < kLaneRows; ++i) body((*this)(i, j), i, j);
    }
  }

  // The 16x16 block at (row, col), rounded: the left operand of a further product.
  template <class T>
  __device__ __forceinline__ Matrices operand(int row, int col) const {
    const auto &left = blocks[row / 16][col / 8], &right = blocks[row / 16][col / 8 + 1];
    return {pack<T>(left[0], left[1]), pack<T>(left[2], left[3]), pack<T>(right[0], right[1]),
            pack<T>(right[2], right[3])};
  }

  // Multiplies element by element with a matrix whose 16x16 blocks are a(row, col).
  template <class T, class A>
  __device__ __forceinline__ void multiply_by(const A& a) {
    TE_UNROLL
    for (int n = 0; n < kCols / 16; ++n) {
      TE_UNROLL
      for (int m = 0; m < kRows / 16; ++m) {
        const Matrices factors = a(16 * m, 16 * n);
        TE_UNROLL
        for (int r = 0; r < 4; ++r) {
          const float2 pair = unpack<T>(factors.r[r]);
          (*this)(2 * m + r % 2, 4 * n + r / 2 * 2) *= pair.x;
          (*this)(2 * m + r % 2, 4 * n + r / 2 * 2 + 1) *= pair.y;
        }
      }
    }
  }

  // Adds A B. a(row, k) and b(k, col) give their 16x16 blocks.
  template <class T, int kDepth, class A, class B>
  __device__ __forceinline__ void add_product(const A& a, const B& b) {
    TE_UNROLL
    for (int k = 0; k < kDepth; k += 16) {
      Matrices left[kRows / 16];
      TE_UNROLL
      for (int m = 0; m < kRows / 16; ++m) left[m] = a(16 * m, k);
      TE_UNROLL
      for (int n = 0; n < kCols / 8; n += 2) {
        const Matrices right = b(k, 8 * n);
        TE_UNROLL
        for (int m = 0; m < kRows / 16; ++m) {
          mma<T>(blocks[m][n], left[m], right.r[0], right.r[1]);
          mma<T>(blocks[m][n + 1], left[m], right.r[2], right.r[3]);
        }
      }
    }
  }
};

// A left operand that stays in registers.
template <int kRows, int kCols>
struct Operand {
  Matrices blocks[kRows / 16][kCols / 16];

  Operand() = default;

  template <class Source>
  __device__ __forceinline__ explicit Operand(const Source& source) {
    TE_UNROLL
    for (int col = 0; col < kCols; col += 16) {
      TE_UNROLL
      for (int row = 0; row < kRows; row += 16) blocks[row / 16][col / 16] = source(row, col);
    }
  }

  __device__ Matrices operator()(int row, int col) const { return blocks[row / 16][col / 16]; }
};

// A tensor of 16-bit values in global memory.
struct Rows {
  NVTEAttnTensor tensor;
  int width;

  __device__ uint16_t* at(int plane, int head, int row) const {
    return static_cast<uint16_t*>(tensor.data) + plane * tensor.batch_stride +
           head * tensor.head_stride + row * tensor.row_stride;
  }
};

// Writes sums(i, j) * scale(i) to a sequence's rows from `first`, 16 bytes a lane. Rows past its
// length become zero, and rows past its extent are not written.
template <class T, int kRows, int kCols, class Scale>
__device__ __forceinline__ void store_rows(Sums<kRows, kCols>& sums, const Scale& scale,
                                           const Rows& to, int plane, int head, Span span,
                                           int first) {
  static_assert(kCols % 32 == 0);
  // Addresses that were computed ahead of a main loop would spill.
  const int lane = ptx::read_lane(), lane_col = lane % 4 * 8;
  TE_UNROLL
  for (int i = 0; i < kRows / 8; ++i) {
    const int row = first + 8 * i + lane / 4;
    const float factor = scale(i);
    uint16_t* const line = to.at(plane, head, span.start + row) + lane_col;
    TE_UNROLL
    for (int col = 0; col < kCols; col += 32) {
      uint32_t words[4];
      TE_UNROLL
      for (int w = 0; w < 4; ++w) {
        const int j = col / 4 + 2 * w;
        words[w] = row < span.length ? pack<T>(sums(i, j) * factor, sums(i, j + 1) * factor) : 0;
      }
      quad_transpose(words);
      if (row < span.extent && col + lane_col < to.width) {
        *reinterpret_cast<uint4*>(line + col) = {words[0], words[1], words[2], words[3]};
      }
    }
  }
}

}  // namespace te::attn
