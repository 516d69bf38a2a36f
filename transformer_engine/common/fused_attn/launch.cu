// Chooses the kernels for a problem, lays out their workspace and launches them.
#include <algorithm>

#include "fused_attn/blocks.cuh"
#include "fused_attn/kernels.cuh"
#include "fused_attn/request.h"
#include "fused_attn/softmax.cuh"
#include "gemm/workspace.h"
#include "runtime/error.h"
#include "runtime/gpu.h"

namespace te::attn {
namespace {

// A third of the H100's L2 cache, whose two halves each keep their own copy of what they read.
constexpr int64_t kCacheBudget = 16 << 20;

struct Built {
  NVTEAttnKernels family;
  Kernels kernels;
};

NVTEAttnKernels choose_family(const NVTEAttnProblem& problem) {
  const int capability = card(problem.device).compute_capability;
  if (problem.kernels == kNVTEAttnSm90 && capability != 90) {
    fail(kNVTENotSupported, "the SM90 attention kernels do not run on SM", capability);
  }
  if (capability != 90 && capability / 10 != 12) {
    fail(kNVTENotSupported, "the core's attention kernels run on SM120, SM121 and SM90, not on SM",
         capability);
  }
  if (problem.kernels != kNVTEAttnFastest) return NVTEAttnKernels(problem.kernels);
  return capability == 90 ? kNVTEAttnSm90 : kNVTEAttnSm120;
}

// The narrowest that hold both head sizes. The copy engine pads them with zeros.
const Kernels& choose_kernels(const NVTEAttnProblem& problem, bool backward) {
  static const Built table[] = {
#include "kernels.inc"
  };
  const NVTEAttnKernels wanted = choose_family(problem);
  const int64_t width = std::max(problem.head_dim, problem.head_dim_v);
  int widest = 0;
  for (const Built& row : table) {
    if (row.family != wanted || (backward && !row.kernels.backward.function)) continue;
    if (row.kernels.dtype == problem.dtype && row.kernels.width >= width) return row.kernels;
    widest = row.kernels.width;
  }
  if (widest == 0) {
    fail(kNVTENotSupported, "this build has no SM90 attention; it needs 90a in NVTE_CUDA_ARCHS");
  }
  fail(kNVTENotSupported, "the head size ", width, " is above the ", widest, " of the fused ",
       backward ? "backward" : "forward", " kernels");
}

template <class Kernel>
const Kernel& choose(const NVTEAttnProblem& problem, const Kernel& dense, const Kernel& sparse) {
  return problem.list_width != 0 && sparse.function ? sparse : dense;
}

// Copies starts so that they rise from 0 to `rows` whatever the caller's values, and so that rows
// before the first sequence and after the last belong to empty ones.
__device__ void clean_starts(const int* given, const Sequences& to) {
  auto* const starts = const_cast<int*>(to.starts);
  int highest = 0;
  for (int first = 0; first <= to.batch; first += 32) {
    const int i = first + lane_index();
    int start = i == 0 ? 0 : i < to.batch ? least(given[i - 1], to.rows) : to.rows;
    for (int step = 1; step < 32; step *= 2) {
      start = most(start, __shfl_up_sync(kWholeWarp, start, step));
    }
    start = most(start, highest);
    if (i <= to.batch) starts[i] = start;
    highest = __shfl_sync(kWholeWarp, start, 31);
  }
}

__device__ void clean_lengths(const int* given, const Sequences& to) {
  auto* const lengths = const_cast<int*>(to.lengths);
  for (int i = lane_index(); i < to.batch; i += 32) {
    lengths[i] = i == 0 || i == to.batch - 1 ? 0 : given ? given[i - 1] : to.rows;
  }
}

// One warp.
__global__ void prepare_kernel(const Batch batch, const NVTEAttnTensors tensors) {
  if (lane_index() == 0) *batch.taken = 0;
  if (!batch.queries.packed) return;
  clean_starts(tensors.cu_seqlens_q, batch.queries);
  clean_starts(tensors.cu_seqlens_kv, batch.keys);
  clean_lengths(tensors.lengths_q, batch.queries);
  clean_lengths(tensors.lengths_kv, batch.keys);
}

// Packed sequences get an empty one before and after them, and are described by prepare_kernel.
Batch describe_batch(const NVTEAttnProblem& problem, const NVTEAttnTensors& tensors,
                     Workspace& workspace) {
  const auto sequences = [&](int64_t rows, const int* lengths) -> Sequences {
    if (!problem.packed) return {int(problem.batch), int(rows), false, nullptr, lengths};
    const int count = int(problem.batch) + 2;
    return {count, int(rows), true, workspace.take<int>(count + 1), workspace.take<int>(count)};
  };
  const auto bound = [](int64_t window) {
    return window < 0 || window > Window::kUnbounded ? Window::kUnbounded : int(window);
  };
  return {sequences(problem.rows_q, tensors.lengths_q),
          sequences(problem.rows_kv, tensors.lengths_kv),
          {bound(problem.window_left), bound(problem.window_right), problem.bottom_right != 0},
          int(problem.heads),
          int(problem.heads / problem.kv_heads),
          problem.scale,
          problem.scale * kLog2E,
          {},
          workspace.take<unsigned>(1),
          {}};
}

int multiprocessors(int device) {
  int count = 1;
  cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, device);
  return count;
}

bool has_uneven_tiles(const Batch& batch) { return batch.window.right != Window::kUnbounded; }

// Into how many parts the backward pass splits each group of query heads: the fewest that keep the
// card busy. One part needs no further pass, but with few KV heads it makes too few tiles.
int count_parts(const NVTEAttnProblem& problem, const Batch& batch) {
  const int64_t card_size = multiprocessors(problem.device);
  const int64_t tiles = batch.keys.planes() * problem.kv_heads *
                        ceil_div(problem.rows_kv, choose_kernels(problem, true).backward.keys);
  for (int parts = 1; parts < batch.group; ++parts) {
    if (batch.group % parts != 0) continue;
    // The longest causal tile takes twice the average, and even tiles run in whole waves.
    const int64_t room =
        has_uneven_tiles(batch) ? 2 * card_size : round_up(tiles * parts, card_size);
    if (tiles * parts >= 0.85 * room) return parts;
  }
  return batch.group;
}

struct BackwardWorkspace {
  BackwardWorkspace(const NVTEAttnProblem& problem, const Batch& batch, Workspace& workspace)
      : parts(count_parts(problem, batch)) {
    const Kernels& kernels = choose_kernels(problem, true);
    const int rows = kernels.backward.queries, per_head = batch.queries.tiles(rows);
    tile_count = batch.queries.planes() * problem.heads * per_head;
    tiles = {per_head, workspace.take<float>(tile_count * 2 * rows),
             workspace.take<float>(tile_count * rows * kernels.width),
             problem.deterministic ? workspace.take<int>(tile_count) : nullptr};
    if (parts == 1) return;
    const int64_t row = problem.kv_heads * parts * kernels.width, plane = problem.rows_kv * row;
    for (NVTEAttnTensor* tensor : {&dk_parts, &dv_parts}) {
      *tensor = {workspace.take<uint16_t>(batch.keys.planes() * plane), plane, row, kernels.width};
    }
  }

  int parts;
  int64_t tile_count;
  QueryTiles tiles;
  NVTEAttnTensor dk_parts{}, dv_parts{};
};

// `row_bytes` is what a head's tiles share in the cache, for each row of `streamed`.
TileOrder order_tiles(const Batch& batch, const Sequences& tiled, int tile_rows, int heads,
                      const Sequences& streamed, int64_t row_bytes, bool last_tile_first) {
  const int64_t length = ceil_div(streamed.rows, streamed.packed ? streamed.batch - 2 : 1);
  const int64_t fitting = has_uneven_tiles(batch) ? kCacheBudget / (length * row_bytes) : 1;
  const int64_t group = std::clamp<int64_t>(fitting, 1, tiled.planes() * heads);
  return {uint32_t(tiled.planes()), uint32_t(heads), uint32_t(tiled.tiles(tile_rows)),
          uint32_t(group), last_tile_first};
}

void prepare(const Batch& batch, const NVTEAttnTensors& tensors, cudaStream_t stream) {
  prepare_kernel<<<1, 32, 0, stream>>>(batch, tensors);
  check_launch("the attention's prepare_kernel");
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

template <class Arguments>
void launch_small(void (*kernel)(Arguments), const Arguments& arguments, int64_t threads,
                  cudaStream_t stream) {
  kernel<<<uint32_t(ceil_div(threads, kSmallThreads)), kSmallThreads, 0, stream>>>(arguments);
  check_launch("a pass around the attention's backward kernel");
}

// The maps of q, k, v and dout for a kernel's tiles.
struct Maps {
  const NVTEAttnProblem& problem;
  const Batch& batch;
  int panel;

  TensorMap of_queries(const NVTEAttnTensor& tensor, int64_t width, int rows) const {
    return make_tensor_map(problem.device, {tensor, int(width)}, batch.queries, batch.heads, rows,
                           panel);
  }
  TensorMap of_keys(const NVTEAttnTensor& tensor, int64_t width, int rows) const {
    return make_tensor_map(problem.device, {tensor, int(width)}, batch.keys, int(problem.kv_heads),
                           rows, panel);
  }
};

}  // namespace

void require_kernels(const NVTEAttnProblem& problem) {
  choose_kernels(problem, false);
  const int capability = card(problem.device).compute_capability;
  const DeviceScope scope(problem.device);
  cudaFuncAttributes attributes;
  if (cudaFuncGetAttributes(&attributes, prepare_kernel) != cudaSuccess) {
    cudaGetLastError();
    fail(kNVTENotSupported, "this build has no attention kernels for SM", capability,
         "; they need ", capability, "a in NVTE_CUDA_ARCHS");
  }
}

size_t workspace_size(const NVTEAttnProblem& problem, bool backward) {
  Workspace workspace(nullptr);
  const Batch batch = describe_batch(problem, {}, workspace);
  if (backward) BackwardWorkspace{problem, batch, workspace};
  reserve_lists(problem, backward, workspace);
  return workspace.used();
}

void forward(const NVTEAttnProblem& problem, const NVTEAttnTensors& tensors, void* memory,
             NVTEStream queue) {
  const DeviceScope scope(problem.device);
  const auto stream = static_cast<cudaStream_t>(queue);
  const Kernels& kernels = choose_kernels(problem, false);
  const auto& kernel = choose(problem, kernels.forward, kernels.sparse_forward);
  Workspace workspace(memory);
  Batch batch = describe_batch(problem, tensors, workspace);
  batch.lists = prepare_lists(problem, tensors.blocks, batch, false, workspace, stream);
  // K and V, which a group of query heads shares.
  const int64_t row_bytes = ceil_div(4 * kernels.width, batch.group);
  batch.order =
      order_tiles(batch, batch.queries, kernel.queries, batch.heads, batch.keys, row_bytes, true);

  const Maps maps{problem, batch, panel_width(kernels.width)};
  const ForwardArguments arguments{maps.of_queries(tensors.q, problem.head_dim, kernel.queries),
                                   maps.of_keys(tensors.k, problem.head_dim, kernel.keys),
                                   maps.of_keys(tensors.v, problem.head_dim_v, kernel.keys),
                                   batch,
                                   {tensors.out, int(problem.head_dim_v)},
                                   tensors.lse};
  prepare(batch, tensors, stream);
  launch(kernel, arguments, problem.device, stream);
}

void backward(const NVTEAttnProblem& problem, const NVTEAttnTensors& tensors,
              const NVTEAttnGradients& gradients, void* memory, NVTEStream queue) {
  const DeviceScope scope(problem.device);
  const auto stream = static_cast<cudaStream_t>(queue);
  const Kernels& kernels = choose_kernels(problem, true);
  const auto& kernel = choose(problem, kernels.backward, kernels.sparse_backward);
  const int width = int(problem.head_dim), width_v = int(problem.head_dim_v);
  Workspace workspace(memory);
  Batch batch = describe_batch(problem, tensors, workspace);
  batch.lists = prepare_lists(problem, tensors.blocks, batch, true, workspace, stream);
  const BackwardWorkspace scratch(problem, batch, workspace);
  const int kv_heads = int(problem.kv_heads), parts = scratch.parts;
  // Q, dO and the FP32 dQ of one query head at a time.
  batch.order = order_tiles(batch, batch.keys, kernel.keys, kv_heads * parts, batch.queries,
                            8 * kernels.width, false);

  const Maps maps{problem, batch, panel_width(kernels.width)};
  const BackwardArguments arguments{maps.of_queries(tensors.q, width, kernel.queries),
                                    maps.of_keys(tensors.k, width, kernel.keys),
                                    maps.of_keys(tensors.v, width_v, kernel.values),
                                    maps.of_queries(gradients.dout, width_v, kernel.queries),
                                    batch,
                                    scratch.tiles,
                                    batch.group / parts,
                                    {parts > 1 ? scratch.dk_parts : gradients.dk, width},
                                    {parts > 1 ? scratch.dv_parts : gradients.dv, width_v}};
  const RowArguments rows{batch,
                          scratch.tiles,
                          {tensors.out, width_v},
                          {gradients.dout, width_v},
                          {gradients.dq, width},
                          tensors.lse};
  const int64_t row_threads = scratch.tile_count * kernel.queries / 16 * 32;

  prepare(batch, tensors, stream);
  launch_small(kernels.before_backward, rows, row_threads, stream);
  launch(kernel, arguments, problem.device, stream);
  launch_small(kernels.after_backward, rows, row_threads, stream);
  if (parts == 1) return;
  const int planes = batch.keys.planes();
  const auto add_parts = [&](const Rows& from, const NVTEAttnTensor& to) {
    const PartArguments sum{from, {to, from.width}, planes, batch.keys.rows, kv_heads, parts};
    const int64_t threads = planes * problem.rows_kv * kv_heads * kernels.width / 8;
    launch_small(kernels.add_parts, sum, threads, stream);
  };
  add_parts(arguments.dk, gradients.dk);
  add_parts(arguments.dv, gradients.dv);
}

}  // namespace te::attn
