// Lays out the workspace of FP8 attention, and launches its pre-pass and its kernel.
#include "fused_attn/batch.cuh"
#include "fused_attn/fp8/fp8.h"
#include "fused_attn/fp8/kernels.cuh"
#include "runtime/error.h"

namespace te::attn::fp8 {
namespace {

const Kernels& choose_kernels(const NVTEAttnProblem& problem) {
  static const Kernels table[] = {
      built_kernels<kNVTEFloat16, 64>(), built_kernels<kNVTEFloat16, 128>(),
      built_kernels<kNVTEBFloat16, 64>(), built_kernels<kNVTEBFloat16, 128>()};
  return narrowest(table, problem);
}

Arguments describe(const NVTEAttnProblem& problem, const NVTEAttnTensors& tensors,
                   Workspace& workspace) {
  const int64_t padded = choose_kernels(problem).width;
  const Batch batch = describe_batch(problem, tensors, workspace);
  const int64_t of_q = count_tiles<kTokens>(batch.queries, problem.heads);
  const int64_t of_k = count_tiles<kTokens>(batch.keys, problem.kv_heads);
  const auto codes = [&](int64_t tiles) {
    return workspace.take<uint8_t>(tiles * kTokens * padded);
  };
  const int width = int(problem.head_dim), width_v = int(problem.head_dim_v);
  return {batch,
          {tensors.q, width},
          {tensors.k, width},
          {tensors.v, width_v},
          {tensors.out, width_v},
          tensors.lse,
          {codes(of_q), codes(of_k), codes(of_k), workspace.take<QueryScales>(of_q),
           workspace.take<KeyScales>(of_k),
           workspace.take<float>(batch.keys.batch * problem.kv_heads * padded)}};
}

void run_pre_pass(const Kernels& kernels, const Arguments& arguments, cudaStream_t stream) {
  const Batch& batch = arguments.batch;
  const int64_t means = int64_t{batch.keys.batch} * batch.kv_heads() * kernels.width;
  kernels.average<<<uint32_t(means / kSampleChannels), 32, 0, stream>>>(arguments);
  check_launch("the smoothing of FP8 attention");
  const int64_t tiles = count_tiles<kTokens>(batch.queries, batch.heads) +
                        2 * count_tiles<kTokens>(batch.keys, batch.kv_heads());
  kernels.quantize<<<uint32_t(tiles), 2 * kernels.width, 0, stream>>>(arguments);
  check_launch("the quantization of FP8 attention");
}

}  // namespace

void require_kernels(const NVTEAttnProblem& problem) {
  if (gpu_info(problem.device).compute_capability != 90 || problem.kernels == kNVTEAttnSm120) {
    fail(kNVTENotSupported, "FP8 attention has only SM90 kernels");
  }
}

size_t workspace_size(const NVTEAttnProblem& problem) {
  Workspace workspace(nullptr);
  describe(problem, {}, workspace);
  return workspace.used();
}

void forward(const NVTEAttnProblem& problem, const NVTEAttnTensors& tensors, void* memory,
             NVTEStream queue) {
  const DeviceScope scope(problem.device);
  const auto stream = static_cast<cudaStream_t>(queue);
  const Kernels& kernels = choose_kernels(problem);
  Workspace workspace(memory);
  Arguments arguments = describe(problem, tensors, workspace);
  Batch& batch = arguments.batch;
  const int64_t row_bytes = ceil_div(2 * kernels.width, batch.group);
  batch.order =
      order_tiles(batch, batch.queries, kTokens, batch.heads, batch.keys, row_bytes, true);
  prepare(batch, tensors, stream);
  run_pre_pass(kernels, arguments, stream);
  launch(kernels.forward, arguments, problem.device, stream);
}

}  // namespace te::attn::fp8
