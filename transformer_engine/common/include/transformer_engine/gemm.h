/* GEMMs through cuBLASLt. */
#ifndef TRANSFORMER_ENGINE_GEMM_H_
#define TRANSFORMER_ENGINE_GEMM_H_

#include "device.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct {
  NVTEMatmulPrecision precision;
  const void* bias;          /* NULL, or one value of D's type per column of D */
  int32_t scalars_on_device; /* alpha and beta point to the tensors' device */
  /* Where MXFP8 is native, per-tensor FP8 runs as MXFP8 with block scales of 1. GeForce GPUs run
   * that instruction at twice the rate of the plain FP8 one. */
  int32_t fp8_as_mxfp8;
} NVTEMatmulConfig;

/* Scratch memory on the tensors' device, 256-byte aligned. Streams must not share one. */
typedef struct {
  void* data;
  size_t bytes;
} NVTEWorkspace;

/* D = alpha * product + beta * C + bias, for a row-major D [M, N] in FP32, FP16 or BF16.
 *
 * The flags follow cuBLAS, which sees every matrix transposed:
 *
 *   layout  transa transb   A        B        product     copies read (A, B)
 *   TN      1      0        [N, K]   [M, K]   B A^T       row, row
 *   NN      0      0        [K, N]   [M, K]   B A         column, row
 *   NT      0      1        [K, N]   [K, M]   B^T A       column, column
 *   TT      1      1        [N, K]   [K, M]   B^T A^T     row, column
 *
 * A and B have the same scaling mode, or both have block FP8. A NULL alpha is 1. A NULL beta is 0,
 * and C may then be NULL; otherwise C has D's shape and type, and may be D. `config` may be NULL.
 */
NVTE_API NVTEStatus nvte_cublas_gemm_v2(int transa, int transb, const float* alpha,
                                        const NVTETensor* A, const NVTETensor* B, const float* beta,
                                        const NVTETensor* C, const NVTETensor* D,
                                        NVTEWorkspace workspace, const NVTEMatmulConfig* config,
                                        NVTEStream stream);

/* The workspace that the call above needs for the same arguments. This asks cuBLASLt for a kernel,
 * and reads no tensor's memory. */
NVTE_API NVTEStatus nvte_cublas_gemm_workspace_size(int transa, int transb, const NVTETensor* A,
                                                    const NVTETensor* B, const NVTETensor* C,
                                                    const NVTETensor* D,
                                                    const NVTEMatmulConfig* config, size_t* bytes);

#ifdef __cplusplus
}
#endif
#endif /* TRANSFORMER_ENGINE_GEMM_H_ */
