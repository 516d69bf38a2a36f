// TMA stores of whole tiles from shared to global memory (SM90 and SM120).
#pragma once

#include "runtime/error.h"
#include "tile/tma.cuh"

namespace te::tile {

// A tensor map through which a store cannot write outside the tensor.
struct StoreMap {
  TensorMap map;
};

// On an H100, a store to rows that end within a 16-byte chunk overwrites memory after their end. So
// this fails for such rows, which need a padded tensor or ordinary stores.
inline StoreMap make_store_map(int compute_capability, const GlobalTensor& tensor, const Box& box) {
  const int64_t row_bytes = tensor.cols * box.element_bytes;
  require(row_bytes % 16 == 0, "a TMA store needs rows that are multiples of 16 bytes, not ",
          row_bytes);
  return {make_tensor_map(compute_capability, tensor, box)};
}

// Starts storing a tile, from one thread. Elements outside the tensor are not written.
//
// Before this call, each thread that wrote the tile runs ptx::fence_proxy_async() and then meets
// the issuing thread at a barrier. Before the tile is written again, and before the block exits,
// the issuing thread calls ptx::tma_store_wait(); each tile is one of the groups that it counts.
template <class Tile>
__device__ __forceinline__ void tma_store(const Tile& tile, const StoreMap& to,
                                          const Origin& origin) {
  static_assert(Tile::kIsWhole, "TMA copies whole tiles");
  static_assert(Tile::kRows <= 256, "a TMA box has at most 256 rows");
  TE_UNROLL
  for (int panel = 0; panel < Tile::kPanels; ++panel) {
    ptx::tma_store_4d(tile.address + panel * Tile::kPanelBytes, &to.map,
                      origin.col + panel * Tile::kPanelCols, origin.row, origin.inner_batch,
                      origin.outer_batch);
  }
  ptx::tma_store_commit();
}

}  // namespace te::tile
