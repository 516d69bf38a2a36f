#include "runtime/for_each.h"
#include "runtime/vector.h"

namespace te {
namespace {

struct SumParts {
  const float* parts;
  int64_t count, cols;
  Vector sums;

  TE_HOST_DEVICE void operator()(uint32_t /*row*/, uint32_t col) const {
    constexpr int kBatch = 32;  // loads in flight: there are too few threads to hide their latency
    float total = 0.f;
    for (int64_t first = 0; first < count; first += kBatch) {
      float batch[kBatch];
      TE_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        batch[i] = first + i < count ? parts[(first + i) * cols + col] : 0.f;
      }
      float sum = 0.f;
      TE_UNROLL
      for (const float part : batch) sum += part;
      total += sum;
    }
    sums.store(col, total);
  }
};

}  // namespace

Vector view_vector(const NVTEVector& vector, const char* name) {
  if (vector.data == nullptr) return {};
  require_high_precision(vector.dtype, name);
  require(is_aligned(vector.data, size_of(vector.dtype)), name,
          " is not aligned to its element size");
  return {vector.data, vector.dtype};
}

void sum_parts(const float* parts, int64_t count, int64_t cols, const Vector& sums,
               const Queue& queue) {
  if (sums.data) for_each(queue, 1, cols, SumParts{parts, count, cols, sums});
}

}  // namespace te
