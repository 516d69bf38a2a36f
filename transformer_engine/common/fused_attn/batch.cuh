// Host code that all attention launches share: the batch's description, tensor maps and tile order.
#pragma once

#include <algorithm>

#include "fused_attn/kernels.cuh"
#include "runtime/gpu.h"
#include "runtime/workspace.h"

namespace te::attn {

// Fails if the attention kernels were not built for this GPU.
void require_target(int device);
int multiprocessors(int device);

// Fills in a Batch except for its order and its lists. Kernels can read it once `prepare` has run.
Batch describe_batch(const NVTEAttnProblem& problem, const NVTEAttnTensors& tensors,
                     Workspace& workspace);
void prepare(const Batch& batch, const NVTEAttnTensors& tensors, cudaStream_t stream);

// A tensor map over (column, row, head, plane), for tiles of `tile_rows` x `tile_cols`.
inline TensorMap map_rows(int device, const Rows& rows, const Sequences& sequences, int heads,
                          int tile_rows, int tile_cols) {
  const NVTEAttnTensor& strided = rows.tensor;
  const GlobalTensor tensor{strided.data,
                            rows.width,
                            {sequences.rows, strided.row_stride},
                            {heads, strided.head_stride},
                            {sequences.planes(), strided.batch_stride}};
  return make_tensor_map(gpu_info(device).compute_capability, tensor,
                         box_for_tile(2, tile_rows, tile_cols));
}

inline bool has_uneven_tiles(const Batch& batch) {
  return batch.window.right != Window::kUnbounded;
}

// Orders the tiles for L2 reuse. `row_bytes` is how much data the tiles of one head share for each
// row of `streamed`.
TileOrder order_tiles(const Batch& batch, const Sequences& tiled, int tile_rows, int heads,
                      const Sequences& streamed, int64_t row_bytes, bool last_tile_first);

// Returns the table's first row that has the problem's dtype and holds both head sizes. There must
// be such a row.
template <class Kernels, size_t kRows>
const Kernels& narrowest(const Kernels (&table)[kRows], const NVTEAttnProblem& problem) {
  return *std::find_if(table, table + kRows, [&](const Kernels& kernels) {
    return kernels.dtype == problem.dtype &&
           kernels.width >= std::max(problem.head_dim, problem.head_dim_v);
  });
}

template <class Arguments>
void launch(const Kernel<Arguments>& kernel, const Arguments& arguments, int device,
            cudaStream_t stream) {
  cudaFuncSetAttribute(kernel.function, cudaFuncAttributeMaxDynamicSharedMemorySize,
                       kernel.shared_bytes);
  const auto blocks = std::min<uint32_t>(arguments.batch.order.count(), multiprocessors(device));
  kernel.function<<<blocks, kThreads, kernel.shared_bytes, stream>>>(arguments);
  check_launch("the attention kernel");
}

}  // namespace te::attn
