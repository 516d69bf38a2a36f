// A thread's 8x8 patch of a 128x128 BF16 tile, and the prologues that make it.
//
// 256 threads. A warp has 32 rows and 64 columns, so that four of its lanes hold each MXFP8 block
// in either direction. A thread starts all its loads before it uses any.
#pragma once

#include "cast/tile.cuh"

namespace te::patches {

constexpr int kSide = 8, kWords = kSide / 2;
static_assert(kTileThreads * kSide * kSide == kTile * kTile);

using Run = Pack<uint32_t, kWords>;  // eight BF16 values
using Values = float[kSide];

struct Patch {
  __device__ float at(int row, int col) const { return half_of(rows[row].at[col / 2], col % 2); }

  Run rows[kSide];
};

// The input may be several matrices, one below the other, which end where tiles do.
struct PatchJob : CastJob {
  struct Part {
    uint32_t first_row;
    void* origin;  // where the part's row 0 would lie, if rows counted from the input's first
  };
  static constexpr size_t kMostParts = 3;
  Part below[kMostParts - 1];
};

// The corner of a thread's patch.
struct Place {
  // The grid's x runs across the matrix.
  __device__ Place(uint32_t tile_down, uint32_t tile_across)
      : row(tile_down * kTile + threadIdx.x / 32 % 4 * 32 + threadIdx.x % 32 / 8 * kSide),
        col(tile_across * kTile + threadIdx.x / 128 * 64 + threadIdx.x % 8 * kSide) {}

  // The patch's `i`th row. Past the matrix it is the last row, so that no load waits for a branch.
  __device__ uint32_t row_within(const Matrix& matrix, int i) const {
    return min(row + i, static_cast<uint32_t>(matrix.rows) - 1);
  }

  __device__ const BF16* start_of(const Matrix& matrix, int i) const {
    const uint64_t above = uint64_t{row_within(matrix, i)} * uint32_t(matrix.row_stride);
    return static_cast<const BF16*>(matrix.data) + col + above;
  }

  __device__ Patch load(const Matrix& matrix) const {
    Patch patch;
#pragma unroll
    for (int i = 0; i < kSide; ++i) patch.rows[i] = Run::load(start_of(matrix, i));
    return patch;
  }

  // The two inputs of a gated activation. Taking them row by row holds fewer addresses.
  __device__ void load_halves(const Prologue& prologue, Patch& gates, Patch& ups) const {
#pragma unroll
    for (int i = 0; i < kSide; ++i) {
      const BF16* gate = start_of(prologue.whole, i);
      gates.rows[i] = Run::load(gate);
      ups.rows[i] = Run::load(gate + prologue.half);
    }
  }

  uint32_t row, col;
};

// A source makes kPatches patches of the matrix that is cast, `prologue.half` columns apart.

struct Input {
  static constexpr int kPatches = 1, kResidentBlocks = 4;

  static __device__ void make(const PatchJob& job, const Place& place, Patch (&patches)[kPatches]) {
    Matrix input = job.input;
#pragma unroll
    for (const PatchJob::Part& part : job.below) {
      if (place.row >= part.first_row) input.data = part.origin;
    }
    patches[0] = place.load(input);
  }
};

struct Normed {
  static constexpr int kPatches = 1, kResidentBlocks = 3;

  static __device__ void make(const CastJob& job, const Place& place, Patch (&patches)[kPatches]) {
    const Patch x = place.load(job.input);
    const NormPrologue<BF16, kSide> norm(job.prologue, place.col);
#pragma unroll
    for (int i = 0; i < kSide; ++i) {
      Values values;
      widen_words<BF16>(x.rows[i], values);
      norm(norm.fetch(place.row_within(job.input, i)), values);
      patches[0].rows[i] = narrow_words<BF16>(values);
    }
  }
};

// The job's activation, with its function known to the compiler.
template <NVTEActivationFunction kFunction>
__device__ __forceinline__ Activation activation_of(const CastJob& job) {
  Activation activation = job.prologue.activation;
  activation.function = kFunction;
  return activation;
}

// f(gate) * up, without a clamp or an offset.
template <NVTEActivationFunction kFunction>
struct Gated {
  static constexpr int kPatches = 1, kResidentBlocks = 3;

  static __device__ void make(const CastJob& job, const Place& place, Patch (&patches)[kPatches]) {
    const Prologue& prologue = job.prologue;
    Patch gates, ups;
    place.load_halves(prologue, gates, ups);
#pragma unroll
    for (int i = 0; i < kSide; ++i) {
      Values values, up;
      widen_words<BF16>(gates.rows[i], values);
      widen_words<BF16>(ups.rows[i], up);
      activation_of<kFunction>(job).template apply<false>(values);
      multiply_by(values, up);
      patches[0].rows[i] = narrow_words<BF16>(values);
    }
  }
};

// The gradients of gate and of up, which share their inputs and their sigmoid.
template <NVTEActivationFunction kFunction>
struct GatedGradient {
  static constexpr int kPatches = 2, kResidentBlocks = 2;

  static __device__ void make(const CastJob& job, const Place& place, Patch (&patches)[kPatches]) {
    const Prologue& prologue = job.prologue;
    Patch gates, ups;
    place.load_halves(prologue, gates, ups);
    const Patch gradients = place.load(prologue.gradient);
#pragma unroll
    for (int i = 0; i < kSide; ++i) {
      Values dgate, dup, up, dy;
      widen_words<BF16>(gates.rows[i], dgate);
      widen_words<BF16>(gates.rows[i], dup);
      widen_words<BF16>(ups.rows[i], up);
      widen_words<BF16>(gradients.rows[i], dy);
      activation_of<kFunction>(job).template apply<true>(dgate);
      activation_of<kFunction>(job).template apply<false>(dup);
      multiply_by(dgate, up);
      multiply_by(dgate, dy);
      multiply_by(dup, dy);
      patches[0].rows[i] = narrow_words<BF16>(dgate);
      patches[1].rows[i] = narrow_words<BF16>(dup);
    }
  }
};

// Rows past the matrix become zeros.
template <class Source>
__device__ __forceinline__ void make_patches(const PatchJob& job, const Place& place,
                                             Patch (&patches)[Source::kPatches]) {
  Source::make(job, place, patches);
  const auto rows = static_cast<uint32_t>(job.input.rows);
  if (__all_sync(kWholeWarp, place.row + kSide <= rows)) return;
#pragma unroll
  for (Patch& patch : patches) {
#pragma unroll
    for (int i = 0; i < kSide; ++i) {
      if (place.row + i >= rows) patch.rows[i] = {};
    }
  }
}

}  // namespace te::patches
