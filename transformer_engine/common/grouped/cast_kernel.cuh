// Casts all groups' rows, or all experts' weights, with one 128x128 tile per block. Only where a
// tile comes from and goes to differs from the dense cast in cast/quantize_kernel.cuh.
#pragma once

#include "cast/quantize_kernel.cuh"
#include "grouped/groups.h"

namespace te::grouped {

struct GroupedCast {
  CastJob job;  // with the stacked copies, and arrays in place of single scales, amaxes and seeds
  Stack source;
  Gather gather;
  const Band* band_table;  // null for weights
  uint32_t tiles_down, tiles_across;
  uint32_t matrix_tiles_down;  // of one weight; 1 for rows
  uint32_t tiles_per_swath;    // blocks walk down swaths of this many tiles across
};

// Where a block's tile is. `rows` is 0 if there is nothing to do.
struct Place {
  int group, first_row, rows;
  int row_in_group;
  uint32_t down, across;

  __device__ __forceinline__ Place(const GroupedCast& cast, uint32_t index) {
    const uint32_t swath = index / cast.tiles_per_swath / cast.tiles_down;
    down = index / cast.tiles_per_swath % cast.tiles_down;
    across = swath * cast.tiles_per_swath + index % cast.tiles_per_swath;
    if (cast.band_table) {
      const Band band = cast.band_table[down];
      group = band.group, first_row = band.start, rows = band.rows;
      row_in_group = band.index * kBand;
    } else {
      group = down / cast.matrix_tiles_down;
      first_row = row_in_group = down % cast.matrix_tiles_down * kBand;
      rows = min(kBand, static_cast<int>(cast.source.first.rows) - first_row);
    }
    if (across >= cast.tiles_across) rows = 0;
  }

  __device__ __forceinline__ TileOrigin origin(const GroupedCast& cast) const {
    const uint32_t matrix = down / cast.matrix_tiles_down;
    return {down * kTile, across * kTile, matrix * cast.matrix_tiles_down * kTile,
            matrix * cast.tiles_across * kTile};
  }
};

template <class T>
__device__ __forceinline__ void start_loading(const GroupedCast& cast, const Place& place) {
  using Layout = Tile<T>;
  constexpr int kPasses = kTile / Layout::kRowsPerPass;
  const Matrix& matrix = cast.source.first;
  const int index = threadIdx.x % Layout::kChunksPerRow, top = threadIdx.x / Layout::kChunksPerRow;
  const int col = place.across * kTile + index * Layout::kPerChunk;
  const int bytes = max(0, min(static_cast<int>(matrix.cols) - col, Layout::kPerChunk)) * sizeof(T);
  const T* from = reinterpret_cast<const T*>(cast.source.data_of(place.group)) + (bytes ? col : 0);
  int sources[kPasses];
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    const int row = min(top + pass * Layout::kRowsPerPass, place.rows - 1);
    sources[pass] = cast.gather.source_of(place.first_row + row);
  }
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    const int row = top + pass * Layout::kRowsPerPass;
    ptx::copy_async_16(Layout::chunk(row, index), from + sources[pass] * matrix.row_stride,
                       row < place.rows ? bytes : 0);
  }
}

// The job with one group's scale, amaxes and seed. A delayed scale of 0 stands for none.
TE_HOST_DEVICE CastJob job_of_group(CastJob job, int group) {
  if (job.scale) job.scale = job.scale[group] != 0.f ? job.scale + group : nullptr;
  job.amax += group;
  job.row.amax += group;
  job.col.amax += group;
  job.seed += group;
  return job;
}

// Stochastic rounding counts its random bytes from the group's corner, as a cast of the group alone
// would, and not from the corner of the stack.
struct StochasticInGroup : Nvfp4<true> {
  uint32_t line_shift, strip_shift;

  __device__ __forceinline__ auto encode(const Strip& strip, uint32_t line, uint32_t index) const {
    Nvfp4<true> own = *this;
    // All lanes have this seed. The shuffle keeps Philox's round keys from being hoisted, which
    // would spill there.
    if (kIsSm10xOr11x) own.seed = __shfl_sync(kWholeWarp, seed, 0);
    return own.encode(strip, line + line_shift, index + strip_shift);
  }
};

template <class Format, bool kColumnwise, class T>
__device__ __forceinline__ auto format_of_group(const CastJob& job, const Place& place,
                                                const Tile<T>& tile) {
  const Format format(job_of_group(job, place.group), kColumnwise);
  if constexpr (std::is_same_v<Format, Nvfp4<true>>) {
    const uint32_t row = place.row_in_group, col = place.across * kTile;
    return StochasticInGroup{format, (kColumnwise ? col : row) - tile.first_line(kColumnwise),
                             (kColumnwise ? row : col) / kStrip - tile.first_strip(kColumnwise)};
  } else {
    return format;
  }
}

// The first pass. As in the dense cast, tiles go last to first for the sake of L2.
template <class Format, class T>
__global__ void __launch_bounds__(kTileThreads, kResidentBlocks<T>)
    grouped_reduce_kernel(const __grid_constant__ GroupedCast cast) {
  const Place place(cast, gridDim.x - 1 - blockIdx.x);
  if (place.rows == 0) return;
  const Tile<T> tile(place.origin(cast));
  start_loading<T>(cast, place);
  ptx::wait_for_async_copies();
  __syncthreads();
  if constexpr (kIsFolded<Format>) {
    __shared__ TileScales scales;
    store_block_scales(cast.job, tile, scales);
  } else {
    raise_maxima<Format>(cast.job, tile, place.group);
  }
}

// These would spill on SM10x and SM11x with four blocks per SM.
template <class Format, class T>
constexpr bool kNeedsMoreRegisters =
    std::is_same_v<Format, Nvfp4<true>> || (Format::kBlock == kTile && std::is_same_v<T, F16>);

template <class Format, class T>
constexpr int kResidentCasts =
    kIsSm10xOr11x && kNeedsMoreRegisters<Format, T> ? 3 : kResidentBlocks<T>;

template <class Format, class T>
__global__ void __launch_bounds__(kTileThreads, (kResidentCasts<Format, T>))
    grouped_quantize_kernel(const __grid_constant__ GroupedCast cast) {
  __shared__ TileScales scales;
  const CastJob& job = cast.job;
  const Place place(cast, blockIdx.x);
  if (place.rows == 0) return;
  const Tile<T> tile(place.origin(cast));
  start_loading<T>(cast, place);
  if constexpr (kIsFolded<Format>) load_block_scales(job, tile, scales);
  const auto row_format = format_of_group<Format, false>(job, place, tile);
  const auto col_format = format_of_group<Format, true>(job, place, tile);
  ptx::wait_for_async_copies();
  __syncthreads();

  using InGroup = std::remove_const_t<decltype(row_format)>;
  const float whole_amax = Format::kBlock == kTile && job.square_blocks ? tile_amax(tile) : 0.f;
  const CopyCaster<InGroup, T, false> rows{tile, row_format, job, scales, whole_amax};
  const CopyCaster<InGroup, T, true> cols{tile, col_format, job, scales, whole_amax};
  if (job.row.present) rows.cast();
  if (job.col.present) cols.cast();
  if constexpr (kHasByteScales<Format> && !kIsFolded<Format>) {
    __syncthreads();
    if (job.row.present) rows.store_scales();
    if (job.col.present) cols.store_scales();
  }
}

}  // namespace te::grouped
