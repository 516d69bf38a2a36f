// Block-sparse lists as the kernels read them: checked, sorted, and transposed for the backward
// pass.
#pragma once

#include <transformer_engine/fused_attn.h>

#include "runtime/platform.h"

namespace te::attn {

constexpr int kBlock = kNVTEAttnBlock;

// Row i of a block sees column j if bit j % 32 of rows[i][j / 32] is set.
struct alignas(16) Pattern {
  uint32_t rows[kBlock][kBlock / 32];
};

struct Visit {
  static constexpr int kWhole = -1;
  int block;    // of columns
  int pattern;  // or kWhole
};

// For each block of rows, the blocks of columns to visit. In both the lists and the patterns, rows
// are queries in the forward pass and keys in the backward pass. A list is strictly increasing, and
// omits blocks that the Mask hides entirely.
struct BlockLists {
  const int* counts;    // [plane, query head, block of rows]; null if attention is dense
  const Visit* visits;  // the same, times `width`
  // Like `visits`, in a deterministic backward pass: how many earlier blocks of keys visit that
  // block of queries.
  const int* turns;
  const Pattern* patterns;
  int heads, blocks, width;

  TE_HOST_DEVICE bool sparse() const { return counts != nullptr; }
  TE_HOST_DEVICE int64_t list(int plane, int head, int row) const {
    return (int64_t{plane} * heads + head) * blocks + static_cast<unsigned>(row) / kBlock;
  }
};

}  // namespace te::attn
