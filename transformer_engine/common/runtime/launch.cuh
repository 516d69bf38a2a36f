// A launcher for kernels that take microseconds, where host overhead and the gap between two
// kernels matter.
#pragma once

#include <cuda_runtime.h>

#include "runtime/gpu.h"

namespace te {

inline int count_multiprocessors(int device) {
  int count = 1;
  cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, device);
  return count;
}

// Programmatic dependent launch (SM90 and later): a kernel may start while the previous kernel
// still runs. The earlier kernel allows that, and the later kernel waits before it touches memory.

__device__ __forceinline__ void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ __forceinline__ void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

struct Launch {
  dim3 blocks;
  int threads;
  int shared_bytes = 0;  // the same for every launch of a kernel
  bool early = false;    // the kernel calls wait_for_previous_kernel
};

// The queue's device must be current.
template <auto kKernel, class Arguments>
void launch_kernel(const char* name, const Launch& launch, const Queue& queue,
                   const Arguments& arguments) {
  // The target that the kernel was compiled for, on the device where it was last prepared.
  thread_local int prepared = kNVTEHost, target = 0;
  if (prepared != queue.device) {
    cudaFuncAttributes attributes{};
    cudaFuncGetAttributes(&attributes, kKernel);
    cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, launch.shared_bytes);
    check_launch(name);
    prepared = queue.device;
    target = attributes.ptxVersion;
  }
  cudaLaunchAttribute overlap{};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{launch.blocks,
                                  dim3(launch.threads),
                                  size_t(launch.shared_bytes),
                                  static_cast<cudaStream_t>(queue.stream),
                                  &overlap,
                                  launch.early && target >= 90};
  cudaLaunchKernelEx(&config, kKernel, arguments);
  check_launch(name);
}

}  // namespace te
