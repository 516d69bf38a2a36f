/* Delayed scaling: updates each tensor's scale from the amaxes that earlier casts recorded. */
#ifndef TRANSFORMER_ENGINE_RECIPE_H_
#define TRANSFORMER_ENGINE_RECIPE_H_

#include "transformer_engine.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The state of `tensors` tensors, all on one device. */
typedef struct {
  float* scale; /* [tensors] */
  float* amax;  /* [tensors]: the largest magnitude cast since the last update */
  float*
      past; /* [tensors, steps]: step 0 is zero between updates, the others run from old to new */
  int32_t tensors;
} NVTEAmaxHistory;

typedef struct {
  int32_t steps;
  int32_t most_recent; /* follow the newest amax, not the largest of the history */
  float target;        /* what the scale takes that amax to: the format's maximum over 2^margin */
} NVTEScaleUpdate;

/* Moves each amax into its history and sets the scale. A tensor whose amax is zero is left as it
 * is. An infinite amax keeps the scale in its own update, and later updates skip it. */
NVTE_API NVTEStatus nvte_update_delayed_scales(const NVTEAmaxHistory* histories, int64_t count,
                                               const NVTEScaleUpdate* update, int device,
                                               NVTEStream stream);

#ifdef __cplusplus
}
#endif
#endif /* TRANSFORMER_ENGINE_RECIPE_H_ */
