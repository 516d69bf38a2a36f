/* Rotary position embeddings, on the host or on a GPU. */
#ifndef TRANSFORMER_ENGINE_ROTARY_H_
#define TRANSFORMER_ENGINE_ROTARY_H_

#include "transformer_engine.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Heads of adjacent features. Two axes count tokens, such as batch and position, and two count a
 * token's heads, so that the queries within a joint projection can be read or written in place. */
typedef struct {
  void* data;
  int64_t strides[4]; /* in elements */
} NVTEHeads;

/* Feature i becomes x[i] cos[i] - x[j] sin[i] if it is the first of its pair (i, j), and
 * x[i] cos[i] + x[j] sin[i] if it is the second: computed in FP32 without FMA, then rounded. */
typedef struct {
  int32_t device;      /* a CUDA device index, or kNVTEHost */
  NVTEDType dtype;     /* FP32, FP16 or BF16 */
  int64_t sizes[4];    /* the tokens, and one token's features, are each at most NVTE_MAX_EXTENT */
  int64_t head_dim;    /* even */
  int64_t width;       /* even: how many of each head's features are rotated; the rest are copied */
  int32_t interleaved; /* pairs are neighbours, and not i and i + width / 2 */
  int32_t transposed;  /* applies the transpose, which gives the gradient */
  const float *cos, *sin;   /* `width` adjacent values for each token */
  int64_t table_strides[2]; /* of those two, along the axes of tokens; 0 shares a row */
} NVTERotation;

/* `output` is `input` itself, or does not overlap it. */
NVTE_API NVTEStatus nvte_rotate(const NVTERotation* rotation, const NVTEHeads* input,
                                const NVTEHeads* output, NVTEStream stream);

#ifdef __cplusplus
}
#endif
#endif /* TRANSFORMER_ENGINE_ROTARY_H_ */
