// The arguments of nvte_cublas_gemm_v2, checked, with the copies that its layout reads.
#pragma once

#include <transformer_engine/gemm.h>

#include "runtime/tensor.h"

namespace te {

struct GemmRequest {
  GemmRequest(bool transa, bool transb, const NVTETensor* A, const NVTETensor* B,
              const NVTETensor* C, const NVTETensor* D, const NVTEMatmulConfig* config);

  bool transa, transb;
  NVTEMatmulConfig config;
  int device;
  bool quantized;
  Copy a{}, b{};                // if quantized
  Matrix plain_a{}, plain_b{};  // otherwise
  Matrix c{}, d{};              // c.data is null without C
  int64_t depth;                // K
};

}  // namespace te
