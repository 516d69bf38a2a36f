// Computes two sums along each row, on the host's threads or with one warp per row. A body has:
//   kRun                   the columns that one call takes
//   kUnroll                the calls whose loads a GPU thread has in flight
//   add(row, col, sums)    adds those columns' terms
//   finish(row, sums)
#pragma once

#include "runtime/for_each.h"

namespace te {

struct RowSums {
  float first, second;
};

namespace sum_rows_detail {

constexpr int kLanes = 32;

template <class Body>
TE_HOST_DEVICE RowSums share_of(const Body& body, uint32_t row, uint32_t cols, uint32_t lane) {
  RowSums sums{};
#ifdef __CUDA_ARCH__
#pragma unroll Body::kUnroll
#endif
  for (uint32_t col = lane * Body::kRun; col < cols; col += kLanes * Body::kRun) {
    body.add(row, col, sums);
  }
  return sums;
}

// A for_each body with one item for each lane on a GPU, and one in all on the host.
template <class Body>
struct SumRow {
  Body body;
  uint32_t cols;

  TE_HOST_DEVICE void operator()(uint32_t row, uint32_t lane) const {
    RowSums sums = share_of(body, row, cols, lane);
#ifdef __CUDA_ARCH__
#pragma unroll
    for (int lanes = 1; lanes < kLanes; lanes *= 2) {
      sums.first += __shfl_xor_sync(0xFFFFFFFFu, sums.first, lanes);
      sums.second += __shfl_xor_sync(0xFFFFFFFFu, sums.second, lanes);
    }
#else
    for (uint32_t other = 1; other < kLanes; ++other) {
      const RowSums share = share_of(body, row, cols, other);
      sums = {sums.first + share.first, sums.second + share.second};
    }
#endif
    if (lane == 0) body.finish(row, sums);
  }
};

static_assert(kLanes == for_each_detail::kItemsPerBlock, "a row's items are one whole warp");

}  // namespace sum_rows_detail

template <class Body>
void sum_rows(const Queue& queue, int64_t rows, int64_t cols, const Body& body) {
  using namespace sum_rows_detail;
  for_each<4>(queue, rows, lanes_of(queue), SumRow<Body>{body, static_cast<uint32_t>(cols)});
}

}  // namespace te
