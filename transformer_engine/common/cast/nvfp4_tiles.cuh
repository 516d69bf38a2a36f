// The GPU's two passes of a cast under NVTENvfp4Options, in blocks of 1x16. As in
// quantize_kernel.cuh, a thread block casts a 128x128 tile, and one read of it serves both copies.
//
// Dense and grouped casts differ only in their Source<T>, which is a Tile<T> with:
//   Arguments               what a kernel is given; it has the job
//   Source(arguments, index)
//   is_empty()
//   start_loading(arguments)
//   place()                 its PlaceInGroup
#pragma once

#include "cast/nvfp4_options.h"
#include "cast/nvfp4_rotation.cuh"
#include "cast/quantize_kernel.cuh"

namespace te::nvfp4_tiles {

// How a block gets its scale. Each has its own kernel.
enum class ScaleChoice { kSixOrFour, kSearched, kCorrected };

struct PlaceInGroup {
  uint32_t group;
  uint32_t row, col;        // of the tile's corner
  uint32_t columns_before;  // of the groups before it, each padded to whole tiles
};

template <class Arguments>
struct Request {
  Arguments source;
  Nvfp4Options options;
};

// One copy of a loaded tile.
template <class T, bool kColumnwise>
struct TileCopy {
  const Tile<T>& tile;
  const PlaceInGroup& place;
  const CastJob& job;
  const Nvfp4Options& options;

  __device__ __forceinline__ const Copy& copy() const { return job.copy(kColumnwise); }

  __device__ __forceinline__ bool has_line(uint32_t local) const {
    return tile.first_line(kColumnwise) + local < copy().lines;
  }

  __device__ __forceinline__ float* amax_of_line(uint32_t local) const {
    if (!options.row_scaled) return copy().amax + place.group;
    return copy().amax + local +
           (kColumnwise ? place.columns_before + place.col : tile.first_line(false));
  }

  template <class Visit>
  __device__ __forceinline__ void for_each_strip(const Visit& visit) const {
    tile.template for_each_strip<kColumnwise>(own_first_line(), visit);
  }

  __device__ __forceinline__ void raise_amaxes() const {
    if (!copy().present) return;
    uint32_t largest = 0;
    for_each_strip([&](uint32_t local, Strip& strip) {
      if (options.rotated) {
        const float sum =
            over_line(sum_of_magnitudes(strip), [](float a, float b) { return a + b; });
        largest = max(largest, rotated_bound(sum));
        return;
      }
      const bool transforms = kColumnwise && copy().hadamard;
      const uint32_t amax = nvfp4_strip_amax(strip, transforms, job.keep_nonfinite);
      largest = max(largest, amax);
      if (!options.row_scaled) return;
      const float of_line = over_line(
          float_of(amax), [](float a, float b) { return float_of(max(bits_of(a), bits_of(b))); });
      if (own_strip() != 0 || !has_line(local)) return;
      raise_to(amax_of_line(local), options.stored_amax(bits_of(of_line), job.input));
    });
    if (options.row_scaled) return;
    largest = largest_in_block<kColumnwise>(largest);
    if (threadIdx.x == 0) raise_to(amax_of_line(0), options.stored_amax(largest, job.input));
  }

  __device__ __forceinline__ void store(TileScales& scales, uint32_t local,
                                        const EncodedStrip& encoded) const {
    store_codes(copy(), tile.first_line(kColumnwise) + local,
                tile.first_strip(kColumnwise) + own_strip(), encoded.codes);
    scales.codes[kColumnwise][local][own_strip()] = encoded.scale;
  }

  // A lane rotates this line and the next, and then the two that lie eight lines further.
  static __device__ __forceinline__ uint32_t first_rotated_line() {
    return own_first_line() + threadIdx.x % 32 / kStripsPerLine * 2;
  }

  __device__ __forceinline__ RotatedScales rotated_scales() const {
    return RotatedScales(copy().present ? *amax_of_line(0) : 0.f);
  }

  // The random bytes of this lane's four lines.
  __device__ __forceinline__ uint32_t rounding_bytes(uint64_t seed) const {
    if (!copy().present) return 0;
    const uint32_t line = first_rotated_line();
    const ScaleRoundingBytes bytes(seed, kColumnwise, (kColumnwise ? place.col : place.row) + line,
                                   (kColumnwise ? place.row : place.col) / kStrip + own_strip());
    return (bytes.from_line(line % 8) & 0xFFFFu) | bytes.from_line(line % 8 + 8) << 16;
  }

  __device__ __forceinline__ void cast_rotated(TileScales& scales, const RotatedScales& of_copy,
                                               uint32_t signs, uint32_t random) const {
#ifdef __CUDA_ARCH__
    if (!copy().present) return;
    const StripPairEncoder encoder(of_copy, signs);
#pragma unroll 1
    for (uint32_t step = 0; step < kLinesPerWarp; step += 8, random >>= 16) {
      const uint32_t local = first_rotated_line() + step;
      StripPair pairs;
      load_strip_pair<T, kColumnwise>(local, pairs);
      EncodedStrip encoded[2];
      encoder.encode(pairs, {random & 0xFFu, random >> 8 & 0xFFu}, encoded);
      store(scales, local, encoded[0]);
      store(scales, local + 1, encoded[1]);
    }
#endif
  }

  template <bool kSearched>
  __device__ __forceinline__ void cast(TileScales& scales) const {
    if (!copy().present) return;
    Nvfp4Encoder encoder(options, options.row_scaled ? 0.f : *amax_of_line(0));
    for_each_strip([&](uint32_t local, Strip& strip) {
      if (kColumnwise && copy().hadamard) hadamard(strip);
      if (options.row_scaled && has_line(local)) encoder = {options, *amax_of_line(local)};
      store(scales, local,
            kSearched ? encoder.encode_searched(strip) : encoder.encode_chosen(strip));
    });
  }

  __device__ __forceinline__ void store_scales(TileScales& scales) const {
    if (!copy().present) return;
    using Format = Nvfp4<false>;
    CopyCaster<Format, T, kColumnwise>{tile, Format(job, kColumnwise), job, scales, 0.f}
        .store_scales();
  }
};

__device__ __forceinline__ void finish_loading() {
  ptx::wait_for_async_copies();
  __syncthreads();
}

// Tiles go last to first, for the sake of L2.
template <class Source, class T>
__global__ void __launch_bounds__(kTileThreads, kResidentBlocks<T>)
    amax_kernel(const __grid_constant__ Request<typename Source::Arguments> request) {
  const CastJob& job = request.source.job;
  wait_for_previous_kernel();
  let_next_kernel_start();
  const Source tile(request.source, gridDim.x - 1 - blockIdx.x);
  if (job.is_skipped() || tile.is_empty()) return;
  tile.start_loading(request.source);
  finish_loading();
  TileCopy<T, false>{tile, tile.place(), job, request.options}.raise_amaxes();
  TileCopy<T, true>{tile, tile.place(), job, request.options}.raise_amaxes();
}

// Blocks per SM. Trying several scales takes more registers than four blocks would leave.
template <class T, ScaleChoice kChoice>
constexpr int kResidentCasts = kChoice == ScaleChoice::kCorrected ? kResidentBlocks<T>
                               : kChoice == ScaleChoice::kSearched && kResidentBlocks<T> == 4 ? 3
                                                                                              : 2;

template <class Source, class T, ScaleChoice kChoice>
__global__ void __launch_bounds__(kTileThreads, (kResidentCasts<T, kChoice>))
    cast_kernel(const __grid_constant__ Request<typename Source::Arguments> request) {
  __shared__ TileScales scales;
  const CastJob& job = request.source.job;
  wait_for_previous_kernel();
  let_next_kernel_start();
  const Source tile(request.source, blockIdx.x);
  if (job.is_skipped() || tile.is_empty()) return;
  tile.start_loading(request.source);
  const PlaceInGroup place = tile.place();
  const TileCopy<T, false> rows{tile, place, job, request.options};
  const TileCopy<T, true> cols{tile, place, job, request.options};
  if constexpr (kChoice == ScaleChoice::kCorrected) {
    // What waits for the seed and the amaxes goes first, while the tile is on its way.
    const uint64_t seed = job.seed[place.group];
    const uint32_t signs = rotation_signs(seed, own_strip());
    const RotatedScales of_rows = rows.rotated_scales(), of_cols = cols.rotated_scales();
    const uint32_t row_bytes = rows.rounding_bytes(seed), col_bytes = cols.rounding_bytes(seed);
    finish_loading();
    rows.cast_rotated(scales, of_rows, signs, row_bytes);
    cols.cast_rotated(scales, of_cols, signs, col_bytes);
  } else {
    finish_loading();
    rows.template cast<kChoice == ScaleChoice::kSearched>(scales);
    cols.template cast<kChoice == ScaleChoice::kSearched>(scales);
  }
  __syncthreads();
  rows.store_scales(scales);
  cols.store_scales(scales);
}

// Runs the job's passes. A first pass finds the amaxes zeroed.
template <template <class> class Source, class Arguments>
void launch(const Arguments& source, NVTEDType dtype, int64_t tiles, const Nvfp4Options& options,
            const Queue& queue) {
  if (tiles == 0) return;
  const Request<Arguments> request{source, options};
  with_high_precision_type(dtype, [&](auto zero) {
    using T = decltype(zero);
    using Of = Source<T>;
    const Launch grid{dim3(static_cast<unsigned>(tiles)), kTileThreads, Tile<T>::kBytes, true};
    const char* name = "a cast with NVFP4's options";
    if (source.job.first_pass) launch_kernel<amax_kernel<Of, T>>(name, grid, queue, request);
    if (!source.job.second_pass) return;
    if (options.rotated) {
      launch_kernel<cast_kernel<Of, T, ScaleChoice::kCorrected>>(name, grid, queue, request);
    } else if (options.searched) {
      launch_kernel<cast_kernel<Of, T, ScaleChoice::kSearched>>(name, grid, queue, request);
    } else {
      launch_kernel<cast_kernel<Of, T, ScaleChoice::kSixOrFour>>(name, grid, queue, request);
    }
  });
}

}  // namespace te::nvfp4_tiles
