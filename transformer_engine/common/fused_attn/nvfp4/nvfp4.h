// NVFP4 attention, as the C API calls it. The problem and the tensors are checked, both head sizes
// are at most 128, and there are no block lists.
#pragma once

#include <transformer_engine/quantized_attn.h>

namespace te::attn::nvfp4 {

// Fails if this build has no kernels for the problem on its device.
void require_kernels(const NVTEAttnProblem& problem);
// `with_pv` says that P and V are quantized too.
size_t workspace_size(const NVTEAttnProblem& problem, bool with_pv);
void forward(const NVTEAttnProblem& problem, bool with_pv, const NVTEAttnTensors& tensors,
             void* workspace, NVTEStream stream);
// The pre-pass alone, for sequences that are not packed.
NVTENvfp4AttnOperands quantize(const NVTEAttnProblem& problem, const NVTEAttnTensors& tensors,
                               void* workspace, NVTEStream stream);

}  // namespace te::attn::nvfp4
