/* A hook for tests. Nothing in the library calls it, and no environment variable reaches it. */
#ifndef TRANSFORMER_ENGINE_TESTING_H_
#define TRANSFORMER_ENGINE_TESTING_H_

#include "transformer_engine.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Lets the host stand in for a GPU of this compute capability: GEMMs on host memory then run
 * the GPU's calling code against the cuBLASLt mock at `path`. A NULL path ends that.
 * No other thread may be inside the library meanwhile. */
NVTE_API NVTEStatus nvte_testing_emulate_gpu(const char* path, int compute_capability);

#ifdef __cplusplus
}
#endif
#endif /* TRANSFORMER_ENGINE_TESTING_H_ */
