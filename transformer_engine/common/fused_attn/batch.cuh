// What the launches of all attention kernels share: the batch's description, and its tiles' order.
#pragma once

#include <algorithm>

#include "fused_attn/kernels.cuh"
#include "runtime/gpu.h"
#include "runtime/workspace.h"

namespace te::attn {

// Fails if the card is not among the targets that the attention kernels were built for.
void require_target(int device);
int multiprocessors(int device);

// Everything but the order and the lists. Kernels can read it once `prepare` has run.
Batch describe_batch(const NVTEAttnProblem& problem, const NVTEAttnTensors& tensors,
                     Workspace& workspace);
void prepare(const Batch& batch, const NVTEAttnTensors& tensors, cudaStream_t stream);

inline bool has_uneven_tiles(const Batch& batch) {
  return batch.window.right != Window::kUnbounded;
}

// `row_bytes` is what a head's tiles share in the cache, for each row of `streamed`.
TileOrder order_tiles(const Batch& batch, const Sequences& tiled, int tile_rows, int heads,
                      const Sequences& streamed, int64_t row_bytes, bool last_tile_first);

// The first row of the problem's type that holds both head sizes. There must be one.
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
