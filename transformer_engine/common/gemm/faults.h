// cuBLASLt's published faults, and which calls they affect. Each cites NVIDIA's number from the
// release notes of CUDA or of cuBLAS's patches.
#pragma once

#include <transformer_engine/device.h>

#include "gemm/matmul.h"

namespace te {

// The settings of an algorithm that the heuristic offers.
struct AlgoConfig {
  int32_t id, splits, stages_id;
};

// Whether this version of the library may give a wrong result for this call on this GPU.
bool is_faulty(const NVTEDeviceFacts& facts, const Matmul& matmul, const AlgoConfig& algo);

}  // namespace te
