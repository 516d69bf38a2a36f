// A 128x128 tile of the input in shared memory, read as strips along rows or along columns.
//
// 256 threads. Warp w owns lines 16w to 16w + 15 in either direction. Lane l takes strip l % 8 of
// four of them, so eight neighbouring lanes hold one line and write its codes contiguously.
// 16-byte chunks are swizzled so that neither direction has bank conflicts.
#pragma once

#include "cast/job.h"
#include "ptx/async_copy.cuh"
#include "ptx/global.cuh"

namespace te {

constexpr int kTileThreads = 256;
constexpr int kLinesPerWarp = kTile / (kTileThreads / 32);
constexpr unsigned kWholeWarp = 0xFFFFFFFFu;

__device__ __forceinline__ uint32_t own_strip() { return threadIdx.x % kStripsPerLine; }
__device__ __forceinline__ uint32_t own_first_line() { return threadIdx.x / 32 * kLinesPerWarp; }

// The low or the high BF16 value of a word.
__device__ __forceinline__ float half_of(uint32_t pair, int is_high) {
  return float_of(is_high ? pair & 0xFFFF0000u : pair << 16);
}

// Blocks per SM. Four leave 64 registers per thread, which spills before SM90, and four FP32 tiles
// do not fit shared memory. On SM12x, two tiles and their scales fill it.
template <class T>
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 900
constexpr int kResidentBlocks = 3;
#elif defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 1200
constexpr int kResidentBlocks = 2;
#else
constexpr int kResidentBlocks = sizeof(T) == 2 ? 4 : 3;
#endif

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 1000 && __CUDA_ARCH__ < 1200
constexpr bool kIsSm10xOr11x = true;
#else
constexpr bool kIsSm10xOr11x = false;
#endif

// Where a tile begins among stacked matrices. Each matrix has its own lines in the columnwise copy.
struct TileOrigin {
  uint32_t row, col;
  uint32_t rows_before, cols_before;  // of the matrices before the tile's own
};

template <class T>
class Tile {
 public:
  static constexpr int kBytes = kTile * kTile * sizeof(T);
  static constexpr int kPerChunk = 16 / sizeof(T);
  static constexpr int kChunksPerRow = kTile / kPerChunk;
  static constexpr int kRowsPerPass = kTileThreads / kChunksPerRow;

  // Tiles are numbered along rows. Walking them in bands of rows instead gained nothing on an H100.
  __device__ Tile(const Matrix& input, uint32_t index) {
    const uint32_t across = (static_cast<uint32_t>(input.cols) + kTile - 1) / kTile;
    row0 = index / across * kTile;
    col0 = index % across * kTile;
  }

  // A tile that the caller loads itself, through chunk().
  __device__ explicit Tile(const TileOrigin& at)
      : row0(at.row), col0(at.col), rows_before(at.rows_before), cols_before(at.cols_before) {}

  static __device__ __forceinline__ uint8_t* chunk(uint32_t row, uint32_t index) {
    extern __shared__ uint4 tile_storage[];
    const uint32_t swizzled = index ^ (index / 8) ^ (row / kStrip);
    return reinterpret_cast<uint8_t*>(tile_storage + row * kChunksPerRow + swizzled);
  }

  // Elements beyond the matrix read as zero.
  __device__ __forceinline__ void start_loading(const CastJob& job) const {
    const Matrix& input = job.input;
    if (job.prologue.kind >= Prologue::kActivation) prefetch(job);
    const int rows = static_cast<int>(input.rows) - row0,
              cols = static_cast<int>(input.cols) - col0;
    if (input.vectorized) return load_chunks(input, rows, cols);
    // Neighbouring threads follow the smaller stride.
    const bool along_rows = input.col_stride <= input.row_stride;
#pragma unroll 8
    for (uint32_t i = threadIdx.x; i < kTile * kTile; i += kTileThreads) {
      const int row = along_rows ? i / kTile : i % kTile, col = along_rows ? i % kTile : i / kTile;
      const T value = row < rows && col < cols ? *input.at<T>(row0 + row, col0 + col) : T{};
      reinterpret_cast<T*>(chunk(row, col / kPerChunk))[col % kPerChunk] = value;
    }
  }

  __device__ __forceinline__ void finish_loading(const CastJob& job) const {
    ptx::wait_for_async_copies();
    __syncthreads();
    if (job.prologue.kind == Prologue::kNothing) return;
    with_prologue<T>(job.prologue,
                     [&](auto tag) { apply_prologue<typename decltype(tag)::type>(job); });
    __syncthreads();
  }

  __device__ uint32_t band() const { return row0 / kTile; }

  __device__ uint32_t first_line(bool columnwise) const {
    return columnwise ? col0 + cols_before : row0;
  }
  __device__ uint32_t first_strip(bool columnwise) const {
    return (columnwise ? row0 - rows_before : col0) / kStrip;
  }

  // Calls visit(line, strip) for this lane's four strips among 16 lines. Warps stay converged.
  template <bool kColumnwise, class Visit>
  __device__ __forceinline__ void for_each_strip(uint32_t first, const Visit& visit) const {
    const uint32_t group = threadIdx.x % 32 / kStripsPerLine;
    if constexpr (kColumnwise) {
#pragma unroll 1
      for (uint32_t step = 0; step < kLinesPerWarp; step += 8) {
        visit_two_columns(first + step + 2 * group, visit);
      }
    } else {
#pragma unroll 2
      for (uint32_t step = 0; step < kLinesPerWarp; step += 4) {
        visit_row(first + step + group, visit);
      }
    }
  }

 private:
  static constexpr int kRowBytes = kTile * sizeof(T);

  __device__ __forceinline__ void load_chunks(const Matrix& input, int rows, int cols) const {
    static_assert(kStrip % kRowsPerPass == 0, "the rows of a pass share their swizzle");
    const int index = threadIdx.x % kChunksPerRow, first = threadIdx.x / kChunksPerRow;
    const T* from = static_cast<const T*>(input.data) + (row0 + first) * input.row_stride +
                    (col0 + index * kPerChunk);
    const int64_t step = kRowsPerPass * input.row_stride;
    // Bounds checks add a tenth to a cast's instructions, so whole tiles skip them.
    if (rows >= kTile && cols >= kTile) {
#pragma unroll
      for (int row = 0; row < kTile; row += kRowsPerPass, from += step) {
        ptx::copy_async_16(chunk(row, index) + first * kRowBytes, from, 16);
      }
      return;
    }
    const int bytes = max(0, min(cols - index * kPerChunk, kPerChunk)) * sizeof(T);
#pragma unroll 1
    for (int row = first; row < kTile; row += kRowsPerPass, from += step) {
      const bool inside = row < rows && bytes > 0;
      ptx::copy_async_16(chunk(row, index), inside ? from : input.data, inside ? bytes : 0);
    }
  }

  // An activation's other inputs are read a run at a time, and should be in L2 by then.
  __device__ __forceinline__ void prefetch(const CastJob& job) const {
    const Prologue& prologue = job.prologue;
    const int row = row0 + threadIdx.x / 2, col = col0 + threadIdx.x % 2 * (kTile / 2);
    if (row >= job.input.rows || col >= job.input.cols) return;
    if (prologue.activation.gated) {
      ptx::prefetch_to_l2(prologue.whole.at<T>(row, prologue.partner_of(col)));
    }
    if (prologue.kind == Prologue::kGradient) {
      ptx::prefetch_to_l2(prologue.gradient.at<T>(row, prologue.output_of(col)));
    }
  }

  // Applies the prologue in place, with one column of chunks per thread. Elements beyond the matrix
  // stay zero.
  template <class Apply>
  __device__ __forceinline__ void apply_prologue(const CastJob& job) const {
    const int index = threadIdx.x % kChunksPerRow, first = col0 + index * kPerChunk;
    const int rows = min(kTile, static_cast<int>(job.input.rows) - row0);
    const int top = threadIdx.x / kChunksPerRow;
    const int cols = top < rows ? min(kPerChunk, static_cast<int>(job.input.cols) - first) : 0;
#pragma unroll 1
    for (int col = 0; col < cols; col += Apply::kRun) {
      const Apply apply(job.prologue, first + col);
      auto next = apply.fetch(row0 + top);
#pragma unroll 1
      for (int row = top; row < rows; row += kRowsPerPass) {
        const auto fetched = next;
        if (row + kRowsPerPass < rows) next = apply.fetch(row0 + row + kRowsPerPass);
        apply_to_run(apply, fetched, reinterpret_cast<T*>(chunk(row, index)) + col);
      }
    }
  }

  template <class Visit>
  __device__ __forceinline__ void visit_row(uint32_t row, const Visit& visit) const {
    constexpr int kChunks = kStrip / kPerChunk;
    Strip strip;
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      const auto words = Pack<uint32_t, 4>::load(chunk(row, own_strip() * kChunks + i));
      widen_words<T>(words, strip + i * kPerChunk);
    }
    visit(row, strip);
  }

  template <class Visit>
  __device__ __forceinline__ void visit_two_columns(uint32_t col, const Visit& visit) const {
    using Pair = Pack<uint32_t, sizeof(T) / 2>;
    const uint8_t* top = chunk(own_strip() * kStrip, col / kPerChunk) + col % kPerChunk * sizeof(T);
    Pair pairs[kStrip];
#pragma unroll
    for (int i = 0; i < kStrip; ++i) pairs[i] = Pair::load(top + i * kRowBytes);
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      Strip strip;
#pragma unroll
      for (int i = 0; i < kStrip; ++i) {
        float both[2];
        widen_words<T>(pairs[i], both);
        strip[i] = both[side];
      }
      visit(col + side, strip);
    }
  }

  int row0, col0;
  int rows_before = 0, cols_before = 0;
};

}  // namespace te
