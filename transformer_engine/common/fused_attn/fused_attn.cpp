// The C API of fused attention.
#include "fused_attn/request.h"
#include "gemm/workspace.h"
#include "runtime/error.h"

using namespace te;
using namespace te::attn;

namespace {

void* check_workspace(const NVTEAttnProblem& problem, bool backward, NVTEWorkspace workspace) {
  const size_t needed = workspace_size(problem, backward);
  require(workspace.data && is_aligned(workspace.data, kWorkspaceAlignment),
          "workspace.data is NULL or not ", kWorkspaceAlignment, "-byte aligned");
  require(workspace.bytes >= needed, "workspace has ", workspace.bytes, " bytes but needs ",
          needed);
  return workspace.data;
}

}  // namespace

const char* nvte_fused_attn_why_not(const NVTEAttnProblem* problem) {
  const NVTEStatus status = guarded([&] { require_kernels(check_problem(problem)); });
  return status == kNVTESuccess ? nullptr : nvte_last_error();
}

NVTEStatus nvte_fused_attn_workspace_size(const NVTEAttnProblem* problem, int backward,
                                          size_t* bytes) {
  return guarded([&] {
    require_kernels(check_problem(problem));
    deref(bytes, "bytes") = workspace_size(*problem, backward != 0);
  });
}

NVTEStatus nvte_fused_attn_fwd(const NVTEAttnProblem* problem, const NVTEAttnTensors* tensors,
                               NVTEWorkspace workspace, NVTEStream stream) {
  return guarded([&] {
    check_tensors(check_problem(problem), tensors);
    require_kernels(*problem);
    forward(*problem, *tensors, check_workspace(*problem, false, workspace), stream);
  });
}

NVTEStatus nvte_fused_attn_bwd(const NVTEAttnProblem* problem, const NVTEAttnTensors* tensors,
                               const NVTEAttnGradients* gradients, NVTEWorkspace workspace,
                               NVTEStream stream) {
  return guarded([&] {
    check_tensors(check_problem(problem), tensors);
    check_gradients(*problem, gradients);
    require_kernels(*problem);
    void* const memory = check_workspace(*problem, true, workspace);
    backward(*problem, *tensors, *gradients, memory, stream);
  });
}
