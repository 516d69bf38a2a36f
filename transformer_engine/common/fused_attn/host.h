// Attention on the host's threads, behind the same four functions as the GPU's in request.h.
#pragma once

#include <transformer_engine/fused_attn.h>

namespace te::attn::host {

void require_kernels(const NVTEAttnProblem& problem);
size_t workspace_size(const NVTEAttnProblem& problem, bool backward);
void forward(const NVTEAttnProblem& problem, const NVTEAttnTensors& tensors, void* workspace,
             NVTEStream stream);
void backward(const NVTEAttnProblem& problem, const NVTEAttnTensors& tensors,
              const NVTEAttnGradients& gradients, void* workspace, NVTEStream stream);

}  // namespace te::attn::host
