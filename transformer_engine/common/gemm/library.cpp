#include "gemm/library.h"

#include <transformer_engine/testing.h>

#include <cstdlib>
#include <cstring>

#include "runtime/error.h"
#include "runtime/platform.h"

namespace te {
namespace {

void* open_named_library(const char* path, const char* origin) {
  void* library = open_library(path);
  if (!library) fail(kNVTERuntimeError, origin, " names ", path, ", which cannot be loaded");
  return library;
}

// The copy that the framework has loaded comes before any on the search path.
void* find_cublaslt() {
  const char* path = std::getenv("NVTE_CUBLASLT_LIBRARY");
  if (path && *path) return open_named_library(path, "NVTE_CUBLASLT_LIBRARY");
  for (const auto& open : {find_loaded_library, open_library}) {
    for (const std::string& name : cublaslt_file_names()) {
      if (void* library = open(name)) return library;
    }
  }
  return nullptr;
}

// Null if there is none. That is not remembered, since a framework may load one later.
const lt::Api* cublaslt() {
  static std::mutex mutex;
  static std::optional<lt::Api> api;
  const std::lock_guard lock(mutex);
  if (!api) {
    if (void* library = find_cublaslt()) api = lt::bind(library);
  }
  return api ? &*api : nullptr;
}

int version_of(const lt::Api* api) { return api ? static_cast<int>(api->GetVersion()) : 0; }

bool native_disabled() {
#ifdef NVTE_DISABLE_NATIVE_BLOCK_SCALING
  return true;
#else
  const char* value = std::getenv("NVTE_DISABLE_NATIVE_BLOCK_SCALING");
  if (!value || !*value || std::strcmp(value, "0") == 0) return false;
  require(std::strcmp(value, "1") == 0, "NVTE_DISABLE_NATIVE_BLOCK_SCALING is '", value,
          "'; expected 0 or 1");
  return true;
#endif
}

struct EmulatedGpu {
  EmulatedGpu(const lt::Api& api, int compute_capability)
      : facts{compute_capability, 0, version_of(&api), true, native_disabled()},
        blas(api, kNVTEHost, facts) {}
  NVTEDeviceFacts facts;
  Blas blas;
};

std::unique_ptr<EmulatedGpu> emulated;

}  // namespace

NVTEDeviceFacts facts_of(int device) {
  if (device == kNVTEHost) return emulated ? emulated->facts : NVTEDeviceFacts{0, 0, 0, true, 0};
  const GpuInfo& gpu = gpu_info(device);
  // Read once: operands are cast for a path, which must not change under them.
  static const bool disabled = native_disabled();
  static const int driver = nvte_cuda_driver_version();
  return {gpu.compute_capability, driver, version_of(cublaslt()), gpu.has_kernels, disabled};
}

Blas& blas_of(int device) {
  if (device == kNVTEHost) {
    if (emulated) return emulated->blas;
    fail(kNVTENotSupported,
         "cuBLASLt cannot multiply host memory; pass the results of nvte_decode to a host BLAS");
  }
  static std::mutex mutex;
  static auto& devices = *new std::map<int, Blas>;  // at exit the library may go first
  const std::lock_guard lock(mutex);
  if (const auto known = devices.find(device); known != devices.end()) return known->second;
  const lt::Api* api = cublaslt();
  if (!api) {
    fail(kNVTENotSupported,
         "cuBLASLt was not found; install it, or set NVTE_CUBLASLT_LIBRARY to its file");
  }
  return devices.try_emplace(device, *api, device, facts_of(device)).first->second;
}

}  // namespace te

using namespace te;

int nvte_cublaslt_version() {
  int version = 0;
  guarded([&] { version = version_of(cublaslt()); });
  return version;
}

NVTEStatus nvte_get_device_facts(int device, NVTEDeviceFacts* facts) {
  return guarded([&] { deref(facts, "facts") = facts_of(device); });
}

NVTEStatus nvte_testing_emulate_gpu(const char* path, int compute_capability) {
  return guarded([&] {
    emulated.reset();
    if (!path) return;
    emulated = std::make_unique<EmulatedGpu>(lt::bind(open_named_library(path, "path")),
                                             compute_capability);
  });
}
