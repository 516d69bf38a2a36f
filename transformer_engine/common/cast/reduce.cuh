// The maxima that some formats need before they can cast: one tile's share of them.
// Shares merge by atomics, in an order that cannot matter.
#pragma once

#include "cast/formats.h"
#include "cast/tile.cuh"

namespace te {

__device__ __forceinline__ void raise_to(float* maximum, uint32_t bits) {
  atomicMax(reinterpret_cast<unsigned*>(maximum), bits);
}

template <class T>
__device__ __forceinline__ void raise_tensor_amax(const CastJob& job, const Tile<T>& tile) {
  __shared__ uint32_t warp_amax[2][kTileThreads / 32];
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

// Each thread stands for one line of one copy.
struct OwnLine {
  static_assert(kTileThreads == 2 * kTile);

  template <class T>
  __device__ OwnLine(const CastJob& job, const Tile<T>& tile)
      : columnwise(threadIdx.x >= kTile),
        local(threadIdx.x % kTile),
        line(tile.first_line(columnwise) + local),
        copy(job.copy(columnwise)) {}

  __device__ bool is_real() const { return copy.present && line < copy.lines; }

  bool columnwise;
  uint32_t local, line;
  const Copy& copy;
};

template <class Format, class T>
__device__ __forceinline__ void raise_line_scales(const CastJob& job, const Tile<T>& tile) {
  __shared__ float line_amax[2][kTile];
  if (job.row.present) find_line_amax<false>(tile, line_amax[0]);
  if (job.col.present) find_line_amax<true>(tile, line_amax[1]);
  __syncthreads();

  const OwnLine own(job, tile);
  if (!own.is_real()) return;
  const float scale = Format::line_scale(line_amax[own.columnwise][own.local]);
  raise_to(own.copy.line_scales() + own.line, bits_of(scale));
}

template <class Format, class T>
__device__ __forceinline__ void raise_maxima(const CastJob& job, const Tile<T>& tile) {
  if constexpr (Format::kReduce == Reduce::kTensorAmax) raise_tensor_amax(job, tile);
  if constexpr (Format::kReduce == Reduce::kLineScales) raise_line_scales<Format>(job, tile);
}

// Tiles go last to first: the input's producer left its end in L2, and this pass leaves its
// beginning there for the cast.
template <class Format, class T>
__global__ void __launch_bounds__(kTileThreads) reduce_kernel(const __grid_constant__ CastJob job) {
  const Tile<T> tile(job.input, gridDim.x - 1 - blockIdx.x);
  tile.start_loading(job.input);
  tile.finish_loading();
  raise_maxima<Format>(job, tile);
}

}  // namespace te
