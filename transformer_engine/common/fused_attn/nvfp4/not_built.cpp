// A build without the NVFP4 attention kernels: every request is refused.
#include "fused_attn/nvfp4/nvfp4.h"
#include "runtime/error.h"

namespace te::attn::nvfp4 {
namespace {

[[noreturn]] void refuse() {
  fail(kNVTENotSupported,
       "this build has no NVFP4 attention kernels; they need 120 in NVTE_CUDA_ARCHS");
}

}  // namespace

void require_kernels(const NVTEAttnProblem&) { refuse(); }
size_t workspace_size(const NVTEAttnProblem&, bool) { refuse(); }
void forward(const NVTEAttnProblem&, bool, const NVTEAttnTensors&, void*, NVTEStream) { refuse(); }
NVTENvfp4AttnOperands quantize(const NVTEAttnProblem&, const NVTEAttnTensors&, void*, NVTEStream) {
  refuse();
}

}  // namespace te::attn::nvfp4
