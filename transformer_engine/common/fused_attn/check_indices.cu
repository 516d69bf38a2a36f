// The pass that turns malformed cu_seqlens, lengths and block lists into NaN, on the host or a GPU.
//
// A thread block checks one part of one plane's indices. If it finds a mistake it fills that plane
// of the results by itself, which is slow but needs no workspace and no second launch.
#include <transformer_engine/attn_indices.h>

#include <algorithm>

#include "formats/bits.h"
#include "fused_attn/blocks.h"
#include "runtime/error.h"
#include "runtime/gpu.h"
#include "runtime/tensor.h"

namespace te::attn {
namespace {

constexpr int kCheckThreads = 256, kMostParts = 64;

// One of `count` threads, or warps, that share a loop.
struct Share {
  int index, count;
};

TE_HOST_DEVICE bool is_malformed(const NVTEAttnSide& side, int64_t sequence) {
  int64_t room = side.rows;
  if (side.cu_seqlens) {
    const int64_t start = side.cu_seqlens[sequence], end = side.cu_seqlens[sequence + 1];
    if ((sequence == 0 && start != 0) || end < start || end > side.rows) return true;
    room = end - start;
  }
  const int64_t length = side.lengths ? side.lengths[sequence] : room;
  return length < 0 || length > room || length > side.longest;
}

struct Check {
  NVTEAttnIndices indices;
  NVTEAttnResult results[kNVTEMostAttnResults];
  int result_count;
  int query_blocks, key_blocks;

  TE_HOST_DEVICE bool packed() const { return indices.queries.cu_seqlens != nullptr; }
  TE_HOST_DEVICE int lists_per_plane() const {
    return indices.list_width == 0 ? 0 : int(indices.heads) * query_blocks;
  }

  TE_HOST_DEVICE bool has_malformed_sequence(int plane, Share thread) const {
    const int64_t end = packed() ? indices.batch : plane + 1;
    for (int64_t sequence = plane + thread.index; sequence < end; sequence += thread.count) {
      if (is_malformed(indices.queries, sequence) || is_malformed(indices.keys, sequence)) {
        return true;
      }
    }
    return false;
  }

  TE_HOST_DEVICE bool has_malformed_list(int plane, Share thread) const {
    const NVTEAttnBlocks& blocks = indices.blocks;
    bool malformed = false;
    for (int i = thread.index; i < lists_per_plane(); i += thread.count) {
      const int64_t list =
          plane * blocks.batch_stride + i / query_blocks * blocks.head_stride + i % query_blocks;
      const int count = blocks.counts[list];
      if (count < 0 || count > indices.list_width) return true;
      const int64_t first = list * indices.list_width;
      for (int64_t entry = first; entry < first + count; ++entry) {
        const int block = blocks.indices[entry];
        const int pattern = blocks.pattern_indices ? blocks.pattern_indices[entry] : Visit::kWhole;
        malformed |= block < 0 || block >= key_blocks;
        malformed |= pattern < Visit::kWhole || pattern >= indices.patterns;
      }
    }
    return malformed;
  }

  // A float whose bits are all set is NaN, whatever its size.
  TE_HOST_DEVICE void fill_with_nan(int plane, Share warp, Share lane) const {
    for (int i = 0; i < result_count; ++i) {
      const NVTEAttnResult& result = results[i];
      const NVTEAttnTensor& tensor = result.tensor;
      const int words = result.element_size / 2;  // in an element
      for (int64_t row = warp.index; row < result.rows; row += warp.count) {
        for (int64_t head = 0; head < result.heads; ++head) {
          const int64_t first =
              plane * tensor.batch_stride + row * tensor.row_stride + head * tensor.head_stride;
          uint16_t* const line = static_cast<uint16_t*>(tensor.data) + first * words;
          for (int64_t j = lane.index; j < result.width * words; j += lane.count) line[j] = 0xFFFF;
        }
      }
    }
  }
};

#ifdef __CUDACC__
// The grid is [planes, parts].
__global__ void __launch_bounds__(kCheckThreads)
    check_indices_kernel(const __grid_constant__ Check check) {
  const int plane = blockIdx.x, thread = threadIdx.x;
  const Share in_plane{int(blockIdx.y) * kCheckThreads + thread, int(gridDim.y) * kCheckThreads};
  const bool malformed =
      check.has_malformed_sequence(plane, in_plane) || check.has_malformed_list(plane, in_plane);
  if (__syncthreads_or(malformed)) {
    check.fill_with_nan(plane, {thread / 32, kCheckThreads / 32}, {thread % 32, 32});
  }
}
#endif

void require_size(int64_t size, int64_t most, const char* name) {
  require(size >= 0 && size <= most, name, " is ", size, "; it must be from 0 to ", most);
}

Check describe(const NVTEAttnIndices& indices, const NVTEAttnResult* results, int count) {
  require_size(indices.batch, INT32_MAX, "batch");
  require_size(indices.list_width, NVTE_MAX_SPARSE_EXTENT, "list_width");
  require_size(count, kNVTEMostAttnResults, "count");
  require(!indices.queries.cu_seqlens == !indices.keys.cu_seqlens,
          "cu_seqlens must be set for both the queries and the keys, or for neither");
  for (const NVTEAttnSide& side : {indices.queries, indices.keys}) {
    require(is_aligned(side.cu_seqlens, 4) && is_aligned(side.lengths, 4),
            "cu_seqlens and lengths must be 4-byte aligned");
  }
  Check check{indices, {}, count, 0, 0};
  if (indices.list_width != 0) {
    require(!check.packed(), "packed sequences take no block lists");
    require(indices.blocks.counts && indices.blocks.indices,
            "blocks.counts or blocks.indices is NULL");
    require_size(indices.queries.rows, NVTE_MAX_SPARSE_EXTENT, "queries.rows");
    require_size(indices.keys.rows, NVTE_MAX_SPARSE_EXTENT, "keys.rows");
    check.query_blocks = int(ceil_div(indices.queries.rows, kBlock));
    check.key_blocks = int(ceil_div(indices.keys.rows, kBlock));
    require_size(indices.heads, (1 << 30) / std::max(check.query_blocks, 1), "heads");
  }
  for (int i = 0; i < count; ++i) {
    const NVTEAttnResult& result = check.results[i] = (&deref(results, "results"))[i];
    const int size = result.element_size;
    require(size == 2 || size == 4 || size == 8, "a result's element_size is ", size,
            "; it must be 2, 4 or 8");
    require(result.rows == 0 || (result.tensor.data && is_aligned(result.tensor.data, size)),
            "a result's data is NULL or not aligned to its elements");
  }
  return check;
}

void run(const Check& check, [[maybe_unused]] NVTEStream stream) {
  const int planes = check.packed() ? 1 : int(check.indices.batch);
  if (check.indices.device == kNVTEHost) {
    constexpr Share kAlone{0, 1};
    for (int plane = 0; plane < planes; ++plane) {
      if (check.has_malformed_sequence(plane, kAlone) || check.has_malformed_list(plane, kAlone)) {
        check.fill_with_nan(plane, kAlone, kAlone);
      }
    }
    return;
  }
  const DeviceScope scope(check.indices.device);
#ifdef __CUDACC__
  if (planes == 0) return;
  const int64_t parts =
      std::clamp<int64_t>(ceil_div(check.lists_per_plane(), kCheckThreads), 1, kMostParts);
  check_indices_kernel<<<dim3(planes, unsigned(parts)), kCheckThreads, 0,
                         static_cast<cudaStream_t>(stream)>>>(check);
  check_launch("the check of the attention's indices");
#endif
}

}  // namespace
}  // namespace te::attn

using namespace te;

NVTEStatus nvte_attn_check_indices(const NVTEAttnIndices* indices, const NVTEAttnResult* results,
                                   int count, NVTEStream stream) {
  return guarded(
      [&] { attn::run(attn::describe(deref(indices, "indices"), results, count), stream); });
}
