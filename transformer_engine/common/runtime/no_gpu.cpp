// A host-only build: every request for a GPU is refused.
#include "runtime/error.h"
#include "runtime/gpu.h"

namespace te {

const GpuInfo& gpu_info(int device) {
  fail(kNVTENotSupported, "device ", device,
       " was asked for, but this build is host-only; rebuild with nvcc on the PATH");
}

DeviceScope::DeviceScope(int device) {
  if (device != kNVTEHost) gpu_info(device);
}
DeviceScope::~DeviceScope() = default;

SetupScope::SetupScope(int) {}
SetupScope::~SetupScope() = default;

}  // namespace te

int nvte_device_count() { return 0; }
int nvte_cuda_driver_version() { return 0; }
int nvte_cuda_runtime_version() { return 0; }
