// A build with no target for the attention kernels: every request is refused.
#include "fused_attn/request.h"
#include "runtime/error.h"

namespace te::attn {
namespace {

[[noreturn]] void refuse() {
  fail(kNVTENotSupported,
       "this build has no fused attention kernels; they need 90 or 120 in NVTE_CUDA_ARCHS");
}

}  // namespace

void require_kernels(const NVTEAttnProblem&) { refuse(); }
size_t workspace_size(const NVTEAttnProblem&, bool) { refuse(); }
void forward(const NVTEAttnProblem&, const NVTEAttnTensors&, void*, NVTEStream) { refuse(); }
void backward(const NVTEAttnProblem&, const NVTEAttnTensors&, const NVTEAttnGradients&, void*,
              NVTEStream) {
  refuse();
}

}  // namespace te::attn
