// Lays out the workspace of NVFP4 attention, and launches its pre-pass and its kernel.
#include "fused_attn/batch.cuh"
#include "fused_attn/nvfp4/kernels.cuh"
#include "fused_attn/nvfp4/nvfp4.h"
#include "runtime/error.h"

namespace te::attn::nvfp4 {
namespace {

const Kernels& choose_kernels(const NVTEAttnProblem& problem) {
  static const Kernels table[] = {
      built_kernels<kNVTEFloat16, 64>(), built_kernels<kNVTEFloat16, 128>(),
      built_kernels<kNVTEBFloat16, 64>(), built_kernels<kNVTEBFloat16, 128>()};
  return narrowest(table, problem);
}

Arguments describe(const NVTEAttnProblem& problem, bool with_pv, const NVTEAttnTensors& tensors,
                   Workspace& workspace) {
  const Kernels& kernels = choose_kernels(problem);
  const Batch batch = describe_batch(problem, tensors, workspace);
  const auto tiles = [&](const Sequences& side, int64_t heads) {
    return workspace.take(count_tiles<kTokens>(side, heads) * kernels.tile_bytes);
  };
  const auto terms = [&](const Sequences& side) {
    return workspace.take<float>(count_tiles<kTokens>(side, problem.heads) * kTokens);
  };
  const auto rows = [&](int64_t heads) {
    return workspace.take<float>(batch.keys.batch * heads * kernels.width);
  };
  const int width = int(problem.head_dim), width_v = int(problem.head_dim_v);
  return {{},
          batch,
          {tensors.q, width},
          {tensors.k, width},
          {tensors.v, width_v},
          {tensors.out, width_v},
          tensors.lse,
          int(problem.kv_heads),
          {tiles(batch.queries, problem.heads), tiles(batch.keys, problem.kv_heads),
           with_pv ? tiles(batch.keys, problem.kv_heads) : nullptr, terms(batch.queries),
           terms(batch.keys), rows(problem.heads), rows(problem.heads), rows(problem.kv_heads),
           rows(problem.kv_heads), rows(problem.kv_heads),
           workspace.take<float>(batch.keys.batch * problem.kv_heads)}};
}

void run_pre_pass(const Kernels& kernels, const Arguments& arguments, cudaStream_t stream) {
  const Batch& batch = arguments.batch;
  const int64_t kv_heads = arguments.kv_heads;
  const auto parts = uint32_t(batch.keys.batch * kv_heads * kernels.width / kSampleChannels);
  kernels.smooth<<<parts, kSmoothingThreads, 0, stream>>>(arguments);
  check_launch("the smoothing of NVFP4 attention");
  const auto tiles =
      uint32_t(count_tiles<kTokens>(batch.queries, batch.heads) +
               count_tiles<kTokens>(batch.keys, kv_heads) * (arguments.operands.v ? 2 : 1));
  kernels.quantize<<<tiles, kernels.width, 0, stream>>>(arguments);
  check_launch("the quantization of NVFP4 attention");
}

}  // namespace

void require_kernels(const NVTEAttnProblem& problem) {
  const int capability = gpu_info(problem.device).compute_capability;
  const bool as_twin = capability == 90 && problem.kernels == kNVTEAttnSm120;
  if (!as_twin && (capability / 10 != 12 || problem.kernels == kNVTEAttnSm90)) {
    fail(kNVTENotSupported,
         "NVFP4 attention has only SM120 kernels; SM90 runs them, slowly, if `kernels` names them");
  }
  require_target(problem.device);
}

size_t workspace_size(const NVTEAttnProblem& problem, bool with_pv) {
  Workspace workspace(nullptr);
  describe(problem, with_pv, {}, workspace);
  return workspace.used();
}

void forward(const NVTEAttnProblem& problem, bool with_pv, const NVTEAttnTensors& tensors,
             void* memory, NVTEStream queue) {
  const DeviceScope scope(problem.device);
  const auto stream = static_cast<cudaStream_t>(queue);
  const Kernels& kernels = choose_kernels(problem);
  const auto& kernel = kernels.forward[with_pv];
  Workspace workspace(memory);
  Arguments arguments = describe(problem, with_pv, tensors, workspace);
  Batch& batch = arguments.batch;
  const int code_bytes = kernels.tile_bytes / kTokens;
  const int64_t row_bytes =
      ceil_div(code_bytes + (with_pv ? code_bytes : 2 * kernels.width), batch.group) +
      sizeof(float);
  batch.order =
      order_tiles(batch, batch.queries, kernel.queries, batch.heads, batch.keys, row_bytes, true);
  if (!with_pv) {
    arguments.v_map = map_rows(problem.device, arguments.v, batch.keys, arguments.kv_heads,
                               kernel.keys, kernels.width);
  }
  prepare(batch, tensors, stream);
  run_pre_pass(kernels, arguments, stream);
  launch(kernel, arguments, problem.device, stream);
}

NVTENvfp4AttnOperands quantize(const NVTEAttnProblem& problem, const NVTEAttnTensors& tensors,
                               void* memory, NVTEStream stream) {
  const DeviceScope scope(problem.device);
  Workspace workspace(memory);
  const Arguments arguments = describe(problem, true, tensors, workspace);
  run_pre_pass(choose_kernels(problem), arguments, static_cast<cudaStream_t>(stream));
  const Operands& made = arguments.operands;
  return {made.q,      made.k,       made.v,           made.q_mean,
          made.k_mean, made.balance, made.query_terms, made.key_terms};
}

}  // namespace te::attn::nvfp4
