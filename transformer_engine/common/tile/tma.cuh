// TMA loads of whole tiles from global to shared memory (SM90 and SM120). One thread issues each
// load. The tensor map must have been made with the tile's box().
#pragma once

#include "ptx/tma.cuh"
#include "tile/shared_tile.cuh"

namespace te::tile {

// Where a tile starts in a GlobalTensor, in elements. `col` is a multiple of 16 bytes.
struct Origin {
  int row, col;
  int inner_batch = 0, outer_batch = 0;
};

// Starts loading a tile. Elements outside the tensor arrive as zeros. The mbarrier must be told to
// expect Tile::kBytes, wherever the tile lies.
template <class Tile>
__device__ __forceinline__ void tma_load(const Tile& tile, const TensorMap& map, uint32_t barrier,
                                         const Origin& origin) {
  static_assert(Tile::kIsWhole, "TMA copies whole tiles");
  static_assert(Tile::kRows <= 256, "a TMA box has at most 256 rows");
  TE_UNROLL
  for (int panel = 0; panel < Tile::kPanels; ++panel) {
    ptx::tma_load_4d(tile.address + panel * Tile::kPanelBytes, &map, barrier,
                     origin.col + panel * Tile::kPanelCols, origin.row, origin.inner_batch,
                     origin.outer_batch);
  }
}

}  // namespace te::tile
