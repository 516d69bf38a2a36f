// Finds cuBLASLt at run time, and knows what each device can do with it.
#pragma once

#include "gemm/blas.h"

namespace te {

NVTEDeviceFacts facts_of(int device);

// The device must be current. Fails, naming the fix, if there is no library for it.
Blas& blas_of(int device);

}  // namespace te
