// The C API of fused attention.
#include "fused_attn/request.h"
#include "runtime/error.h"

using namespace te;
using namespace te::attn;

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
    void* const memory = check_workspace(workspace, workspace_size(*problem, false));
    forward(*problem, *tensors, memory, stream);
  });
}

NVTEStatus nvte_fused_attn_bwd(const NVTEAttnProblem* problem, const NVTEAttnTensors* tensors,
                               const NVTEAttnGradients* gradients, NVTEWorkspace workspace,
                               NVTEStream stream) {
  return guarded([&] {
    check_tensors(check_problem(problem), tensors);
    check_gradients(*problem, gradients);
    require_kernels(*problem);
    void* const memory = check_workspace(workspace, workspace_size(*problem, true));
    backward(*problem, *tensors, *gradients, memory, stream);
  });
}
