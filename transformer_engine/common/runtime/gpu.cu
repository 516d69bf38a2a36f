#include <cuda_runtime.h>

#include <memory>
#include <mutex>

#include "runtime/error.h"
#include "runtime/gpu.h"

namespace te {
namespace {

void check(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  fail(kNVTERuntimeError, what, " failed: ", cudaGetErrorString(status));
}

// The driver finds code for this exactly if it finds code for every other kernel.
__global__ void probe_kernel() {}

void require_device(int device) {
  const int count = nvte_device_count();
  require(device >= 0 && device < count, "device ", device, " does not exist: CUDA sees ", count,
          " GPU(s), and host memory is device -1");
}

GpuInfo inspect(int device) {
  const DeviceScope scope(device);
  const SetupScope setup(device);
  const auto query = [&](cudaDeviceAttr attribute) {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, attribute, device), "querying the GPU");
    return value;
  };
  cudaFuncAttributes attributes;
  const cudaError_t status = cudaFuncGetAttributes(&attributes, probe_kernel);
  const bool missing = status == cudaErrorNoKernelImageForDevice ||
                       status == cudaErrorInvalidDeviceFunction ||
                       status == cudaErrorUnsupportedPtxVersion;
  cudaGetLastError();
  if (!missing) check(status, "loading the kernels");
  return {query(cudaDevAttrComputeCapabilityMajor) * 10 + query(cudaDevAttrComputeCapabilityMinor),
          !missing,
          query(cudaDevAttrCooperativeLaunch) ? query(cudaDevAttrMultiProcessorCount) : 0};
}

}  // namespace

const GpuInfo& gpu_info(int device) {
  struct Slot {
    std::once_flag once;
    GpuInfo info;
  };
  require_device(device);
  static const auto slots = std::make_unique<Slot[]>(nvte_device_count());
  Slot& slot = slots[device];
  std::call_once(slot.once, [&] { slot.info = inspect(device); });
  return slot.info;
}

DeviceScope::DeviceScope(int device) {
  if (device == kNVTEHost) return;
  require_device(device);
  int current = 0;
  check(cudaGetDevice(&current), "cudaGetDevice");
  if (current != device) previous_ = current;
  // A new thread reports device 0 without having its context, which cuBLASLt needs.
  thread_local bool has_context = false;
  if (current != device || !has_context) check(cudaSetDevice(device), "cudaSetDevice");
  has_context = true;
}

DeviceScope::~DeviceScope() {
  if (previous_ != kNVTEHost) cudaSetDevice(previous_);
}

SetupScope::SetupScope(int device) {
  if (device == kNVTEHost) return;
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  check(cudaThreadExchangeStreamCaptureMode(&mode), "relaxing the capture mode");
  previous_mode_ = mode;
}

SetupScope::~SetupScope() {
  if (previous_mode_ < 0) return;
  auto mode = static_cast<cudaStreamCaptureMode>(previous_mode_);
  cudaThreadExchangeStreamCaptureMode(&mode);
}

void check_launch(const char* kernel) { check(cudaGetLastError(), kernel); }

}  // namespace te

int nvte_device_count() {
  static const int count = [] {
    int found = 0;
    if (cudaGetDeviceCount(&found) == cudaSuccess) return found;
    cudaGetLastError();
    return 0;
  }();
  return count;
}

int nvte_cuda_driver_version() {
  int version = 0;
  return cudaDriverGetVersion(&version) == cudaSuccess ? version : 0;
}

int nvte_cuda_runtime_version() {
  int version = 0;
  // The call needs a driver, but the runtime is linked statically, so its header cannot be wrong.
  if (cudaRuntimeGetVersion(&version) == cudaSuccess) return version;
  cudaGetLastError();
  return CUDART_VERSION;
}
