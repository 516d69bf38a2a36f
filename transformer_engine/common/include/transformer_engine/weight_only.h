/* The weight-only GEMM: a few 16-bit rows times a quantized weight (SM80 and later). */
#ifndef TRANSFORMER_ENGINE_WEIGHT_ONLY_H_
#define TRANSFORMER_ENGINE_WEIGHT_ONLY_H_

#include "gemm.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { kNVTEMaxWeightOnlyRows = 64 };

/* y = x w^T + bias on a GPU, accumulated in FP32 and with the same bits every time.
 *
 * x [M, K] and y [M, N] are both FP16 or both BF16, have contiguous rows and do not overlap. M is
 * at most kNVTEMaxWeightOnlyRows. `bias` is NULL or N values of that type. w [N, K] is NVFP4, or
 * MXFP8 with E4M3 elements, in the plain or the GEMM layout; its rowwise copy is read. Any N and K
 * will do, but rows of x or w that do not start on 16-byte boundaries are several times slower. */
NVTE_API NVTEStatus nvte_weight_only_gemm(const NVTETensor* x, const NVTETensor* w,
                                          const void* bias, const NVTETensor* y,
                                          NVTEWorkspace workspace, NVTEStream stream);

/* What the call above needs for M rows, which may be 0 bytes. The pointers of w are not read. */
NVTE_API NVTEStatus nvte_weight_only_workspace_size(int64_t rows, const NVTETensor* w,
                                                    size_t* bytes);

#ifdef __cplusplus
}
#endif
#endif /* TRANSFORMER_ENGINE_WEIGHT_ONLY_H_ */
