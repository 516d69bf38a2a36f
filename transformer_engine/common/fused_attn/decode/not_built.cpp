// A host-only build: every request is refused.
#include "fused_attn/decode/request.h"
#include "runtime/gpu.h"

namespace te::attn::decode {

size_t workspace_size(const NVTEAttnProblem& problem) { return card(problem.device), 0; }
void attend(const NVTEAttnProblem& problem, const NVTEAttnTensors&, const NVTEDecodeCache&, void*,
            NVTEStream) {
  card(problem.device);
}

}  // namespace te::attn::decode
