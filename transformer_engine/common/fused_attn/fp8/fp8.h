// FP8 attention on SM90, as the C API calls it. The problem and the tensors are checked, both head
// sizes are at most 128, and there are no block lists.
#pragma once

#include <transformer_engine/fused_attn.h>

namespace te::attn::fp8 {

// Fails if this build has no kernels for the problem on its device.
void require_kernels(const NVTEAttnProblem& problem);
size_t workspace_size(const NVTEAttnProblem& problem);
void forward(const NVTEAttnProblem& problem, const NVTEAttnTensors& tensors, void* workspace,
             NVTEStream stream);

}  // namespace te::attn::fp8
