// Where the sequences lie, and the order in which thread blocks take their tiles.
#pragma once

#include <cstdint>

#include "fused_attn/mask.h"

namespace te::attn {

// A sequence owns `extent` rows from `start`. The first `length` are tokens, and the rest padding.
struct Span {
  int start, length, extent;
};

struct TilePlace {
  int sequence;
  int row;  // within the sequence; a spare tile's is not below the extent
};

// The queries or the keys of a batch. A plane is an index along the tensors' batch axis: one
// sequence, or all of them if they are packed.
struct Sequences {
  int batch, rows;
  bool packed;
  const int* starts;   // if packed, [batch + 1], rising from 0 to `rows`
  const int* lengths;  // null, or [batch] with any values

  TE_HOST_DEVICE int planes() const { return packed ? 1 : batch; }

  TE_HOST_DEVICE Span span(int sequence) const {
    const int start = packed ? starts[sequence] : 0;
    const int extent = packed ? starts[sequence + 1] - start : rows;
    return {start, lengths ? most(least(lengths[sequence], extent), 0) : extent, extent};
  }

  // The number of tiles in a plane. Each sequence starts a new tile. Allowing one spare tile for
  // each packed sequence lets us number them without a prefix sum or the longest length.
  TE_HOST_DEVICE int tiles(int size) const {
    return packed ? rows / size + batch : (rows + size - 1) / size;
  }

  TE_HOST_DEVICE int first_tile(int sequence, unsigned size) const {
    return packed ? starts[sequence] / size + sequence : 0;
  }

  TE_HOST_DEVICE TilePlace locate(int plane, int tile, int size) const {
    if (!packed) return {plane, tile * size};
    int sequence = 0;
    for (int past = batch; past - sequence > 1;) {
      const int middle = (sequence + past) >> 1;
      (first_tile(middle, size) <= tile ? sequence : past) = middle;
    }
    return {sequence, (tile - first_tile(sequence, size)) * size};
  }
};

// The order in which blocks take the tiles of all heads and planes. Under a causal mask the long
// tiles should come first, but only `group` heads at a time fit the L2 cache. So the heads go in
// groups, and each group's tiles run from long to short.
struct TileOrder {
  uint32_t planes, heads, tiles, group;
  bool last_tile_first;

  struct Item {
    int plane, head, tile;
  };

  TE_HOST_DEVICE uint32_t count() const { return planes * heads * tiles; }

  TE_HOST_DEVICE Item operator[](uint32_t index) const {
    // Counting from the end puts the incomplete group first, where its poor balance costs nothing.
    const uint32_t remaining = count() - 1 - index;
    const uint32_t first = remaining / (group * tiles) * group;
    const uint32_t size = least(group, planes * heads - first);
    const uint32_t within = remaining - first * tiles;
    const uint32_t head = first + within % size, rank = within / size;
    return {static_cast<int>(head / heads), static_cast<int>(head % heads),
            static_cast<int>(last_tile_first ? rank : tiles - 1 - rank)};
  }
};

}  // namespace te::attn
