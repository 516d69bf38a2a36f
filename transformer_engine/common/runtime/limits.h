// Refusals of requests that are valid, but that this build or GPU cannot serve.
#pragma once

#include "runtime/error.h"
#include "runtime/gpu.h"

namespace te {

template <class... Parts>
void support(bool condition, const Parts&... parts) {
  if (!condition) fail(kNVTENotSupported, parts...);
}

inline void require_kernels_for(int device) {
  const GpuInfo& gpu = gpu_info(device);
  support(gpu.has_kernels, "this build has no kernels for SM", gpu.compute_capability,
          "; add it to NVTE_CUDA_ARCHS");
}

}  // namespace te
