#include "gemm/path.h"

#include "runtime/tensor.h"

namespace te {
namespace {

// Earlier versions have no SM120 kernels, and their heuristic cache takes MXFP8 for plain FP8.
constexpr int kBlackwellCublasLt = 120804;
constexpr int kHopperScalingCublasLt = 120900;

std::string describe_version(int version) {
  if (version == 0) return "none";
  return std::to_string(version / 10000) + "." + std::to_string(version / 100 % 100) + "." +
         std::to_string(version % 100);
}

void require_usable_gpu(const NVTEDeviceFacts& facts) {
  const int sm = facts.compute_capability;
  if (is_blackwell(facts) && facts.cublaslt_version < kBlackwellCublasLt) {
    fail(kNVTENotSupported, "SM", sm, " needs cuBLASLt 12.8.4 or later, but found ",
         describe_version(facts.cublaslt_version),
         ". Install a PyTorch or CUDA toolkit built with CUDA 12.8 Update 1 or later, run `pip "
         "install -U nvidia-cublas-cu12`, or set NVTE_CUBLASLT_LIBRARY to a newer file");
  }
  if (sm < 80) fail(kNVTENotSupported, "SM", sm, " is older than SM80, the first supported GPU");
  if (!facts.has_kernels) {
    fail(kNVTENotSupported, "this build has no kernels for SM", sm,
         "; rebuild on this machine, or with NVTE_CUDA_ARCHS=", sm);
  }
  if (facts.cublaslt_version == 0) {
    fail(kNVTENotSupported,
         "cuBLASLt was not found; install it, or set NVTE_CUBLASLT_LIBRARY to its file");
  }
}

PathChoice choose_on_hopper(const NVTEDeviceFacts& facts, NVTEScalingMode scaling,
                            NVTEMatmulPrecision precision) {
  if (scaling == kNVTENVFP4) {
    if (precision != kNVTEPrecisionFast) return {kNVTEPathDecoded, "SM90 has no FP4 tensor cores"};
    return {kNVTEPathRounded, "\"fast\" precision lets SM90 run FP4 on its FP8 tensor cores"};
  }
  if (facts.cublaslt_version < kHopperScalingCublasLt) {
    return {kNVTEPathDecoded, "row-folded MXFP8 needs cuBLASLt 12.9 or later"};
  }
  return {kNVTEPathFolded, "SM90's FP8 tensor cores take one scale per row"};
}

PathChoice choose_for_block_fp8(const NVTEDeviceFacts& facts) {
  if (facts.compute_capability != 90) {
    return {kNVTEPathDecoded, "the GPU's tensor cores take no 128-wide scales"};
  }
  if (facts.cublaslt_version < kHopperScalingCublasLt) {
    return {kNVTEPathDecoded, "128-wide scales need cuBLASLt 12.9 or later"};
  }
  return {kNVTEPathNative, "SM90's FP8 tensor cores take 128-wide scales"};
}

}  // namespace

PathChoice choose_path(const NVTEDeviceFacts& facts, NVTEScalingMode scaling,
                       NVTEMatmulPrecision precision) {
  require(is_quantized(scaling), "scaling must be MXFP8, NVFP4 or FP8, not ", name_of(scaling));
  require(precision >= kNVTEPrecisionDefault && precision <= kNVTEPrecisionFast, "precision ",
          precision, " is not an NVTEMatmulPrecision");
  if (facts.compute_capability == 0) return {kNVTEPathDecoded, "a CPU multiplies in FP32"};
  require_usable_gpu(facts);
  if (precision == kNVTEPrecisionExact) return {kNVTEPathDecoded, "the precision is \"exact\""};
  if (scaling == kNVTEFP8) {
    if (facts.compute_capability < 89) return {kNVTEPathDecoded, "the GPU has no FP8 tensor cores"};
    return {kNVTEPathNative, "the GPU has FP8 tensor cores"};
  }
  const bool block_fp8 = scaling == kNVTEFP8Block1D || scaling == kNVTEFP8Block2D;
  if (is_blackwell(facts)) {
    if (facts.native_disabled) {
      return {kNVTEPathDecoded, "NVTE_DISABLE_NATIVE_BLOCK_SCALING is set"};
    }
    if (block_fp8) return {kNVTEPathSpread, "MXFP8 tensor cores take power-of-two block scales"};
    return {kNVTEPathNative, "the GPU has block-scaled tensor cores"};
  }
  if (block_fp8) return choose_for_block_fp8(facts);
  if (facts.compute_capability == 90) return choose_on_hopper(facts, scaling, precision);
  return {kNVTEPathDecoded, "the GPU has no block-scaled or row-scaled tensor cores"};
}

}  // namespace te

NVTEStatus nvte_choose_gemm_path(const NVTEDeviceFacts* facts, NVTEScalingMode scaling,
                                 NVTEMatmulPrecision precision, NVTEGemmPath* path,
                                 const char** reason) {
  return te::guarded([&] {
    const te::PathChoice choice = te::choose_path(te::deref(facts, "facts"), scaling, precision);
    te::deref(path, "path") = choice.path;
    if (reason) *reason = choice.reason;
  });
}
