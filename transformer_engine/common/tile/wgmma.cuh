// Hopper's asynchronous warpgroup MMA on tiles: D[64, N] += A[64, K] B[K, N].
//
// Each warp holds 16 rows of D as an Accumulator<16, N>. B is in shared memory, and A in shared
// memory or registers. Their element types select the instruction. The order of calls is:
//
//   fence_mma_registers(d);
//   start_mma<kK>(kAccumulate, d, k_major(a), k_major(b));
//   wait_for_mmas<0>(d);
//
// With FP8 operands the accumulator keeps only about 14 bits. Add it to a separate FP32 total at
// intervals, or a long sum stops growing.
#pragma once

#include "ptx/wgmma.cuh"
#include "tile/shared_tile.cuh"

namespace te::tile::sm90 {

constexpr int kWarpgroupRows = 64, kWarpRows = 16;
constexpr int kSharedLimit = 227 * 1024;

// Whether a kernel may be launched in clusters of several blocks.
enum Clustering { kAnyCluster, kNoCluster };

// An operand in shared memory. Calling it returns the matrix descriptor for the instruction at `k`.
template <class Tile, bool kMnMajor>
class SharedOperand {
 public:
  using Element = typename Tile::Element;
  static_assert(Tile::kIsWhole, "pass the row to k_major or mn_major, not to from()");

  __device__ __forceinline__ SharedOperand(uint32_t address, uint32_t row, uint32_t col) {
    const uint32_t offset = row * Tile::kRowBytes + col / Tile::kPanelCols * Tile::kPanelBytes;
    start_ = (address + offset) / 16;
    ptx::pin(start_);  // otherwise the descriptors are computed ahead of a main loop, and spill
  }

  __device__ __forceinline__ ptx::MatrixDescriptor<kMnMajor> operator()(int k) const {
    const int offset = kMnMajor ? k * Tile::kRowBytes
                                : k / Tile::kPanelCols * Tile::kPanelBytes +
                                      k % Tile::kPanelCols * Tile::kElementBytes;
    return ptx::matrix_descriptor<kMnMajor, Tile::kRowBytes, Tile::kPanelBytes>(start_ +
                                                                                offset / 16);
  }

 private:
  uint32_t start_;  // in units of 16 bytes
};

// Operand A in registers. Calling it returns the fragment for the instruction at `k`.
template <class T, int kCols>
struct RegisterOperand {
  using Element = T;
  const RegisterTile<T, kWarpRows, kCols>& tile;

  __device__ __forceinline__ const Matrices& operator()(int k) const {
    return tile.fragments[0][k / kFragmentCols<T>];
  }
};

// A tile that is stored as [M, K] or [N, K], from `row` on, as an operand.
template <class Tile>
__device__ __forceinline__ SharedOperand<Tile, false> k_major(const Tile& tile, int row = 0) {
  return SharedOperand<Tile, false>(tile.address, row, 0);
}

template <class T, int kCols>
__device__ __forceinline__ RegisterOperand<T, kCols> k_major(
    const RegisterTile<T, kWarpRows, kCols>& tile) {
  return {tile};
}

// A 16-bit tile that is stored as [K, M] or [K, N], from (row, col) on, as an operand. `col` is the
// start of a panel.
//
// In a cluster, the high bits of a shared address hold the block's rank. They would spill into the
// descriptor's distance between panels, so they are masked; kNoCluster saves that instruction. A
// K-major operand does not use that distance.
template <Clustering kClustering = kAnyCluster, class Tile>
__device__ __forceinline__ SharedOperand<Tile, true> mn_major(const Tile& tile, int row = 0,
                                                              int col = 0) {
  constexpr uint32_t kWithinBlock = 0x3FFFF;
  const uint32_t address = kClustering == kNoCluster ? tile.address : tile.address & kWithinBlock;
  return SharedOperand<Tile, true>(address, row, col);
}

// Keeps the compiler from moving uses of these registers across a wgmma fence or wait.
template <int kCols>
__device__ __forceinline__ void pin(Accumulator<kWarpRows, kCols>& accumulator) {
  accumulator.for_each([](float& value, int, int) { ptx::pin(value); });
}

template <class T, int kCols>
__device__ __forceinline__ void pin(RegisterTile<T, kWarpRows, kCols>& tile) {
  TE_UNROLL
  for (Matrices& fragment : tile.fragments[0]) {
    TE_UNROLL
    for (uint32_t& word : fragment.r) ptx::pin(word);
  }
}

// Call this before starting MMAs, with the accumulators and register tiles that they will read.
template <class... Registers>
__device__ __forceinline__ void fence_mma_registers(Registers&... registers) {
  (pin(registers), ...);
  ptx::wgmma_fence();
}

enum MmaMode { kOverwrite, kAccumulate };

// Starts d = a b or d += a b over kK elements, and commits the instructions as one group.
template <int kK, int kCols, class A, class B>
__device__ __forceinline__ void start_mma(MmaMode mode, Accumulator<kWarpRows, kCols>& d,
                                          const A& a, const B& b) {
  constexpr int kStep = kFragmentCols<typename A::Element>;
  static_assert(kK % kStep == 0);
  TE_UNROLL
  for (int k = 0; k < kK; k += kStep) {
    ptx::wgmma<typename A::Element, typename B::Element>(d.blocks[0], a(k), b(k),
                                                         mode == kAccumulate || k > 0);
  }
  ptx::wgmma_commit();
}

// Waits until at most kPending groups are still running. Pass the registers that the finished
// groups read or wrote. All four warps must make the same call, so it may not stand in a branch
// that only some of them take.
template <int kPending, class... Registers>
__device__ __forceinline__ void wait_for_mmas(Registers&... registers) {
  ptx::wgmma_wait<kPending>();
  (pin(registers), ...);
}

// A warpgroup's 64 rows of a shared tile as operand A. If kInRegisters, load() copies them into
// registers once; otherwise each MMA reads shared memory. `warp` counts the consumer warps.
template <class T, int kCols, bool kInRegisters>
class WarpgroupRows {
 public:
  template <class Tile>
  __device__ __forceinline__ void load(const Tile& tile, int warp) {
    if constexpr (kInRegisters) {
      copy_ = RegisterTile<T, kWarpRows, kCols>(tile.from(warp * kWarpRows).as_a());
      pin(copy_);
    }
  }

  // The operand for start_mma.
  template <class Tile>
  __device__ __forceinline__ auto for_warpgroup(const Tile& tile, int warp) const {
    if constexpr (kInRegisters) {
      return k_major(copy_);
    } else {
      return k_major(tile, warp / 4 * kWarpgroupRows);
    }
  }

  // The warp's own 16 rows, for Accumulator::add_mma.
  template <class Tile>
  __device__ __forceinline__ auto for_warp(const Tile& tile, int warp) const {
    if constexpr (kInRegisters) {
      return copy_;
    } else {
      return tile.from(warp * kWarpRows).as_a();
    }
  }

 private:
  RegisterTile<T, kWarpRows, kCols> copy_;
};

}  // namespace te::tile::sm90
