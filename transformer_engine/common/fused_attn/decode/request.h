// A checked call of nvte_decode_attn. launch.cu implements this, and a host-only build refuses it.
#pragma once

#include <transformer_engine/decode_attn.h>

namespace te::attn::decode {

constexpr int kWidest = 256;

// Fails if this build has no kernels for the problem's device.
size_t workspace_size(const NVTEAttnProblem& problem);
void attend(const NVTEAttnProblem& problem, const NVTEAttnTensors& tensors,
            const NVTEDecodeCache& cache, void* workspace, NVTEStream stream);

}  // namespace te::attn::decode
