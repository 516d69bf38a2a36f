// The first pass of the formats that need a maximum before they can cast. One tile per block.
//
// Tiles go last to first: the input's producer left its end in L2, and this pass leaves its
// beginning there for the cast. Maxima merge by atomics, in an order that cannot matter.
#pragma once

#include "cast/nvfp4.h"
#include "cast/tile.cuh"

namespace te {

__device__ __forceinline__ void raise_to(float* maximum, uint32_t bits) {
  atomicMax(reinterpret_cast<unsigned*>(maximum), bits);
}

template <class T>
__global__ void __launch_bounds__(kTileThreads)
    tensor_amax_kernel(const __grid_constant__ CastJob job) {
  __shared__ uint32_t warp_amax[2][kTileThreads / 32];
  const Tile<T> tile(job.input, gridDim.x - 1 - blockIdx.x);
  tile.start_loading(job.input);
  tile.finish_loading();

  const bool transformed = job.col.present && job.col.hadamard;
  uint32_t plain = 0, rotated = 0;
  if (job.row.present || !transformed) {
    tile.template for_each_strip<false>(own_first_line(), [&](uint32_t, Strip& strip) {
      plain = max(plain, nvfp4_strip_amax(strip, false, job.keep_nonfinite));
    });
  }
  if (transformed) {
    tile.template for_each_strip<true>(own_first_line(), [&](uint32_t, Strip& strip) {
      rotated = max(rotated, nvfp4_strip_amax(strip, true, job.keep_nonfinite));
    });
  }
  plain = __reduce_max_sync(kWholeWarp, plain);
  rotated = __reduce_max_sync(kWholeWarp, rotated);
  if (threadIdx.x % 32 == 0) {
    warp_amax[0][threadIdx.x / 32] = plain;
    warp_amax[1][threadIdx.x / 32] = transformed ? rotated : plain;
  }
  __syncthreads();

  if (threadIdx.x < 2 && job.copy(threadIdx.x).present) {
    uint32_t amax = 0;
    for (const uint32_t found : warp_amax[threadIdx.x]) amax = max(amax, found);
    raise_to(job.copy(threadIdx.x).amax, amax);
  }
}

template <bool kColumnwise, class T>
__device__ __forceinline__ void find_line_amax(const Tile<T>& tile, float* line_amax) {
  tile.template for_each_strip<kColumnwise>(own_first_line(), [&](uint32_t line, Strip& strip) {
    float amax = amax_of(strip);
#pragma unroll
    for (int lanes = 1; lanes < kStripsPerLine; lanes *= 2) {
      amax = fmaxf(amax, __shfl_xor_sync(kWholeWarp, amax, lanes));
    }
    if (own_strip() == 0) line_amax[line] = amax;
  });
}

template <class Format, class T>
__global__ void __launch_bounds__(kTileThreads)
    line_scales_kernel(const __grid_constant__ CastJob job) {
  __shared__ float line_amax[2][kTile];
  const Tile<T> tile(job.input, gridDim.x - 1 - blockIdx.x);
  tile.start_loading(job.input);
  tile.finish_loading();
  if (job.row.present) find_line_amax<false>(tile, line_amax[0]);
  if (job.col.present) find_line_amax<true>(tile, line_amax[1]);
  __syncthreads();

  static_assert(kTileThreads == 2 * kTile, "one thread per line of each copy");
  const bool columnwise = threadIdx.x >= kTile;
  const Copy& copy = job.copy(columnwise);
  const uint32_t line = tile.first_line(columnwise) + threadIdx.x % kTile;
  if (copy.present && line < copy.lines) {
    const float scale = Format::line_scale(line_amax[columnwise][threadIdx.x % kTile]);
    raise_to(copy.line_scales() + line, bits_of(scale));
  }
}

}  // namespace te
