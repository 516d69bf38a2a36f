// Runs body(row, item) over a grid, on the host's threads or on a GPU, so that a simple pass is
// written once. Files that include this end in .cu; a host-only build compiles them as C++.
#pragma once

#include <algorithm>

#include "formats/bits.h"
#include "runtime/error.h"
#include "runtime/gpu.h"
#include "runtime/threads.h"

namespace te {
namespace for_each_detail {

constexpr int kItemsPerBlock = 32;  // a warp works along one row
constexpr int kRowsPerBlock = 8;

template <class Body>
TE_VECTORIZED void run_rows(const Body& shared, int64_t begin, int64_t end, int64_t items) {
  const Body body = shared;  // a local copy, which the body's stores cannot alias
  for (int64_t row = begin; row < end; ++row) {
    for (int64_t item = 0; item < items; ++item) body(row, item);
  }
}

#ifdef __CUDACC__
template <class Body, int kResidentBlocks>
__global__ void __launch_bounds__(kItemsPerBlock* kRowsPerBlock, kResidentBlocks)
    for_each_kernel(const __grid_constant__ Body body, uint32_t rows, uint32_t items,
                    uint32_t blocks_across) {
  const uint32_t row = blockIdx.x / blocks_across * kRowsPerBlock + threadIdx.y;
  const uint32_t item = blockIdx.x % blocks_across * kItemsPerBlock + threadIdx.x;
  if (row < rows && item < items) body(row, item);
}
#endif

}  // namespace for_each_detail

// How many neighbouring items a body may have work together: a warp's 32, or 1 on the host.
inline int lanes_of(const Queue& queue) {
  return queue.on_host() ? 1 : for_each_detail::kItemsPerBlock;
}

TE_HOST_DEVICE void sync_warp() {
#ifdef __CUDA_ARCH__
  __syncwarp();
#endif
}

TE_HOST_DEVICE float largest_in_warp(float magnitude) {
#ifdef __CUDA_ARCH__
  return float_of(__reduce_max_sync(0xFFFFFFFFu, bits_of(magnitude)));
#else
  return magnitude;
#endif
}

// For a body that needs many registers, set kResidentBlocks to the blocks per SM. Otherwise ptxas
// spills a register or two to fit one more block.
template <int kResidentBlocks = 0, class Body>
void for_each(const Queue& queue, int64_t rows, int64_t items, const Body& body) {
  using namespace for_each_detail;
  if (rows == 0 || items == 0) return;
  if (queue.on_host()) {
    constexpr int64_t kRowsPerTask = 32, kTypicalElementsPerItem = 4;
    parallel_for(ceil_div(rows, kRowsPerTask), rows * items * kTypicalElementsPerItem,
                 [&](int64_t task) {
                   const int64_t begin = task * kRowsPerTask;
                   run_rows(body, begin, std::min(begin + kRowsPerTask, rows), items);
                 });
    return;
  }
#ifdef __CUDACC__
  const int64_t across = ceil_div(items, kItemsPerBlock);
  const int64_t blocks = across * ceil_div(rows, kRowsPerBlock);
  require(blocks <= INT32_MAX, "a pass over ", rows, " x ", items, " items exceeds one CUDA grid");
  for_each_kernel<Body, kResidentBlocks>
      <<<static_cast<unsigned>(blocks), dim3(kItemsPerBlock, kRowsPerBlock), 0,
         static_cast<cudaStream_t>(queue.stream)>>>(body, static_cast<uint32_t>(rows),
                                                    static_cast<uint32_t>(items),
                                                    static_cast<uint32_t>(across));
  check_launch("for_each_kernel");
#endif
}

}  // namespace te
