// Lanes, warps and warpgroups, and the shuffles between lanes.
#pragma once

#include <cstdint>

#include "runtime/platform.h"

namespace te::tile {

constexpr unsigned kWholeWarp = 0xFFFFFFFFu;
constexpr int kWarpgroupThreads = 128;

__device__ __forceinline__ int lane_index() { return threadIdx.x % 32; }

// Returns lane 0's value. The shuffle tells the compiler that all lanes agree, so it can keep the
// value in a uniform register.
__device__ __forceinline__ int uniform(int value) { return __shfl_sync(kWholeWarp, value, 0); }

// A quad is four consecutive lanes. They hold the same rows of an MMA's accumulator, so reducing
// over a quad completes a reduction along a row.

__device__ __forceinline__ float quad_max(float value) {
  value = fmaxf(value, __shfl_xor_sync(kWholeWarp, value, 1));
  return fmaxf(value, __shfl_xor_sync(kWholeWarp, value, 2));
}

__device__ __forceinline__ float quad_sum(float value) {
  value += __shfl_xor_sync(kWholeWarp, value, 1);
  return value + __shfl_xor_sync(kWholeWarp, value, 2);
}

// Transposes the quad's 4x4 words: word j of lane t becomes word t of lane j.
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

}  // namespace te::tile
