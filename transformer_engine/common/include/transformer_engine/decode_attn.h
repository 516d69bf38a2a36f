/* Attention for generation: a few queries a sequence against a long cache (SM80 and later). */
#ifndef TRANSFORMER_ENGINE_DECODE_ATTN_H_
#define TRANSFORMER_ENGINE_DECODE_ATTN_H_

#include "fused_attn.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The problem and the tensors are those of fused_attn.h, with these differences.
 *  - Head sizes go up to 256, and there are no block lists and no backward pass.
 *  - rows_q and rows_kv bound one sequence, even if the sequences are packed.
 *  - Packed rows of `out` and `lse` that belong to no sequence are not written. */
typedef struct {
  int64_t tokens_q, tokens_kv; /* if packed, the rows of all sequences together */

  /* NULL, or contiguous [batch, table_width]. Then k and v are [pages, page_size,
   * kv_heads, width], and key j of a sequence is row j % page_size of its page j / page_size.
   * Entries are clamped, and those past a sequence's end are not read. Of cu_seqlens_kv only the
   * differences count. */
  const int32_t* page_table;
  int64_t pages, page_size, table_width;

  /* NULL, or [batch, heads, rows_q, rows_kv] bytes, where nonzero hides a key. */
  const uint8_t* mask;
  int64_t mask_strides[4];
} NVTEDecodeCache;

/* As nvte_fused_attn_why_not. */
NVTE_API const char* nvte_decode_attn_why_not(const NVTEAttnProblem* problem);

/* It may be 0 bytes. */
NVTE_API NVTEStatus nvte_decode_attn_workspace_size(const NVTEAttnProblem* problem, size_t* bytes);

/* Writes `out` and `lse`, with the same bits every time. */
NVTE_API NVTEStatus nvte_decode_attn(const NVTEAttnProblem* problem, const NVTEAttnTensors* tensors,
                                     const NVTEDecodeCache* cache, NVTEWorkspace workspace,
                                     NVTEStream stream);

#ifdef __cplusplus
}
#endif
#endif /* TRANSFORMER_ENGINE_DECODE_ATTN_H_ */
