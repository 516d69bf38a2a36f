// Tensor maps: the descriptors from which TMA learns a tensor's shape and the size of its copies.
#pragma once

#include <cstdint>

#include "runtime/platform.h"

namespace te::tile {

// A CUtensorMap, whose own alignment MSVC refuses in a kernel argument. Pass it inside a
// __grid_constant__ parameter.
struct alignas(64) TensorMap {
  uint64_t opaque[16];
};

// A matrix in global memory with contiguous rows, or a batch of matrices along two outer axes, such
// as attention's heads and sequences. `data` and the strides are multiples of 16 bytes.
struct GlobalTensor {
  struct Axis {
    int64_t size = 1, stride = 0;  // in elements; the stride is ignored if the size is 1
  };

  const void* data;
  int64_t cols;
  Axis rows, inner_batch{}, outer_batch{};
};

// What one TMA instruction copies. A row of it is 64 or 128 bytes, which is also its swizzle.
struct Box {
  int element_bytes, rows, cols;
};

// The box that covers a tile's rows and the widest panel that divides its columns.
TE_HOST_DEVICE constexpr Box box_for_tile(int element_bytes, int rows, int cols) {
  const int row_bytes = cols * element_bytes % 128 == 0 ? 128 : 64;
  return {element_bytes, rows, row_bytes / element_bytes};
}

// Encodes a map on the host, without touching the GPU. No axis may be empty.
TensorMap make_tensor_map(int compute_capability, const GlobalTensor& tensor, const Box& box);

}  // namespace te::tile
