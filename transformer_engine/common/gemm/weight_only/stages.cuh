// What one step of the weight-only product keeps in shared memory, and the copies that bring it.
#pragma once

#include "gemm/weight_only/elements.cuh"
#include "ptx/copy_groups.cuh"
#include "ptx/sync.cuh"

namespace te::weight_only {

// Rows of 16-byte pieces. Eight lanes read together, from two rows, and Place spreads what they
// read over all the banks.
template <int kRows, int kPieces, class Place>
struct Staged {
  Words pieces[kRows][kPieces];

  __device__ const Words& at(int row, int piece) const {
    return pieces[row][Place::of(row, piece)];
  }

  // This thread's share of the copies from a matrix of `rows` rows. Any further rows of a stage
  // stay as they are, and reach no result that is kept. `aligned` rows are made of whole pieces.
  template <int kThreads, ptx::Reuse kReuse>
  struct Source {
    static constexpr int kRowsAtOnce = kThreads / kPieces;
    static_assert(kThreads % kPieces == 0 && kRowsAtOnce % 2 == 0);

    __device__ Source(const void* data, int64_t pitch, int rows, int64_t offset, bool aligned)
        : from(static_cast<const uint8_t*>(data) + first * pitch + offset + 16 * piece),
          stride(kRowsAtOnce * pitch),
          rows_left(rows - first),
          aligned(aligned) {}

    // Copies the next kPieces pieces of each row, with zeros after `bytes`.
    __device__ __forceinline__ void fill(Staged& stage, int bytes) {
      const int size = bytes - 16 * piece;
      Words* const to = &stage.pieces[first][Place::of(first, piece)];
      const uint8_t* row = from;
      from += 16 * kPieces;
      if (aligned) {
        TE_UNROLL
        for (int i = 0; i < kRows; i += kRowsAtOnce, row += stride) {
          const uint32_t address = ptx::shared_address(to + i * kPieces);
          ptx::cp_async_16<kReuse>(address, row, size <= 0, i < rows_left);
        }
        return;
      }
#pragma unroll 1
      for (int i = 0; i < rows_left; i += kRowsAtOnce, row += stride) {
        Pack<uint8_t, 16> gathered;
        TE_UNROLL
        for (int byte = 0; byte < 16; ++byte) gathered.at[byte] = byte < size ? row[byte] : 0;
        gathered.store(to + i * kPieces);
      }
    }

    const int first = threadIdx.x / kPieces, piece = threadIdx.x % kPieces;
    const uint8_t* from;
    int64_t stride;
    int rows_left;
    bool aligned;
  };
};

// The block scales of a weight's rows. Both layouts keep four of a row together, as one word.
template <int kRows, int kScales>
struct StagedScales {
  uint8_t codes[kRows][kScales];

  template <int kThreads>
  struct Source {
    static constexpr int kWords = kScales / 4, kRowsAtOnce = kThreads / kWords;
    static constexpr int kCopies = (kRows + kRowsAtOnce - 1) / kRowsAtOnce;

    __device__ Source(const Copy& w, uint32_t first_row, int rows, uint32_t first_block)
        : step(int(w.scale_offset(0, kScales))), rows_left(rows - first) {
      TE_UNROLL
      for (int i = 0; i < kCopies; ++i) {
        const uint32_t row = first_row + first + i * kRowsAtOnce;
        from[i] = w.scales + w.scale_offset(row, first_block + block);
      }
    }

    __device__ __forceinline__ void fill(StagedScales& stage, int blocks) {
      const int size = min(max(blocks - block, 0), 4);
      TE_UNROLL
      for (int i = 0; i < kCopies; ++i) {
        const uint32_t to = ptx::shared_address(&stage.codes[first + i * kRowsAtOnce][block]);
        ptx::cp_async_4(to, from[i], size, i * kRowsAtOnce < rows_left);
        from[i] += step;
      }
    }

    const int first = threadIdx.x / kWords, block = threadIdx.x % kWords * 4;
    const uint8_t* from[kCopies];
    int step, rows_left;
  };
};

}  // namespace te::weight_only
