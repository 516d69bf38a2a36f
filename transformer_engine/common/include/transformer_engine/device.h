/* What a device can do, and which path a GEMM takes on it. */
#ifndef TRANSFORMER_ENGINE_DEVICE_H_
#define TRANSFORMER_ENGINE_DEVICE_H_

#include "transformer_engine.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Versions come from the loaded libraries, and are 0 where there is none. */
NVTE_API int nvte_cuda_driver_version(void);    /* 13000 is CUDA 13.0 */
NVTE_API int nvte_cuda_runtime_version(void);   /* 0 in a host-only build */
NVTE_API int nvte_cublaslt_version(void);       /* 120804 is cuBLASLt 12.8.4 */
NVTE_API const char* nvte_built_archs(void);    /* such as "90a 120a"; empty if host-only */
NVTE_API int nvte_device_count(void);           /* 0 without a driver, or if host-only */
NVTE_API void nvte_set_host_threads(int count); /* for this thread's calls; 0 means every core */

typedef struct {
  int32_t compute_capability; /* 90, 120, ...; 0 for the host */
  int32_t driver_version;
  int32_t cublaslt_version;
  int32_t has_kernels;     /* this build holds code that the device can run */
  int32_t native_disabled; /* NVTE_DISABLE_NATIVE_BLOCK_SCALING, at build or at run time */
} NVTEDeviceFacts;

NVTE_API NVTEStatus nvte_get_device_facts(int device, NVTEDeviceFacts* facts);

typedef enum {
  kNVTEPrecisionDefault = 0,
  kNVTEPrecisionExact = 1,
  kNVTEPrecisionFast = 2
} NVTEMatmulPrecision;

typedef enum {
  kNVTEPathDecoded = 0, /* element times block scale in 16 bits (FP32 on the host): exact */
  kNVTEPathNative = 1,  /* tensor cores that take the format's own scales */
  kNVTEPathFolded = 2,  /* MXFP8 on FP8 tensor cores with a scale per row, plus its outliers */
  kNVTEPathRounded = 3, /* decoded NVFP4 rounded to E4M3, on FP8 tensor cores */
  /* Block FP8 as MXFP8, with each scale repeated: exact. Scales that are not powers of two cannot
   * be, and take the decoded path in FP32. Also per-tensor FP8 under config.fp8_as_mxfp8. */
  kNVTEPathSpread = 4
} NVTEGemmPath;

/* A pure function of its arguments. `reason` may be NULL, and receives a static string. Fails with
 * kNVTENotSupported, naming the fix, if the device has no path. A GEMM for whose shape cuBLASLt has
 * no sound kernel on that path takes the decoded one. */
NVTE_API NVTEStatus nvte_choose_gemm_path(const NVTEDeviceFacts* facts, NVTEScalingMode scaling,
                                          NVTEMatmulPrecision precision, NVTEGemmPath* path,
                                          const char** reason);

/* Whether the format runs on block-scaled tensor cores there. Other devices still run it, by
 * another path. These fail where nvte_choose_gemm_path fails on Blackwell. */
NVTE_API NVTEStatus nvte_is_mxfp8_supported(int device, int* supported);
NVTE_API NVTEStatus nvte_is_nvfp4_supported(int device, int* supported);

/* Whether cuBLASLt's heuristic finds NN, NT and TT kernels for per-tensor FP8 and, where it is
 * native, for MXFP8. */
NVTE_API NVTEStatus nvte_is_non_tn_fp8_gemm_supported(int device, int* supported);

#ifdef __cplusplus
}
#endif
#endif /* TRANSFORMER_ENGINE_DEVICE_H_ */
