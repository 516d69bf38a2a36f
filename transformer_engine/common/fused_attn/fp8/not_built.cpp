// A build without the FP8 attention kernels: every request is refused.
#include "fused_attn/fp8/fp8.h"
#include "runtime/error.h"

namespace te::attn::fp8 {
namespace {

[[noreturn]] void refuse() {
  fail(kNVTENotSupported,
       "this build has no FP8 attention kernels; they need 90a in NVTE_CUDA_ARCHS");
}

}  // namespace

void require_kernels(const NVTEAttnProblem&) { refuse(); }
size_t workspace_size(const NVTEAttnProblem&) { refuse(); }
void forward(const NVTEAttnProblem&, const NVTEAttnTensors&, void*, NVTEStream) { refuse(); }

}  // namespace te::attn::fp8
