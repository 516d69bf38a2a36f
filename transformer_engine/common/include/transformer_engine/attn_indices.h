/* Turns malformed attention indices into NaN results, without synchronising with the GPU. */
#ifndef TRANSFORMER_ENGINE_ATTN_INDICES_H_
#define TRANSFORMER_ENGINE_ATTN_INDICES_H_

#include "fused_attn.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The queries or the keys of a batch. cu_seqlens must start at 0, never fall, and end within
 * `rows`. A length must be from 0 to its sequence's room, and no sequence longer than `longest`. */
typedef struct {
  int64_t rows; /* of each sequence, or of all together if they are packed */
  int64_t longest;
  const int32_t* cu_seqlens; /* NULL, or [batch + 1] if they are packed */
  const int32_t* lengths;    /* NULL or [batch] */
} NVTEAttnSide;

/* A list's count must be from 0 to list_width, and the entries that count must name a block of
 * keys and a pattern that exist. */
typedef struct {
  int32_t device; /* a CUDA device index, or kNVTEHost */
  int64_t batch, heads;
  NVTEAttnSide queries, keys;
  int64_t list_width, patterns; /* as in NVTEAttnProblem */
  NVTEAttnBlocks blocks;        /* read if list_width is not 0 */
} NVTEAttnIndices;

/* Floats [batch, rows, heads, width] with a contiguous last axis; packed ones have no batch axis.
 */
typedef struct {
  NVTEAttnTensor tensor;
  int64_t rows, heads, width;
  int32_t element_size; /* 2, 4 or 8 bytes */
} NVTEAttnResult;

enum { kNVTEMostAttnResults = 3 };

/* Queue this after a pass of attention. If a sequence's indices are malformed it fills that
 * sequence's results with NaN, or all of them if the sequences are packed. Otherwise it writes
 * nothing. */
NVTE_API NVTEStatus nvte_attn_check_indices(const NVTEAttnIndices* indices,
                                            const NVTEAttnResult* results, int count,
                                            NVTEStream stream);

#ifdef __cplusplus
}
#endif
#endif /* TRANSFORMER_ENGINE_ATTN_INDICES_H_ */
