// Which keys the queries of one sequence see. Every mask is a band around a diagonal.
#pragma once

#include "runtime/platform.h"

namespace te::attn {

TE_HOST_DEVICE constexpr int least(int a, int b) { return a < b ? a : b; }
TE_HOST_DEVICE constexpr int most(int a, int b) { return a > b ? a : b; }

struct Range {
  int begin, end;

  TE_HOST_DEVICE bool empty() const { return begin >= end; }
  TE_HOST_DEVICE bool meets(int first, int count) const {
    return first < end && first + count > begin;
  }
  TE_HOST_DEVICE bool covers(int first, int count) const {
    return first >= begin && first + count <= end;
  }
};

struct Window {
  static constexpr int kUnbounded = 1 << 29;  // twice the longest sequence
  int left, right;
  bool bottom_right;
};

// Row i sees the columns from i + low to i + high. Rows are queries unless the mask is transposed.
struct Mask {
  int rows, cols, low, high;

  TE_HOST_DEVICE static Mask of(const Window& window, int queries, int keys) {
    const int shift = window.bottom_right ? keys - queries : 0;
    return {queries, keys, shift - window.left, shift + window.right};
  }

  TE_HOST_DEVICE Mask transposed() const { return {cols, rows, -high, -low}; }

  // The columns that any of `count` rows sees; {0, 0} if there are none.
  TE_HOST_DEVICE Range seen_by_any(int first, int count) const {
    const Range seen{most(first + low, 0), least(least(first + count, rows) + high, cols)};
    return first >= rows || seen.empty() ? Range{0, 0} : seen;
  }

  // The columns that need no masking for these rows.
  TE_HOST_DEVICE Range seen_by_all(int first, int count) const {
    if (first + count > rows) return {0, 0};
    return {most(first + count - 1 + low, 0), least(first + high + 1, cols)};
  }

  // Given that the tile of `size` rows at `first` sees the column tile at `col`, returns how many
  // earlier row tiles see that column tile too.
  TE_HOST_DEVICE int tiles_before(int first, unsigned size, int col) const {
    return first / size - most(col - high, 0) / size;
  }
};

}  // namespace te::attn
