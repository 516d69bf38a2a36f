// A host-only build: every request is refused.
#include "fused_attn/decode/request.h"
#include "runtime/gpu.h"

namespace te::attn::decode {

size_t workspace_size(const NVTEAttnProblem& problem) { return gpu_info(problem.device), 0; }
void attend(const NVTEAttnProblem& problem, const NVTEAttnTensors&, const NVTEDecodeCache&, void*,
            NVTEStream) {
  gpu_info(problem.device);
}

}  // namespace te::attn::decode
