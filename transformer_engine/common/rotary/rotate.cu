#include <transformer_engine/rotary.h>

#include "runtime/for_each.h"
#include "runtime/tensor.h"

namespace te {
namespace {

constexpr int kRun = 8;  // values in one access, where everything is aligned

// The body of a for_each over tokens and items. An item is two runs of N features of one head,
// chosen so that they hold both features of each rotated pair.
template <class T, int N>
struct Rotate {
  NVTERotation job;
  NVTEHeads input, output;

  TE_HOST_DEVICE void operator()(uint32_t token, uint32_t item) const {
    const uint32_t inner = uint32_t(job.sizes[1]), in_group = uint32_t(job.sizes[3]);
    const uint32_t in_head = uint32_t(job.head_dim) / (2 * N), width = uint32_t(job.width);
    const uint32_t head = item / in_head, piece = item % in_head;
    const uint32_t index[4] = {token / inner, token % inner, head / in_group, head % in_group};
    const bool rotated = piece * 2 * N < width, halves = rotated && !job.interleaved;
    const uint32_t starts[2] = {halves ? piece * N : piece * 2 * N,
                                halves ? piece * N + width / 2 : piece * 2 * N + N};

    float x[2][N];
    TE_UNROLL
    for (int run = 0; run < 2; ++run) load_run(head_at(input, index) + starts[run], x[run]);
    if (rotated) {
      const int64_t row = index[0] * job.table_strides[0] + index[1] * job.table_strides[1];
      float cos[2][N], sin[2][N];
      TE_UNROLL
      for (int run = 0; run < 2; ++run) {
        load_run(job.cos + row + starts[run], cos[run]);
        load_run(job.sin + row + starts[run], sin[run]);
      }
      if (halves) {
        rotate_pairs<N>(x, cos, sin);
      } else {
        rotate_pairs<1>(x, cos, sin);
      }
    }
    TE_UNROLL
    for (int run = 0; run < 2; ++run) store_run(head_at(output, index) + starts[run], x[run]);
  }

  static TE_HOST_DEVICE T* head_at(const NVTEHeads& heads, const uint32_t (&index)[4]) {
    T* head = static_cast<T*>(heads.data);
    TE_UNROLL
    for (int axis = 0; axis < 4; ++axis) head += index[axis] * heads.strides[axis];
    return head;
  }

  // Rotates the pairs. Counting through both runs, a pair's second feature is kApart after its
  // first.
  template <int kApart>
  TE_HOST_DEVICE void rotate_pairs(float (&x)[2][N], const float (&cos)[2][N],
                                   const float (&sin)[2][N]) const {
    const auto at = [](auto& runs, int i) -> auto& { return runs[i / N][i % N]; };
    TE_UNROLL
    for (int pair = 0; pair < N; ++pair) {
      const int i = kApart == 1 ? 2 * pair : pair, j = i + kApart;
      const float first = at(x, i), second = at(x, j);
      const float into_first = job.transposed ? at(sin, j) : -at(sin, i);
      const float into_second = job.transposed ? -at(sin, i) : at(sin, j);
      at(x, i) = multiply(first, at(cos, i)) + multiply(second, into_first);
      at(x, j) = multiply(second, at(cos, j)) + multiply(first, into_second);
    }
  }
};

// Multiplies the sizes, and fails if the result exceeds the limit on an extent.
int64_t extent(std::initializer_list<int64_t> sizes, const char* what) {
  int64_t product = 1;
  for (const int64_t size : sizes) {
    require(size >= 0 && size <= NVTE_MAX_EXTENT && (product *= size) <= NVTE_MAX_EXTENT,
            "rotation.sizes must give between 0 and ", NVTE_MAX_EXTENT, " ", what);
  }
  return product;
}

void require_elements(const void* data, size_t element, const char* name) {
  require(data != nullptr, name, " is NULL");
  require(is_aligned(data, element), name, " is not aligned to its element size");
}

template <size_t kAxes>
bool holds_runs(const void* data, const int64_t (&strides)[kAxes]) {
  return is_aligned(data, 16) &&
         std::all_of(strides, strides + kAxes, [](int64_t stride) { return stride % kRun == 0; });
}

void rotate(const NVTERotation& job, const NVTEHeads& input, const NVTEHeads& output,
            NVTEStream stream) {
  require_high_precision(job.dtype, "rotation");
  require(
      job.head_dim % 2 == 0 && job.width % 2 == 0 && 0 <= job.width && job.width <= job.head_dim,
      "rotation.width is ", job.width, " and rotation.head_dim is ", job.head_dim,
      "; expected even numbers, of which width is not the larger");
  const int64_t tokens = extent({job.sizes[0], job.sizes[1]}, "tokens");
  const int64_t features = extent({job.sizes[2], job.sizes[3], job.head_dim}, "features a token");
  if (tokens == 0 || features == 0) return;
  require_elements(input.data, size_of(job.dtype), "input.data");
  require_elements(output.data, size_of(job.dtype), "output.data");
  if (job.width > 0) {
    require_elements(job.cos, sizeof(float), "rotation.cos");
    require_elements(job.sin, sizeof(float), "rotation.sin");
  }

  const bool in_runs = job.head_dim % (2 * kRun) == 0 && job.width % (2 * kRun) == 0 &&
                       holds_runs(input.data, input.strides) &&
                       holds_runs(output.data, output.strides) &&
                       holds_runs(job.cos, job.table_strides) && is_aligned(job.sin, 16);
  const DeviceScope scope(job.device);
  const Queue queue{job.device, stream};
  with_high_precision_type(job.dtype, [&](auto zero) {
    using T = decltype(zero);
    if (in_runs) {
      for_each<4>(queue, tokens, features / (2 * kRun), Rotate<T, kRun>{job, input, output});
    } else {
      for_each(queue, tokens, features / 2, Rotate<T, 1>{job, input, output});
    }
  });
}

}  // namespace
}  // namespace te

using namespace te;

NVTEStatus nvte_rotate(const NVTERotation* rotation, const NVTEHeads* input,
                       const NVTEHeads* output, NVTEStream stream) {
  return guarded([&] {
    te::rotate(deref(rotation, "rotation"), deref(input, "input"), deref(output, "output"), stream);
  });
}
