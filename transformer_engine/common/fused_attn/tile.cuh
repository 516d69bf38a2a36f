// A tile of 16-bit values in shared memory, in the copy engine's swizzled layout.
#pragma once

#include "fused_attn/kernels.cuh"
#include "ptx/sync.cuh"

namespace te::attn {

// Each panel is [kRows, kPanel]. The 16-byte pieces of a row are permuted by the address's bits
// from the seventh up, which spreads any eight rows over all the banks.
template <int kRows_, int kCols>
struct Tile {
  static constexpr int kRows = kRows_, kPanel = panel_width(kCols), kPanels = kCols / kPanel;
  static constexpr int kRowBytes = 2 * kPanel, kPanelBytes = kRows * kRowBytes;
  static constexpr int kBytes = kPanels * kPanelBytes;
  static_assert(kRows % 16 == 0 && kCols % 32 == 0, "panels must be multiples of 1024 bytes");

  struct Storage {
    uint4 panels[kPanels][kPanelBytes / 16];
  };

  // Of a row's 16-byte piece, in the first panel.
  TE_HOST_DEVICE static uint32_t offset(uint32_t row, uint32_t piece) {
    const uint32_t swizzle = row * kRowBytes / 128 % (kRowBytes / 16);
    return row * kRowBytes + (piece ^ swizzle) * 16;
  }

  uint32_t address;  // a multiple of 1024
  uint32_t first_row = 0, first_col = 0;
  // Read afresh for each use of a tile: addresses that are kept across a main loop spill.
  uint32_t lane = ptx::read_lane();

  __device__ explicit Tile(Storage& storage) : address(ptx::shared_address(&storage)) {}

  // The part of the tile from (row, col) on. Coordinates are multiples of 16 throughout.
  __device__ Tile from(int row, int col = 0) const {
    Tile part = *this;
    part.first_row += row;
    part.first_col += col;
    return part;
  }

  // The tile, or its transpose, as an operand of Sums::add_product.
  __device__ auto left() const {
    return [*this](int row, int k) { return ptx::load_matrices(down(row, k)); };
  }
  __device__ auto right() const {
    return [*this](int k, int col) { return ptx::load_matrices_transposed(down(k, col)); };
  }
  __device__ auto left_transposed() const {
    return [*this](int row, int k) { return ptx::load_matrices_transposed(across(k, row)); };
  }
  __device__ auto right_transposed() const {
    return [*this](int k, int col) { return ptx::load_matrices(across(col, k)); };
  }

  __device__ void store(int row, int col, const Matrices& block) const {
    ptx::store_matrices(down(row, col), block);
  }

 private:
  // This lane's address in a block whose four 8x8 matrices run down first, or across first.
  __device__ uint32_t down(int row, int col) const { return at(row, col, lane % 16, lane / 16); }
  __device__ uint32_t across(int row, int col) const {
    return at(row, col, lane % 8 + lane / 16 * 8, lane / 8 % 2);
  }

  __device__ uint32_t at(uint32_t row, uint32_t col, uint32_t lane_row, uint32_t piece) const {
    const uint32_t swizzle = lane_row * kRowBytes / 128 % (kRowBytes / 16);
    const uint32_t corner = address + lane_row * kRowBytes + (piece ^ swizzle) * 16;
    row += first_row;
    col += first_col;
    return (corner ^ col % kPanel * 2) + col / kPanel * kPanelBytes + row * kRowBytes;
  }
};

// A warp's rows of a tile as a left operand: loaded now, or at each use.
template <int kRows, int kCols, bool kInRegisters, class Tile>
__device__ __forceinline__ auto left_operand(const Tile& tile, int first_row) {
  const auto load = tile.from(first_row).left();
  if constexpr (kInRegisters) {
    return Operand<kRows, kCols>(load);
  } else {
    return load;
  }
}

}  // namespace te::attn
