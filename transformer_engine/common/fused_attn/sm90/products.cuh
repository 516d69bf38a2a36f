// Products of a warpgroup on tiles. A warp's Sums<16, n> are its rows of the warpgroup's 64.
#pragma once

#include "fused_attn/tile.cuh"
#include "ptx/wgmma.cuh"

namespace te::attn::sm90 {

constexpr int kGroupRows = 64, kWarpRows = 16;
constexpr int kSharedLimit = 227 * 1024;

// A tile from (row, col) on, as a function of the place k along the summed axis. That axis runs
// along the rows, or down them if kDown; then `col` is at the start of a panel.
template <bool kDown, class Tile>
__device__ __forceinline__ auto summed(const Tile& tile, uint32_t row, uint32_t col) {
  const uint32_t offset = row * Tile::kRowBytes + col / Tile::kPanel * Tile::kPanelBytes;
  uint32_t corner = (tile.address + offset) / 16;
  ptx::pin(corner);  // descriptors that are computed ahead of a main loop spill
  return [corner](int k) {
    const int step =
        kDown ? k * Tile::kRowBytes : k / Tile::kPanel * Tile::kPanelBytes + k % Tile::kPanel * 2;
    return ptx::shared_operand<kDown, Tile::kRowBytes, Tile::kPanelBytes>(corner + step / 16);
  };
}

template <class Tile>
__device__ __forceinline__ auto along(const Tile& tile, int row = 0) {
  return summed<false>(tile, row, 0);
}

template <class Tile>
__device__ __forceinline__ auto down(const Tile& tile, int row = 0, int col = 0) {
  return summed<true>(tile, row, col);
}

template <int kCols>
__device__ __forceinline__ auto along(const Operand<kWarpRows, kCols>& registers) {
  return [&registers](int k) -> const Matrices& { return registers.blocks[0][k / 16]; };
}

template <int kCols>
__device__ __forceinline__ void pin(Sums<kWarpRows, kCols>& sums) {
  sums.for_each([](float& value, int, int) { ptx::pin(value); });
}

template <int kCols>
__device__ __forceinline__ void pin(Operand<kWarpRows, kCols>& operand) {
  TE_UNROLL
  for (Matrices& block : operand.blocks[0]) {
    TE_UNROLL
    for (uint32_t& word : block.r) ptx::pin(word);
  }
}

// Comes between writing the registers that products read, and starting those.
template <class... Registers>
__device__ __forceinline__ void before_products(Registers&... registers) {
  (pin(registers), ...);
  ptx::wgmma_fence();
}

enum Start { kFresh, kAdding };

// Starts a product, which is one group to wait for.
template <class T, int kDepth, int kCols, class A, class B>
__device__ __forceinline__ void start_product(Start start, Sums<kWarpRows, kCols>& sums, const A& a,
                                              const B& b) {
  TE_UNROLL
  for (int k = 0; k < kDepth; k += 16) {
    ptx::wgmma<T>(sums.blocks[0], a(k), b(k), start == kAdding || k > 0);
  }
  ptx::wgmma_commit();
}

// Waits for all products but the latest kPending. Name the registers that those read or wrote.
// All four warps of a group must do this alike, so it may not stand in a branch of one warp.
template <int kPending, class... Registers>
__device__ __forceinline__ void finish_products(Registers&... registers) {
  ptx::wgmma_wait<kPending>();
  (pin(registers), ...);
}

template <class T, int kCols>
__device__ __forceinline__ Operand<kWarpRows, kCols> rounded(const Sums<kWarpRows, kCols>& sums) {
  return Operand<kWarpRows, kCols>([&](int i, int j) { return sums.template operand<T>(i, j); });
}

// A warpgroup's rows of a tile as a left operand, of which the warps may hold copies.
template <int kCols, bool kInRegisters>
class GroupRows {
 public:
  template <class Tile>
  __device__ __forceinline__ void take(const Tile& tile, int warp) {
    if constexpr (kInRegisters) {
      copy_ = Operand<kWarpRows, kCols>(tile.from(warp * kWarpRows).left());
      pin(copy_);
    }
  }

  template <class Tile>
  __device__ __forceinline__ auto for_group(const Tile& tile, int warp) const {
    if constexpr (kInRegisters) {
      return along(copy_);
    } else {
      return along(tile, warp / 4 * kGroupRows);
    }
  }

  // For Sums::add_product.
  template <class Tile>
  __device__ __forceinline__ auto for_warp(const Tile& tile, int warp) const {
    if constexpr (kInRegisters) {
      return copy_;
    } else {
      return tile.from(warp * kWarpRows).left();
    }
  }

 private:
  Operand<kWarpRows, kCols> copy_;
};

}  // namespace te::attn::sm90
