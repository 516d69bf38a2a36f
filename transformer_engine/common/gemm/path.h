// Which path a block-scaled GEMM takes: a pure function of what is known about the device.
#pragma once

#include <transformer_engine/device.h>

namespace te {

struct PathChoice {
  NVTEGemmPath path;
  const char* reason;
};

inline bool is_blackwell(const NVTEDeviceFacts& facts) { return facts.compute_capability >= 100; }

// Fails, naming the fix, if there is none.
PathChoice choose_path(const NVTEDeviceFacts& facts, NVTEScalingMode scaling,
                       NVTEMatmulPrecision precision);

}  // namespace te
