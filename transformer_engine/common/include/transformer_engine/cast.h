/* Casts to and from the quantized formats. The host and every GPU give the same bytes. */
#ifndef TRANSFORMER_ENGINE_CAST_H_
#define TRANSFORMER_ENGINE_CAST_H_

#include "transformer_engine.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Some casts make a first pass to find amaxes: NVFP4's, and config.amax under current scaling. To
 * cast one shard of a matrix, run the passes separately, and between them reduce the amaxes over
 * all shards. The folded layout's first pass writes block scales, which shards need not share. */
typedef enum {
  kNVTEBothPasses = 0,
  kNVTEFirstPass = 1, /* writes only the maxima */
  kNVTESecondPass = 2 /* casts with the maxima that are there */
} NVTECastPasses;

typedef struct {
  /* (32, E8M0) for MXFP8, (16, E4M3) for NVFP4, (0 or 128, FP32) for per-tensor or block FP8, or
   * both zero for those of the output. */
  int32_t block_length;
  NVTEDType scale_dtype;
  int32_t square_blocks; /* one scale per 32x32 or 16x16 tile */
  int32_t floor_scales;  /* MXFP8: the OCP rule, which clips, in place of rounding scales up */
  /* A NaN or infinity in the input makes the result of every GEMM that reads it non-finite. */
  int32_t keep_nonfinite;
  /* NVFP4: round stochastically with this seed, which lives on the tensors' device. */
  const uint64_t* rng_seed;
  float amax_epsilon; /* FP32 scales are those of an amax of at least this */
  /* Per-tensor FP8; both live on the tensors' device. With `scale` (delayed scaling) the cast
   * multiplies by it, and raises `amax`, if given, to the input's. Without (current scaling) it
   * sets `amax` to the input's and takes the scale from that. */
  const float* scale;
  float* amax;
  /* A byte on the tensors' device, or NULL. If it is set when the cast runs, nothing is written. */
  const uint8_t* skip;
  int32_t passes; /* an NVTECastPasses */
} NVTEQuantizationConfig;

/* Writes every copy that `output` has, padding included. `config` may be NULL. */
NVTE_API NVTEStatus nvte_quantize_v2(const NVTETensor* input, const NVTETensor* output,
                                     const NVTEQuantizationConfig* config, NVTEStream stream);
NVTE_API NVTEStatus nvte_quantize(const NVTETensor* input, const NVTETensor* output,
                                  NVTEStream stream);

/* Reads the row copy if there is one, else the column copy, undoing its Hadamard transform. */
NVTE_API NVTEStatus nvte_dequantize(const NVTETensor* input, const NVTETensor* output,
                                    NVTEStream stream);

/* Element times block scale, without a tensor's scale: the operand that tensor cores see.
 * `output` is contiguous, with one row per line of the copy and its length rounded up to 32. */
NVTE_API NVTEStatus nvte_decode(const NVTETensor* input, int columnwise, const NVTETensor* output,
                                NVTEStream stream);

/* Writes the scales of a plain tensor into those of `output`, which has the GEMM layout. Only the
 * copies whose scales `output` has are written, and no data. */
NVTE_API NVTEStatus nvte_swizzle_scaling_factors(const NVTETensor* input, const NVTETensor* output,
                                                 NVTEStream stream);

/* What NVFP4's column copy quantizes: `output` is BF16 [cols, rows rounded up to 16]. */
NVTE_API NVTEStatus nvte_hadamard_transform(const NVTETensor* input, const NVTETensor* output,
                                            NVTEStream stream);

#ifdef __cplusplus
}
#endif
#endif /* TRANSFORMER_ENGINE_CAST_H_ */
