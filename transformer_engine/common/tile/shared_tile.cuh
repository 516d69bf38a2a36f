// A shared-memory tile with TMA's 64- or 128-byte swizzle, and its moves to and from registers.
#pragma once

#include "ptx/sync.cuh"
#include "tile/fragments.cuh"
#include "tile/tensor_map.h"

namespace te::tile {

// The block's dynamic shared memory, aligned as the swizzle needs.
template <class Shared>
__device__ __forceinline__ Shared& shared_memory() {
  extern __shared__ __align__(1024) uint4 memory[];
  return *reinterpret_cast<Shared*>(memory);
}

// A handle to kRows x kCols elements of T: FP8, FP16, BF16 or FP32. Coordinates count elements.
//
// The columns are cut into panels of 128 or 64 bytes, each of which is one TMA box. Within a panel
// the swizzle permutes the 16-byte chunks of a row, which spreads any eight rows over all banks.
template <class T, int kRows_, int kCols_, bool kIsWhole_ = true>
struct SharedTile {
  using Element = T;
  using Part = SharedTile<T, kRows_, kCols_, false>;
  static constexpr bool kIsWhole = kIsWhole_;
  static constexpr int kRows = kRows_, kCols = kCols_, kElementBytes = sizeof(T);
  static constexpr int kPanelCols = box_for_tile(kElementBytes, kRows, kCols).cols;
  static constexpr int kPanels = kCols / kPanelCols;
  static constexpr int kRowBytes = kElementBytes * kPanelCols;  // within a panel
  static constexpr int kPanelBytes = kRows * kRowBytes, kBytes = kPanels * kPanelBytes;
  static_assert(kRows % 16 == 0 && kCols % kPanelCols == 0,
                "panels must be multiples of 1024 bytes");

  struct Storage {
    uint4 panels[kPanels][kPanelBytes / 16];
  };

  // The box for a tensor map. With multicast, each of the cluster's blocks loads a share of the
  // rows.
  static constexpr Box box(int cluster_size = 1) {
    return {kElementBytes, kRows / cluster_size, kPanelCols};
  }

  // The byte offset of a row's 16-byte chunk within a panel.
  TE_HOST_DEVICE static uint32_t offset(uint32_t row, uint32_t chunk) {
    const uint32_t swizzle = row * kRowBytes / 128 % (kRowBytes / 16);
    return row * kRowBytes + (chunk ^ swizzle) * 16;
  }

  uint32_t address;  // a multiple of 1024
  uint32_t first_row = 0, first_col = 0;
  // Read again for each handle. Otherwise the compiler keeps the lanes' addresses in registers
  // across a main loop, and spills.
  uint32_t lane = ptx::read_lane();

  __device__ explicit SharedTile(Storage& storage) : address(ptx::shared_address(&storage)) {}
  __device__ SharedTile(uint32_t address, uint32_t first_row, uint32_t first_col, uint32_t lane)
      : address(address), first_row(first_row), first_col(first_col), lane(lane) {}

  // The part of the tile from (row, col) on, for the functions below. TMA and wgmma take only whole
  // tiles. Here and below, a row is a multiple of 16 and a column a multiple of kFragmentCols<T>.
  __device__ Part from(int row, int col = 0) const {
    return {address, first_row + row, first_col + col, lane};
  }

  // The tile or its transpose as an operand of Accumulator::add_mma, or as the source of a
  // RegisterTile. Each returns a function that loads one fragment with ldmatrix.
  __device__ auto as_a() const {
    return [*this](int row, int k) { return ptx::ldmatrix(column_major(row, k)); };
  }
  __device__ auto as_b() const {
    static_assert(kElementBytes == 2, "ldmatrix transposes only 16-bit elements");
    return [*this](int k, int col) { return ptx::ldmatrix_transposed(column_major(k, col)); };
  }
  __device__ auto transposed_as_a() const {
    static_assert(kElementBytes == 2, "ldmatrix transposes only 16-bit elements");
    return [*this](int row, int k) { return ptx::ldmatrix_transposed(row_major(k, row)); };
  }
  __device__ auto transposed_as_b() const {
    return [*this](int k, int col) { return ptx::ldmatrix(row_major(col, k)); };
  }

  // Writes one fragment with stmatrix (SM90 and later).
  __device__ void store(int row, int col, const Matrices& fragment) const {
    ptx::stmatrix(column_major(row, col), fragment);
  }

  // Writes a warp's accumulator at the origin, rounded to T.
  template <int kM, int kN>
  __device__ __forceinline__ void store(const Accumulator<kM, kN>& accumulator) const {
    TE_UNROLL
    for (int row = 0; row < kM; row += 16) {
      TE_UNROLL
      for (int col = 0; col < kN; col += kFragmentCols<T>) {
        if constexpr (std::is_same_v<T, float>) {
          const float (&block)[4] = accumulator.blocks[row / 16][col / 8];
          const uint32_t upper = at(row, col, lane / 4, lane % 4 / 2) + lane % 2 * 8;
          ptx::store_shared(upper, block[0], block[1]);
          ptx::store_shared(upper + 8 * kRowBytes, block[2], block[3]);
        } else {
          store(row, col, accumulator.template fragment<T>(row, col));
        }
      }
    }
  }

 private:
  // The address that this lane gives to ldmatrix or stmatrix for the fragment at (row, col). The
  // names tell the order of the fragment's four 8x8 matrices.
  __device__ uint32_t column_major(int row, int col) const {
    return at(row, col, lane % 16, lane / 16);
  }
  __device__ uint32_t row_major(int row, int col) const {
    return at(row, col, lane % 8 + lane / 16 * 8, lane / 8 % 2);
  }

  // The address of chunk 0 or 1 of a row within the fragment at (row, col).
  __device__ uint32_t at(uint32_t row, uint32_t col, uint32_t lane_row, uint32_t chunk) const {
    const uint32_t swizzle = lane_row * kRowBytes / 128 % (kRowBytes / 16);
    const uint32_t corner = address + lane_row * kRowBytes + (chunk ^ swizzle) * 16;
    row += first_row;
    col += first_col;
    return (corner ^ col % kPanelCols * kElementBytes) + col / kPanelCols * kPanelBytes +
           row * kRowBytes;
  }
};

// A warp's kRows rows of a tile as operand A of Accumulator::add_mma. They are loaded once, now, if
// kInRegisters, and otherwise at each use.
template <int kRows, int kCols, bool kInRegisters, class Tile>
__device__ __forceinline__ auto warp_rows_as_a(const Tile& tile, int first_row) {
  const auto load = tile.from(first_row).as_a();
  if constexpr (kInRegisters) {
    return RegisterTile<typename Tile::Element, kRows, kCols>(load);
  } else {
    return load;
  }
}

}  // namespace te::tile
