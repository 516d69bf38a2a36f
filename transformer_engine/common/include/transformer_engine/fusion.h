/* Normalization, and casts fused with a norm or an activation, whose output is never stored. */
#ifndef TRANSFORMER_ENGINE_FUSION_H_
#define TRANSFORMER_ENGINE_FUSION_H_

#include "cast.h"

#ifdef __cplusplus
extern "C" {
#endif

/* One contiguous FP32, FP16 or BF16 value per column, on the tensors' device. NULL for none. */
typedef struct {
  void* data;
  NVTEDType dtype;
} NVTEVector;

/* (x - mean) * rstd * gamma + beta along each row, in FP32. */
typedef struct {
  float* mean; /* one per row; NULL for RMSNorm */
  float* rstd; /* one per row */
  NVTEVector gamma, beta;
  int32_t zero_centered_gamma; /* gamma + 1 takes the place of gamma */
} NVTENorm;

/* Writes `norm`'s mean, unless that is NULL, and rstd = 1 / sqrt(variance + epsilon). */
NVTE_API NVTEStatus nvte_norm_statistics(const NVTETensor* x, float epsilon, const NVTENorm* norm,
                                         NVTEStream stream);

/* The gradients of the norm of x. dy, x and dx have one shape and type. dgamma and dbeta are
 * optional. `scratch` holds the floats that the function below asks for. */
NVTE_API NVTEStatus nvte_norm_bwd(const NVTETensor* dy, const NVTETensor* x, const NVTENorm* norm,
                                  const NVTETensor* dx, NVTEVector dgamma, NVTEVector dbeta,
                                  float* scratch, NVTEStream stream);
NVTE_API int64_t nvte_norm_bwd_scratch_floats(int64_t rows, int64_t cols);

typedef enum {
  kNVTEGelu = 0,  /* the tanh form */
  kNVTESwish = 1, /* x * sigmoid(alpha * x) */
  kNVTESigmoid = 2,
  kNVTERelu = 3,
  kNVTESquaredRelu = 4
} NVTEActivationFunction;

/* f(x), or for a gated input [gate, up]: f(min(gate, limit)) * (clamp(up, limit) + offset). */
typedef struct {
  NVTEActivationFunction function;
  int32_t gated;
  float alpha;
  float limit; /* 0 for none */
  float offset;
} NVTEActivation;

typedef struct {
  /* At most one of these two is applied to the input before the cast. The result is rounded to the
   * input's type, as if it had been stored. */
  const NVTENorm* norm;
  const NVTEActivation* activation;
  /* With an activation: the gradient of its output. The gradient of its input is then cast. */
  const NVTETensor* gradient;
  /* The sum of each column of what is cast, which is a bias's gradient. The order of the sum is
   * fixed. `scratch` holds one float per output column for every 128 rows or part of them. */
  NVTEVector column_sums;
  float* scratch;
} NVTEFusion;

/* nvte_quantize_v2 with the work of `fusion`, which may be NULL. */
NVTE_API NVTEStatus nvte_quantize_fused(const NVTETensor* input, const NVTETensor* output,
                                        const NVTEQuantizationConfig* config,
                                        const NVTEFusion* fusion, NVTEStream stream);

#ifdef __cplusplus
}
#endif
#endif /* TRANSFORMER_ENGINE_FUSION_H_ */
