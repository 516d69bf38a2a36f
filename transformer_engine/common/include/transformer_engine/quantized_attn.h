/* The forward pass of attention with its GEMMs in FP8 or NVFP4. The tensors are 16-bit ones, as
 * in fused_attn.h: each call quantizes them into its workspace. docs/low-precision-attention.md
 * defines the rounding.
 *
 * There is no quantized backward pass. Run nvte_fused_attn_fwd for an output and a log-sum-exp that
 * belong to the unrounded inputs, and give those to nvte_fused_attn_bwd. */
#ifndef TRANSFORMER_ENGINE_QUANTIZED_ATTN_H_
#define TRANSFORMER_ENGINE_QUANTIZED_ATTN_H_

#include "fused_attn.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The NVFP4 kernels are for SM120. If the problem names kNVTEAttnSm120 they also run on SM90,
 * slowly, with their block-scaled MMA emulated in software. */
typedef enum {
  kNVTEAttnFp8 = 0,      /* Q K^T and P V, on SM90 */
  kNVTEAttnNvfp4Qk = 1,  /* Q K^T; P V stays in 16 bits */
  kNVTEAttnNvfp4QkPv = 2 /* Q K^T and P V */
} NVTEAttnQuantization;

/* As their namesakes in fused_attn.h. Head sizes go up to 128, and there are no block lists. */

NVTE_API const char* nvte_quantized_attn_why_not(const NVTEAttnProblem* problem,
                                                 NVTEAttnQuantization quantization);

NVTE_API NVTEStatus nvte_quantized_attn_workspace_size(const NVTEAttnProblem* problem,
                                                       NVTEAttnQuantization quantization,
                                                       size_t* bytes);

NVTE_API NVTEStatus nvte_quantized_attn_fwd(const NVTEAttnProblem* problem,
                                            NVTEAttnQuantization quantization,
                                            const NVTEAttnTensors* tensors, NVTEWorkspace workspace,
                                            NVTEStream stream);

/* NVFP4 attention's quantized operands, which docs/low-precision-attention.md defines. The
 * width is 64, or 128 if a head size is above that, and rows are padded to tiles of 64.
 *
 * q, k and v are [batch, heads, tiles] tiles. A tile is width / 64 panels, then an FP32 factor and
 * 12 unused bytes. A panel is 64 lines of 64 values: first their E2M1 codes as [2 halves, 64 lines,
 * 16 bytes], then their E4M3 scales as [64 lines, 4]. Panel p has the channels from 64 p. The lines
 * of q and k are tokens, and those of v are channels. */
typedef struct {
  const void *q, *k, *v;
  const float *q_mean, *k_mean, *balance; /* [batch, heads or kv_heads, width] */
  const float *query_terms, *key_terms;   /* [batch, heads, padded rows_q or rows_kv] */
} NVTENvfp4AttnOperands;

/* Runs only the pre-pass of kNVTEAttnNvfp4QkPv, in that mode's workspace, into which `operands`
 * then points. The sequences must be whole and not packed. */
NVTE_API NVTEStatus nvte_nvfp4_attn_quantize(const NVTEAttnProblem* problem, NVTEAttnTensor q,
                                             NVTEAttnTensor k, NVTEAttnTensor v,
                                             NVTENvfp4AttnOperands* operands,
                                             NVTEWorkspace workspace, NVTEStream stream);

#ifdef __cplusplus
}
#endif
#endif /* TRANSFORMER_ENGINE_QUANTIZED_ATTN_H_ */
