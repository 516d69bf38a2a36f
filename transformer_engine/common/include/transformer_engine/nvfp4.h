/* NVFP4 with four-over-six, searched scales, a random rotation, or an amax for each line. Such a
 * cast fuses nothing.
 *
 * Every other function takes a copy to have one amax, which stands for 448 x 6. To multiply a copy
 * with e4m3_max = 256, multiply alpha by 448 / 256. To multiply a row-scaled copy, give the GEMM an
 * amax of 448 x 6, and scale each line of its result by that line's amax / (e4m3_max x 6).
 */
#ifndef TRANSFORMER_ENGINE_NVFP4_H_
#define TRANSFORMER_ENGINE_NVFP4_H_

#include "grouped.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Four-over-six also tries the scale that takes a block's amax to 4 instead of 6, and keeps it if
 * the block's absolute or squared error is then smaller. */
typedef enum {
  kNVTEAlwaysSix = 0,
  kNVTEFourOverSixMAE = 1,
  kNVTEFourOverSixMSE = 2
} NVTEFourOverSix;

typedef struct {
  int32_t four_over_six; /* an NVTEFourOverSix; not with config.rng_seed */
  int32_t e4m3_max;      /* the block scale that stands for the amax: 448 or 256; 0 for 448 */
  /* A copy has an amax for each row, or for each column if it is columnwise. Not with
   * config.square_blocks or config.rng_seed. */
  int32_t row_scaled;
  /* Values are enlarged by 1/128, and each block takes the one of five scales that gives it the
   * least squared error. The first pass rounds the amax up to e4m3_max x 6 times a power of two, if
   * the input's type holds that. Not with four_over_six, config.square_blocks or config.rng_seed.
   */
  int32_t searched;
  /* Each line is padded with zeros to a multiple of 128, rotated in runs of 128, and rounded
   * without bias (MS-EDEN). So the copies have the sizes of those of [rows, P(cols)] and [P(rows),
   * cols], which is how a GEMM must be given them; a grouped copy is given here with that length
   * too. The rotation cancels in a GEMM whose operands' seeds share their high 32 bits. Their low
   * bits should differ. It needs config.rng_seed, and goes with no other option or Hadamard
   * transform. */
  int32_t rotated;
} NVTENvfp4Options;

/* nvte_quantize_v2 and nvte_dequantize with these options. */
NVTE_API NVTEStatus nvte_quantize_nvfp4(const NVTETensor* input, const NVTETensor* output,
                                        const NVTEQuantizationConfig* config,
                                        NVTENvfp4Options options, NVTEStream stream);
NVTE_API NVTEStatus nvte_dequantize_nvfp4(const NVTETensor* input, NVTENvfp4Options options,
                                          const NVTETensor* output, NVTEStream stream);

/* The grouped casts with these options; they also run on the host. If row_scaled, a rowwise copy of
 * rows has 128 * bands amaxes, and a columnwise copy count * P(K). Weights cannot be row-scaled.
 * A rotated cast takes a seed for each group. */
NVTE_API NVTEStatus nvte_grouped_quantize_rows_nvfp4(const NVTETensor* x, NVTEGather gather,
                                                     const NVTEGroups* groups,
                                                     const NVTETensor* row, const NVTETensor* col,
                                                     const NVTEQuantizationConfig* config,
                                                     NVTENvfp4Options options, NVTEStream stream);
NVTE_API NVTEStatus nvte_grouped_quantize_weights_nvfp4(
    const NVTEGroupedMatrices* w, int32_t count, const NVTETensor* row, const NVTETensor* col,
    const NVTEQuantizationConfig* config, NVTENvfp4Options options, NVTEStream stream);

#ifdef __cplusplus
}
#endif
#endif /* TRANSFORMER_ENGINE_NVFP4_H_ */
