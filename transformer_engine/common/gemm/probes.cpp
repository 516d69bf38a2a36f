// The nvte_is_*_supported probes.
#include "gemm/library.h"
#include "gemm/path.h"
#include "runtime/error.h"

namespace te {
namespace {

bool is_native(int device, NVTEScalingMode scaling) {
  const NVTEDeviceFacts facts = facts_of(device);
  return is_blackwell(facts) &&
         choose_path(facts, scaling, kNVTEPrecisionDefault).path == kNVTEPathNative;
}

bool has_every_layout(int device, lt::ScaleMode scale_mode) {
  constexpr int64_t kSize = 256;
  // The heuristic looks only at whether pointers are set, and at their alignment.
  alignas(kWorkspaceAlignment) static char unread[1];
  Matmul matmul{};
  matmul.m = matmul.n = matmul.k = matmul.ldc = matmul.ldd = kSize;
  matmul.c = matmul.d = unread;
  matmul.d_type = lt::kBF16;
  for (const auto& [transa, transb] : {std::pair{false, false}, {false, true}, {true, true}}) {
    matmul.a = {unread, unread, lt::kE4M3, transa, kSize, scale_mode};
    matmul.b = {unread, unread, lt::kE4M3, transb, kSize, scale_mode};
    if (!blas_of(device).has_kernel(matmul)) return false;
  }
  return true;
}

bool has_non_tn_fp8(int device) {
  if (facts_of(device).compute_capability < 89) return false;
  const DeviceScope scope(device);
  return has_every_layout(device, lt::kScalar) &&
         (!is_native(device, kNVTEMXFP8) || has_every_layout(device, lt::kVec32UE8M0));
}

}  // namespace
}  // namespace te

using namespace te;

const char* nvte_built_archs() { return NVTE_BUILT_ARCHS; }

NVTEStatus nvte_is_mxfp8_supported(int device, int* supported) {
  return guarded([&] { deref(supported, "supported") = is_native(device, kNVTEMXFP8); });
}

NVTEStatus nvte_is_nvfp4_supported(int device, int* supported) {
  return guarded([&] { deref(supported, "supported") = is_native(device, kNVTENVFP4); });
}

NVTEStatus nvte_is_non_tn_fp8_gemm_supported(int device, int* supported) {
  return guarded([&] { deref(supported, "supported") = has_non_tn_fp8(device); });
}
